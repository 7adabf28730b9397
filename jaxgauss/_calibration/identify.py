"""Which parameters a pattern of readings can identify: a rank test on the information."""

import numpy as np
from jaxtyping import Bool
from scipy import linalg, sparse
from scipy.sparse import csgraph

from .._core import BeliefError
from .readings import rows_by_sensor
from .sensor_model import Parameters, SensorModel

Mask = Bool[np.ndarray, " k"]

_NULL = 1e-9  # of the information that the readings would hold if every item's value were known
_NAMED = 12
_SAMPLED = 50

_CURES = {
    "variance": (
        "Two sensors that read an item once each show only the sum of their variances. Give one's with known_var=, or "
        "add items that three sensors read, overlaps that close a triangle, or repeated readings of an item by one "
        "sensor. Among many sensors, pool=True fills in for a few."
    ),
    "shared error": (
        "It shows only against readings from outside the group whose own noise is known, from known_var= or from "
        "another sensor outside it."
    ),
    "bias": (
        "No chain of shared items links them to the reference sensor. Add items that both groups read, "
        "calibrate each group on its own, or pass bias=False."
    ),
    "gain": "Add items that three sensors read, or repeated readings, give known_var=, or pass gain=False.",
    "slope": "A covariate must vary over a sensor's readings, and not in step with the others. Leave it out.",
}


def names(labels: list, chosen: Mask, noun: str = "sensor") -> str:
    found = [repr(labels[i]) for i in np.flatnonzero(chosen)]
    more = f" and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    return f"{noun}{'s' * (len(found) > 1)} {', '.join(found[:_NAMED])}{more}"


def _undetermined(model: SensorModel, free: Mask) -> Parameters:
    """The free parameters that some null direction of the information moves.

    The rank is the same at almost every point and for almost all readings, so any irregular ones will do.
    """
    layout, rng, size = model.layout, np.random.default_rng(0), np.full(len(free), float(model.count.sum()))
    theta, counts = layout.split(rng.uniform(0.7, 1.4, len(free))), layout.split(size)
    theta.noise[:] = 0.01
    if not layout.gain:
        theta.loading[:] = 1
    for part in counts:
        part[: len(model.count)].T[:] = np.maximum(model.count, 1)
    values = np.r_[rng.normal(size=len(model.column.values)), model.readings.values[len(model.column.values) :]]
    information = model.information(theta, model.posterior(theta, values))
    information = (information / np.sqrt(np.outer(size, size)))[np.ix_(free, free)]
    moved = np.zeros(len(free), bool)
    try:
        linalg.cholesky(information - _NULL * np.eye(len(information)))
    except linalg.LinAlgError:
        moved[free] = (linalg.eigh(information, subset_by_value=(-np.inf, _NULL))[1] ** 2).sum(1) > _NULL
    return layout.split(moved)


def _sample(model: SensorModel) -> SensorModel:
    """The items of a few of each sensor's readings. What those identify, all the items do."""
    column = model.column
    chosen = np.zeros(column.item.max() + 1, bool)
    for rows in rows_by_sensor(column.sensor, len(model.count)):
        chosen[column.item[rows[:: len(rows) // _SAMPLED + 1]]] = True
    return SensorModel(column.take(np.flatnonzero(chosen[column.item])), model.layout)


def require_identified(
    model: SensorModel, free: Mask, reference: int, labels: tuple[list, list, list, list], pooled: bool, where: str
) -> None:
    """Refuse, by name, unless the readings determine every free parameter, or when `pooled` those of most sensors.

    `labels` are those of the sensors, the groups, the bias covariates and the noise covariates.
    """
    (sensors, groups, *covariates), loose = labels, _undetermined(_sample(model), free)
    loose = _undetermined(model, free) if any(part.any() for part in loose) else loose
    count, unlinked = len(sensors), loose.mean[:-1, 0] & ~loose.mean[:-1, 1:].any(1)
    if model.layout.gain:  # a shared prior would tie unlinked groups together on nothing but that assumption
        item, sensor = model.column.item, model.column.sensor
        cells = sparse.csr_array((np.ones(len(item)), (item, sensor)), (item.max() + 1, count))
        component = csgraph.connected_components(cells.T @ cells, directed=False)[1]
        unlinked = component != component[reference]

    problems = [
        ("variance", "variance", loose.var[:count]),
        ("bias", "bias", unlinked),
        ("gain", "gain", loose.loading),
    ]
    for kind, slopes, given in zip(("bias", "noise"), (loose.mean[:-1, 1:], loose.noise), covariates, strict=True):
        problems += [(f"{kind} slope in {name!r}", "slope", own) for name, own in zip(given, slopes.T, strict=True)]
    sound = ~np.stack([chosen for *_, chosen in problems]).any(0)
    lines = [
        f"cannot identify the {what} of {names(sensors, chosen)}{where}. {_CURES[cure]}"
        for what, cure, chosen in problems
        if chosen.any() and not (pooled and sound.sum() > max(2, count / 2) and sound[reference])
    ]
    if loose.var[count:].any():
        which = names(groups, loose.var[count:], "group")
        lines.insert(0, f"cannot identify the shared error of {which}{where}. {_CURES['shared error']}")
    if lines:
        raise BeliefError("\n".join(lines))
