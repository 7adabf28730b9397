"""What a bias or a noise depends on, as users hold it: a value for each item, or for each reading."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from .._core import BeliefError, Data, host_array, is_traced
from .readings import Readings, item_means, labels_along
from .system import Codes, Matrix, Vector


class Scales(NamedTuple):
    """The covariates that a calibration learned from."""

    names: list
    centre: Vector  # at which a sensor has its `bias` or its `var`
    mean: Vector  # less the centre
    std: Vector
    within: Vector  # the share of the variance that lies between the readings of one item

    @staticmethod
    def of(argument: str, names: list, values: Matrix, item: Codes, centred: bool) -> "Scales":
        for k in np.flatnonzero(~(np.fmax.reduce(values) > np.fmin.reduce(values))):
            raise BeliefError(
                f"cannot identify a slope in {names[k]!r} of {argument}, which never changes. Leave it out."
            )
        mean, std = np.nanmean(values, 0), np.nanstd(values, 0)
        gaps = np.nan_to_num((values - mean) / std - item_means((values - mean) / std, item))
        degrees = (1 - 1 / np.bincount(item)[item]) @ ~np.isnan(values)
        within = np.minimum((gaps**2).sum(0) / np.maximum(degrees, 1), 1)
        return Scales(names, mean * centred, mean * (not centred), std, np.where(within < 1e-20, 0, within))

    def filled(self, values: Matrix, item: Codes) -> tuple[Matrix, Matrix, Matrix]:
        """Values less the centre with their gaps filled, and the variances of a reading's own and its item's error."""
        if not (gaps := np.isnan(values)).any():
            return values, 0 * values, 0 * values
        unknown = np.isnan(typical := item_means(values, item))
        values = np.where(gaps, np.where(unknown, self.mean, typical), values)
        return values, gaps * self.within * self.std**2, unknown * (1 - self.within) * self.std**2


def _numbers(argument: str, x: Data) -> np.ndarray:
    """Times and durations count in days, the first since 1970."""
    if getattr(getattr(x, "dtype", None), "kind", "") not in ("M", "m"):
        return host_array(argument, x).astype(float)
    times = np.asarray(x.to_numpy("datetime64[us]") if hasattr(x.dtype, "tz") else x)
    return (times - np.datetime64(0, "s") if times.dtype.kind == "M" else times) / np.timedelta64(1, "D")


def _columns(argument: str, given: Data, table: Readings) -> dict[Any, Data]:
    """Each covariate under its name, or else its position."""
    if hasattr(given, "columns") and table.wide and set(given.columns) == set(table.sensors):
        return {0: given}
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        return {name: given[name] for name in given}
    if labels_along(given, 0) is not None and given.ndim == 1:
        return {0 if given.name is None else given.name: given}
    if hasattr(given, "dims"):
        labels = labels_along(given, -1)
        own = given.ndim == 2 and labels is not None and set(labels.tolist()) == set(table.sensors)
        names = range(given.shape[-1]) if labels is None else labels.tolist()
        return {0: given} if own or given.ndim == 1 else {name: given[..., k] for k, name in enumerate(names)}
    array = _numbers(argument, given)
    return dict(enumerate(np.moveaxis(array, -1, 0))) if array.ndim > 1 else {0: array}


def _aligned(what: str, values: np.ndarray, axis: int, own: np.ndarray | None, wanted: Any) -> np.ndarray:
    """`values` in the order of the `wanted` labels, if both sides have labels."""
    if own is None or wanted is None or (len(own) == len(wanted) and (own == wanted).all()):
        return values
    position = {
        label: i
        for i, label in enumerate(own.astype(wanted.dtype if own.dtype.kind == wanted.dtype.kind == "M" else own.dtype))
    }
    index = np.array([position.get(label, -1) for label in wanted])
    if len(position) < len(own) or (index < 0).all():
        raise ValueError(f"the labels of {what} do not match those of the readings. Align them, or pass plain arrays.")
    return np.take(np.insert(values, len(own), np.nan, axis), index, axis)


def _labelled_by_item(what: str, labels: np.ndarray | None, table: Readings) -> bool:
    """For a covariate that is as long as a long table, whether its labels are the items' and not the rows'."""
    rows = np.arange(table.shape[0]) if table.rows is None else table.rows
    if labels is None or (len(table.items) < len(rows) and np.array_equal(labels, rows)):
        return False
    if len(own := set(labels)) < len(labels) or not own >= set(table.items):
        return False
    if own != set(rows):
        return True
    if len(table.items) == len(rows) and not np.array_equal(rows[table.places], table.items[table.item]):
        raise ValueError(
            f"the labels of {what} could be those of the items or of the table's rows. Pass a plain array with a "
            "value for each reading, in the readings' order."
        )
    return False


def _per_reading(what: str, given: Data, table: Readings) -> Vector:
    values, rows, count = _numbers(what, given), labels_along(given, 0), table.shape[0]
    if table.wide and values.ndim in (1, 2):
        values = _aligned(what, values, 0, rows, table.rows)
        values = values if values.ndim == 1 else _aligned(what, values, 1, labels_along(given, 1), table.columns)
        if values.shape == table.shape[: values.ndim]:
            return values[table.places[: values.ndim]]
    elif values.ndim == 1 and len(values) == count and not _labelled_by_item(what, rows, table):
        return _aligned(what, values, 0, rows, table.rows)[table.places]
    elif values.ndim == 1 and len(values := _aligned(what, values, 0, rows, table.items)) == len(table.items):
        return values[table.item]
    raise ValueError(
        f"{what} must have a value for each of the {len(table.items)} items, or for each of the readings, whose shape "
        f"is {table.shape}; got shape {values.shape}."
    )


def in_order(argument: str, given: Data, names: list) -> Data:
    """Named covariates as one array, whose last axis follows `names`. They may be traced."""
    if not (isinstance(given, Mapping) or hasattr(given, "columns")):
        return given if is_traced(given) else _numbers(argument, given)
    columns = [
        x if is_traced(x) else _numbers(argument, x)
        for x in _picked(argument, {name: given[name] for name in given}, names).values()
    ]
    return (jnp if is_traced(columns) else np).stack(columns, -1)


def _picked(argument: str, columns: dict[Any, Data], expected: list) -> dict[Any, Data]:
    """The `expected` covariates, by name, or by position if either side has no names."""
    if list(range(len(columns))) in (list(columns), expected) and len(columns) == len(expected):
        return dict(zip(expected, columns.values(), strict=True))
    if any(name not in columns for name in expected) or (columns and not expected):
        raise ValueError(f"{argument} must hold what the calibration learned from, {expected}; got {list(columns)}.")
    return {name: columns[name] for name in expected}


def read_covariates(argument: str, given: Data, table: Readings, expected: list | None = None) -> tuple[list, Matrix]:
    """The covariates' names, and their values at each reading. With `expected` names, those are picked."""
    columns = {} if given is None else _columns(argument, given, table)
    columns = columns if expected is None else _picked(argument, columns, expected)
    values = [_per_reading(f"{argument}[{name!r}]", x, table) for name, x in columns.items()]
    if any(np.isinf(x).any() for x in values):
        raise BeliefError(f"{argument} holds an infinite value. Mark it missing with NaN.")
    return list(columns), np.reshape(values, (len(values), len(table.item))).T
