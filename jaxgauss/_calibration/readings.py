"""Wide and long tables of readings, as users hold them, in one long form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from .._core import BeliefError, Data, host_array, is_traced, require_dim

MAX_SENSORS = 1000


def item_means(values: Float[np.ndarray, "n k"], item: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n k"]:
    """At each reading, the mean over its item's readings of what is not NaN."""
    means = np.empty_like(values)
    with np.errstate(invalid="ignore"):
        for k, x in enumerate(values.T):
            means[:, k] = (np.bincount(item, np.nan_to_num(x)) / np.bincount(item, ~np.isnan(x)))[item]
    return means


def rows_by_sensor(sensor: Int[np.ndarray, " n"], count: int) -> list[Int[np.ndarray, " k"]]:
    """For each of `count` sensors, the positions of its readings, in order."""
    return np.split(np.argsort(sensor, kind="stable"), np.cumsum(np.bincount(sensor, minlength=count))[:-1])


class Column(NamedTuple):
    """The readings of one coordinate, with no gaps, and their covariates."""

    values: Float[np.ndarray, " n"]
    sensor: Int[np.ndarray, " n"]
    item: Int[np.ndarray, " n"]
    of_bias: Float[np.ndarray, "n b"]
    of_noise: Float[np.ndarray, "n c"]

    def take(self, rows: Int[np.ndarray, " k"]) -> "Column":
        return self if len(rows) == len(self.values) else self._make(x[rows] for x in self)

    def with_prior(self, sensor: int) -> "Column":
        """With one more `sensor`, which reads each item as zero, at the average of its readings' bias covariates."""
        last = np.full(self.item.max() + 1, -1)
        last[self.item] = np.arange(len(self.item))
        last = last[last >= 0]
        of_bias, of_noise = item_means(self.of_bias, self.item)[last], np.zeros((len(last), self.of_noise.shape[1]))
        added = np.zeros(len(last)), np.full(len(last), sensor), self.item[last], of_bias, of_noise
        return self._make(map(np.concatenate, zip(self, added, strict=True)))


class Readings(NamedTuple):
    """The cells of a table that hold a number."""

    values: Float[np.ndarray, "n dim"]  # NaN where an entry is missing
    sensor: Int[np.ndarray, " n"]
    item: Int[np.ndarray, " n"]
    sensors: list
    items: np.ndarray
    scalar: bool
    coordinates: list | None  # the labels of a vector's entries, if it has any
    # The table as it was given: its shape, the cells' places in it, and its labels if it had any.
    shape: tuple[int, ...]
    places: tuple[np.ndarray, ...]
    rows: np.ndarray | None
    columns: np.ndarray | None
    given_sensors: Int[np.ndarray, " k"]  # of each column, or of each row of a long table
    given_items: Int[np.ndarray, " k"] | None

    @property
    def wide(self) -> bool:
        return len(self.shape) == 2

    @property
    def counts(self) -> Int[np.ndarray, "sensors dim"]:
        return np.stack([np.bincount(self.sensor[x == x], minlength=len(self.sensors)) for x in self.values.T], 1)

    def where(self, k: int) -> str:
        return "" if self.scalar else f" in coordinate {k}"

    def column(self, k: int, of_bias: np.ndarray, of_noise: np.ndarray) -> tuple[Column, Int[np.ndarray, " n"]]:
        """Coordinate k, and which cells hold it."""
        rows = np.flatnonzero(~np.isnan(self.values[:, k]))
        return Column(self.values[:, k], self.sensor, self.item, of_bias, of_noise).take(rows), rows

    def like_given(self, cells: np.ndarray, gap: Any) -> np.ndarray:
        whole = np.full(self.shape + cells.shape[1:], gap)
        whole[self.places] = cells
        return whole[..., 0] if self.scalar else whole


