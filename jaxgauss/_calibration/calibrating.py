"""Learning each sensor's variance, bias and gain from readings of shared items, with no ground truth."""

import operator
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from .._core import BeliefError, Data, host_array, progress_bar
from .calibration import Calibration
from .covariates import Scales, read_covariates
from .estimating import Learned, Problem, learn
from .fusing import Sensors
from .identify import names
from .readings import Readings, read


def calibrate(
    readings: Data,
    *,
    sensor: Data = None,
    item: Data = None,
    bias: bool = True,
    gain: bool = False,
    reference: Hashable = None,
    known_var: Mapping[Any, Data] | None = None,
    shared: Iterable[Iterable[Hashable]] = (),
    bias_covariates: Data = None,
    noise_covariates: Data = None,
    robust: bool = False,
    pool: bool = False,
    max_steps: int = 500,
    allow_unconverged: bool = False,
    progress: bool = True,
) -> Calibration:
    """Maximum likelihood for: reading = gain[sensor] × (x[item] + shared errors) + bias[sensor] + N(0, var[sensor]).

    `readings` is a wide table (items, sensors[, dim]) with NaN in its gaps, whose columns or `sensor` name the
    sensors; or a long one (n[, dim]) with a `sensor` and an `item` label for each reading. The coordinates of
    vector readings are calibrated separately. Each x has a flat prior; with `gain=True` the items share a
    learned Gaussian one. The `reference` sensor has bias 0 and gain 1. It defaults to the first of `known_var`, or else
    to the first column or the first label in sorted order.

    `known_var` maps sensors to variances that are not learned. Each group of sensors in `shared` has a common error.
    The bias is linear in `bias_covariates`, and the log variance in `noise_covariates`; each has a row for each item or
    for each reading. With `robust`, outliers lose their weight. With `pool`, rarely seen sensors shrink to the fleet.

    It runs on the host, in float64, for at most 1,000 sensors. It refuses, naming the sensors, what the readings
    cannot identify. It warns of a variance whose optimum is zero, and when it has not converged; then its beliefs
    are refused unless `allow_unconverged`. Error that all sensors share cannot be seen.

    >>> rng = np.random.default_rng(0)
    >>> z = rng.normal(size=(5000, 1)) + [0.0, 1.0, -1.0] + rng.normal(size=(5000, 3)) * [1.0, 1.5, 2.0]
    >>> result = jg.calibrate(z)
    >>> np.sqrt(result.var).round(1).tolist(), result.bias.round(1).tolist()
    ([1.0, 1.5, 2.0], [0.0, 1.0, -1.0])
    """
    if not all(isinstance(option, bool | np.bool_) for option in (bias, gain, robust, pool)):
        raise TypeError("bias, gain, robust and pool must be True or False. Name the reference sensor with reference=.")
    if operator.index(max_steps) < 1:
        raise ValueError(f"max_steps must be at least 1, got {max_steps}.")
    table = read(readings, sensor, item)
    known, (groups, members), reads = _known(table, known_var), _groups(table, shared), table.counts > 0
    if not reads.any(1).all():
        raise BeliefError(f"cannot identify {names(table.sensors, ~reads.any(1))}: no readings. Leave them out.")
    if reference is None:
        first = int(np.argmax(2 * ~np.isnan(known[:, 0]) * reads.all(1) + reads.all(1)))
    elif not reads[first := _position(table, "reference", reference)].all():
        raise BeliefError(
            f"the reference {reference!r} must read every coordinate. Choose another, or calibrate them apart."
        )

    scales, covariates = [], []
    for argument, given, centred in (
        ("bias_covariates", bias_covariates, bias),
        ("noise_covariates", noise_covariates, True),
    ):
        labels, values = read_covariates(argument, given, table)
        scales.append(Scales.of(argument, labels, values, table.item, bool(centred)))
        covariates.append(values - scales[-1].centre)

    def coordinate(k: int) -> Learned:
        """Sensors that do not read it have NaN, and so do groups that it leaves with nothing to share."""
        own, column = reads[:, k], table.column(k, *covariates)[0]
        if not own.any():
            raise BeliefError(f"cannot identify coordinate {k}: no sensor reads it. Leave it out.")
        kept, codes = members[own].sum(0) >= np.minimum(members.sum(0), 2), np.cumsum(own) - 1
        problem = Problem(
            column=column._replace(sensor=codes[column.sensor]),
            sensors=[table.sensors[s] for s in np.flatnonzero(own)],
            groups=[groups[g] for g in np.flatnonzero(kept)],
            members=members[np.ix_(own, kept)],
            known_var=known[own, k],
            reference=int(codes[first]) if own[first] else 0,
            of_bias=scales[0],
            of_noise=scales[1],
            bias=bool(bias),
            gain=bool(gain),
            robust=bool(robust),
            pool=bool(pool),
            where=table.where(k),
        )
        found = learn(problem, max_steps, on_step)
        masks = Sensors(own, own, own, own, own, kept, None, None, None)
        sensors, errors = (Sensors._make(map(_spread, part, masks)) for part in found[:2])
        return found._replace(sensors=sensors, errors=errors, outlier_rate=_spread(found.outlier_rate, own))

    def on_step(log_evidence: float) -> None:
        bar.postfix = f"log evidence={log_evidence:.2f}"
        bar.update()

    with progress_bar("calibrate", progress) as bar:
        learned = [coordinate(k) for k in range(table.values.shape[1])]
    options = {"bias": bias, "gain": gain, "robust": robust, "allow_unconverged": allow_unconverged}
    result = Calibration._of(table, covariates, learned, first, known, groups, members, scales, options)
    for note in result._warnings:
        warnings.warn(note, RuntimeWarning, stacklevel=2)
    return result