def labels_along(x: Data, axis: int) -> np.ndarray | None:
    """The labels that pandas or xarray has for an axis, if any."""
    if hasattr(x, "dims"):
        return np.asarray(x.indexes[x.dims[axis]]) if x.ndim and x.dims[axis] in x.indexes else None
    return np.asarray(x.axes[axis]) if hasattr(x, "axes") else None


def _is_missing(label: Any) -> bool:
    return label is None or str(label != label) != "False"  # NaN and NaT give True, pandas' NA gives <NA>


def _labels(name: str, given: Data, count: int) -> np.ndarray:
    if isinstance(given, list | tuple):
        labels = np.fromiter(given, object)
    elif isinstance(given, np.ma.MaskedArray):
        labels = np.where(np.ma.getmaskarray(given), None, given.data.astype(object))  # pyright: ignore[reportArgumentType, reportCallIssue]
    else:
        labels = np.asarray(given)
        if labels.dtype.kind == "f" and getattr(given, "dtype", None) != labels.dtype and hasattr(given, "to_numpy"):
            # pandas makes floats of integers that have a gap, which would merge long ids.
            labels = np.asarray(given.astype(object))
    if labels.shape != (count,):
        raise ValueError(f"{name} must hold {count} labels, to match the readings, got shape {labels.shape}.")
    return labels


def _number(name: str, labels: np.ndarray, needed: np.ndarray, sort: bool) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and the position of each given label among them, or −1 where it is missing."""
    if labels.dtype != object and sort:
        distinct, codes = np.unique(labels, return_inverse=True)
        present = distinct == distinct  # NaN and NaT sort last
        distinct, codes = distinct[present], np.where(present[codes], codes, -1)
    else:
        names = [label for label in dict.fromkeys(labels.tolist()) if not _is_missing(label)]
        if sort:
            names.sort(key=lambda x: ("" if isinstance(x, int | float | np.number) else type(x).__name__, x))
        position = {label: i for i, label in enumerate(names)}
        distinct = np.fromiter(names, object)
        codes = np.fromiter((position.get(label, -1) for label in labels.tolist()), int)
    for row in np.flatnonzero((codes < 0) & needed)[:1]:
        raise ValueError(f"{name} label {row} is missing. Label that reading, or drop it.")
    return distinct, codes


def _table(readings: Data, wide: bool) -> tuple[Data, np.ndarray | None, Any]:
    """The numbers, and the labels of their rows and of a wide table's columns."""
    if isinstance(readings, Mapping):
        indexes = [x for x in (labels_along(x, 0) for x in readings.values()) if x is not None]
        if any(not np.array_equal(index, indexes[0]) for index in indexes):
            raise ValueError("the columns of readings have different indexes. Align them with pd.DataFrame(readings).")
        values = np.stack([host_array(str(name), x) for name, x in readings.items()], 1)
        return values, next(iter(indexes), None), list(readings)
    if wide and "sensor" in getattr(readings, "dims", ()) and readings.ndim > 1:
        readings = readings.transpose(next(dim for dim in readings.dims if dim != "sensor"), "sensor", ...)
    return (
        readings,
        labels_along(readings, 0),
        labels_along(readings, 1) if wide and getattr(readings, "ndim", 0) > 1 else None,
    )


def _among(known: list, sensors: np.ndarray, codes: np.ndarray, used: np.ndarray) -> np.ndarray:
    """The codes as positions among the `known` sensors. An unknown one may be there if it has no reading."""
    position = {label: i for i, label in enumerate(known)}
    found = np.array([position.get(label, -1) for label in sensors.tolist()] + [-1])[codes]
    if (stray := np.unique(codes[used & (found < 0)])).size:
        raise ValueError(
            f"the calibration does not know the sensors {sensors[stray].tolist()[:12]}; its own are {known[:12]}"
            f"{' and more' * (len(known) > 12)}. Leave those readings out, or calibrate again with them."
        )
    return found


def _require_same_order(name: str, given: Data, rows: np.ndarray | None) -> None:
    own = labels_along(given, 0)
    if own is not None and rows is not None and not np.array_equal(own, rows) and set(own) == set(rows):
        raise ValueError(
            f"{name} and readings have the same index in different orders. Take both from one table, or pass plain "
            "arrays that are in one order."
        )


def _in_coordinates(values: np.ndarray, own: list, known: list) -> np.ndarray:
    """The last axis in the `known` order, with NaN for what is not there."""
    if len(set(own)) < len(own) or not set(own) <= set(known):
        raise ValueError(f"the readings' coordinates must be among {known}, got {own}. Rename them, or pass an array.")
    whole = np.full((*values.shape[:-1], len(known)), np.nan)
    whole[..., [known.index(label) for label in own]] = values
    return whole


def read(
    readings: Data, sensor: Data, item: Data, known: list | None = None, coordinates: list | None = None
) -> Readings:
    """With `known` sensors, these are new readings by some of those, and of some of those `coordinates`."""
    if is_traced(readings):
        cure = "fit on a fused log_evidence" if known is None else "the calibration's model()"
        raise TypeError(f"a calibration runs on the host. Inside jit, vmap or grad, use {cure}.")
    readings, rows, columns = _table(readings, item is None)
    values = host_array("readings", readings).astype(float, copy=False)
    rank = 2 if item is None else 1
    if values.ndim not in (rank, rank + 1) or (sensor is None and item is not None):
        raise ValueError(
            "readings must be a table (items, sensors[, dim]), or (n[, dim]) with both sensor= and item= "
            f"labels; got shape {values.shape}, with sensor= {'not ' * (sensor is None)}given and item= "
            f"{'not ' * (item is None)}given."
        )
    scalar = values.ndim == rank
    values = values[..., None] if scalar else values
    if not scalar and (own := labels_along(readings, -1)) is not None and own.tolist() != coordinates:
        values = values if coordinates is None else _in_coordinates(values, own.tolist(), coordinates)
        coordinates = coordinates or own.tolist()
    require_dim("readings", values.shape[-1])
    for index in np.argwhere(np.isinf(values))[:1]:
        raise BeliefError(f"the reading at index {index[:rank].tolist()} is infinite. Mark it missing with NaN.")
    seen = ~np.isnan(values).all(-1)
    if not seen.any() and known is None:
        raise ValueError(f"readings of shape {values.shape[:rank]} hold no number to learn from.")

    places, item_codes = np.nonzero(seen), None
    if item is None:
        if known is not None and sensor is None and columns is None and seen.shape[1] != len(known):
            raise ValueError(f"readings have {seen.shape[1]} columns for {len(known)} sensors. Name them with sensor=.")
        names = next(x for x in (sensor, columns, known, np.arange(seen.shape[1])) if x is not None)
        columns, used = _labels("sensor", names, seen.shape[1]), seen.any(0)
        sensors, codes = _number("sensor", columns, used, sort=False)
        items = np.arange(len(seen)) if rows is None else rows
    else:
        _require_same_order("sensor", sensor, rows)
        _require_same_order("item", item, rows)
        sensors, codes = _number("sensor", _labels("sensor", sensor, len(seen)), used := seen, sort=True)
        items, item_codes = _number("item", _labels("item", item, len(seen)), seen, sort=True)
    sensors, codes = (sensors.tolist(), codes) if known is None else (known, _among(known, sensors, codes, used))
    if len(sensors) > MAX_SENSORS:
        raise ValueError(
            f"calibrate takes at most {MAX_SENSORS} sensors, got {len(sensors)}. A wide table has a row for "
            "each item and a column for each sensor, so it may need transposing. Otherwise pool sensors under "
            "one label, or use fit with fuse_by."
        )
    cells = values[seen], codes[places[-1]], places[0] if item_codes is None else item_codes[seen]
    return Readings(*cells, sensors, items, scalar, coordinates, seen.shape, places, rows, columns, codes, item_codes)