def _spread(values: np.ndarray, mask: Bool[np.ndarray, " n"] | None) -> np.ndarray:
    if mask is None:
        return values
    whole = np.full((len(mask), *values.shape[1:]), np.nan)
    whole[mask] = values
    return whole


def _position(table: Readings, argument: str, label: Hashable) -> int:
    if label not in table.sensors:
        known = names(table.sensors, np.ones(len(table.sensors), bool))
        raise ValueError(f"{argument} must be {'one of' if argument == 'reference' else 'of'} {known}, got {label!r}.")
    return table.sensors.index(label)


def _known(table: Readings, known_var: Any) -> Float[np.ndarray, "sensors dim"]:
    known = np.full(table.counts.shape, np.nan)
    if known_var is not None and not hasattr(known_var, "items"):
        raise TypeError(f"known_var must map sensors to variances, as in {{{table.sensors[0]!r}: 0.25}}.")
    for label, given in () if known_var is None else known_var.items():
        var = host_array("known_var", given).astype(float)
        if var.shape not in ((), known.shape[1:]) or ((var <= 0) | np.isinf(var)).any():
            raise ValueError(
                f"known_var[{label!r}] must be a variance above zero, or one for each coordinate; got {given}. For a "
                "sensor that is nearly exact, give a small one."
            )
        known[_position(table, "known_var", label)] = var
    return known


def _groups(table: Readings, shared: Any) -> tuple[list[tuple], Bool[np.ndarray, "sensors groups"]]:
    groups = [] if shared is None else list(shared)
    if any(isinstance(group, str) or not isinstance(group, Iterable) for group in groups):
        raise TypeError(
            f"shared must be a list of groups of sensors, as in [{tuple(table.sensors[:2])}]; got {shared!r}."
        )
    members = np.zeros((len(table.sensors), len(groups)), bool)
    for g, group in enumerate(groups):
        members[[_position(table, "a group in shared", label) for label in group], g] = True
    if not members.any(0).all():
        raise ValueError("shared holds an empty group.")
    return [tuple(table.sensors[s] for s in np.flatnonzero(own)) for own in members.T], members
