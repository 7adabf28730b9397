"""Pictures of beliefs, on matplotlib: install the `plot` extra.

Each function but `residuals` draws on `ax`, or on the current axes, and returns them. Other keywords go to matplotlib.
"""

import datetime
import numbers
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from scipy.stats import norm

from ._beliefs import Dirac, Gaussian, Mixture, Samples, coordinates
from ._calibration import Calibration
from ._kalman import FilterResult

__all__ = ["calibration", "density", "ellipses", "residuals", "track"]

MAX_CURVES = 1000
MAX_PANELS = 24


def _plain(style: dict[str, Any]) -> dict[str, Any]:
    """Keep matplotlib from reading a label as mathematics."""
    return style | {"label": str(style["label"]).replace("$", r"\$")} if "label" in style else style


def _moments(belief: Gaussian, index: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    part, size = belief.marginal(index), len(index)
    return np.asarray(part.mean, float).reshape(-1, size), np.asarray(part.cov, float).reshape(-1, size, size)


def density(
    belief: Gaussian | Mixture | Samples | Dirac, ax: Axes | None = None, *, index: int = 0, **style: Any
) -> Axes:
    """The marginal density of coordinate `index`: a curve for each batch member, up to 1,000.

    Samples give a weighted histogram, and a point mass a vertical line. Refused if that marginal is improper.
    """
    if not isinstance(belief, Gaussian | Mixture | Samples | Dirac):
        raise TypeError(f"belief must be a Gaussian, Mixture, Samples or Dirac, got {type(belief).__name__}.")
    if np.prod(belief.batch_shape) > MAX_CURVES:
        raise ValueError(
            f"density draws at most {MAX_CURVES} beliefs, got {belief.batch_shape}. Index the batch first."
        )
    ax, style, chosen = ax or plt.gca(), _plain(style), coordinates(index, belief.dim)
    if len(chosen) != 1:
        raise ValueError(f"index must be one coordinate, got {index}. For two, use ellipses.")
    for member in (belief[i] if i else belief for i in np.ndindex(belief.batch_shape)):
        if isinstance(member, Dirac):
            ax.axvline(float(member.value[chosen[0]]), **style)
        elif isinstance(member, Samples):
            points, weights = np.asarray(member.points[:, chosen[0]], float), np.asarray(member.weights, float)
            bins = int(np.clip(np.sqrt(float(member.effective_sample_size())), 10, 100))
            ax.hist(points, weights=weights, density=True, **({"bins": bins, "histtype": "step"} | style))
        else:
            weights = np.asarray(member.weights, float) if isinstance(member, Mixture) else np.ones(1)
            parts = member.components[weights > 1e-6] if isinstance(member, Mixture) else member
            (mean, var), weights = _moments(parts, chosen), weights[weights > 1e-6]
            mean, std = mean[:, 0], np.sqrt(var[:, 0, 0])
            # Each of the heaviest components brings its own points, so that no narrow peak is stepped over.
            heavy = np.argsort(-weights)[:50]
            x = np.sort((mean[heavy] + np.linspace(-4, 4, 161)[:, None] * std[heavy]).ravel())
            ax.plot(x, sum(w * norm.pdf(x, m, s) for w, m, s in zip(weights, mean, std, strict=True)), **style)
        style.pop("label", None)  # one legend entry for the batch
    ax.set(xlabel=ax.get_xlabel() or f"x[{chosen[0]}]", ylabel=ax.get_ylabel() or "density")
    return ax


def ellipses(
    beliefs: Gaussian | Mixture, ax: Axes | None = None, *, prob: float = 0.95, index: Any = (0, 1), **style: Any
) -> Axes:
    """The ellipse that holds `prob` of each belief's marginal over two coordinates, all as one collection.

    A mixture gives one for each component that has weight. Refused if that marginal is improper.
    """
    beliefs = (
        beliefs.components[np.isfinite(np.asarray(beliefs.log_weights))] if isinstance(beliefs, Mixture) else beliefs
    )
    if not isinstance(beliefs, Gaussian):
        raise TypeError(f"beliefs must be a Gaussian or a Mixture, got {type(beliefs).__name__}.")
    chosen = coordinates(index, beliefs.dim)
    if len(chosen) != 2 or not 0 < prob < 1:
        raise ValueError(f"index must be two coordinates and prob between 0 and 1, got {index} and {prob}.")
    ax, (mean, cov) = ax or plt.gca(), _moments(beliefs, chosen)
    angles = np.linspace(0, 2 * np.pi, 128 if len(mean) < 100 else 32, endpoint=False)
    circle = np.sqrt(-2 * np.log1p(-prob)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    outlines = mean[:, None] + circle @ np.linalg.cholesky(cov).swapaxes(1, 2)
    defaults = {
        "facecolor": "none",
        "edgecolor": f"C{len(ax.collections)}",
        "linewidth": 1.5 if len(mean) < 100 else 0.4,
    }
    style = cbook.normalize_kwargs(_plain(style), PolyCollection)
    defaults["edgecolor"] = style.pop("color", defaults["edgecolor"])
    ax.add_collection(PolyCollection(list(outlines), **(defaults | style)))
    ax.autoscale_view()
    ax.set(xlabel=ax.get_xlabel() or f"x[{chosen[0]}]", ylabel=ax.get_ylabel() or f"x[{chosen[1]}]")
    return ax


def calibration(
    result: Calibration, ax: Axes | None = None, *, what: str = "var", prob: float = 0.95, **style: Any
) -> Axes:
    """Each sensor's "var", "bias" or "gain", with error bars that hold `prob`. A variance at zero is a cross."""
    if not isinstance(result, Calibration):
        raise TypeError(f"result must come from calibrate, got {type(result).__name__}.")
    titles = {"var": "variance", "bias": "bias", "gain": "gain"}
    if what not in titles or not 0 < prob < 1:
        raise ValueError(f"what must be one of {list(titles)} and prob between 0 and 1, got {what!r} and {prob}.")
    ax, rows = ax or plt.gca(), np.arange(len(result.sensors))
    values, errors = (getattr(result, name).reshape(len(rows), -1) for name in (what, f"{what}_se"))
    dim = values.shape[1]
    heights = rows[:, None] + 0.5 * (np.arange(dim) - (dim - 1) / 2) / dim
    for k in range(dim):
        options: dict[str, Any] = {"fmt": "o", "capsize": 3, "label": f"coordinate {k}" if dim > 1 else None}
        options |= _plain(style)
        known = np.isfinite(errors[:, k])
        ax.errorbar(values[known, k], heights[known, k], xerr=norm.ppf(0.5 + prob / 2) * errors[known, k], **options)
    zero = np.isnan(errors) & ~np.isnan(values)
    if zero.any():
        ax.plot(values[zero], heights[zero], "x", color="red", markersize=8, label="at zero")
    if dim > 1 or zero.any():
        ax.legend()
    shown = rows[:: -(-len(rows) // 30)]
    ax.set_yticks(shown, [str(result.sensors[i]) for i in shown], parse_math=False)
    ax.set(xlabel=f"{titles[what]}, with {100 * prob:g}% intervals", ylim=(len(rows) - 0.5, -0.5))
    return ax


def residuals(
    result: Calibration, *, sensors: Any = None, against: Any = None, index: int = 0, **style: Any
) -> list[Axes]:
    """A new figure with a panel for each sensor, up to 24: its readings' distances from what the others predict.

    They are in deviations, so most should lie in the band, with no trend. Outliers are red. `against` has a value for
    each row of the readings, such as a covariate, and defaults to the items. `index` picks a coordinate.
    """
    if not isinstance(result, Calibration):
        raise TypeError(f"result must come from calibrate, got {type(result).__name__}.")
    chosen = list(result.sensors if sensors is None else sensors)
    if not 0 < len(chosen) <= MAX_PANELS or any(label not in result.sensors for label in chosen):
        raise ValueError(f"sensors must name 1 to {MAX_PANELS} of the calibration's sensors, got {chosen[:30]}.")
    (k,), rows = coordinates(index, result.var[0].size), result._row_items
    wide, rows = rows is None, np.arange(len(result.items)) if rows is None else rows
    values, flagged = (x if result.var.ndim == 1 else x[..., k] for x in (result.residuals, result.outliers))
    x = result.items[rows] if against is None else np.asarray(against)
    if x.shape != values.shape[:1]:
        raise ValueError(
            f"against must have a value for each of the {len(values)} rows of the readings, got {x.shape}."
        )
    if x.dtype.kind in "OUS" and not isinstance(x[0], numbers.Real | datetime.date):
        x = rows if against is None else np.unique(x.astype(str), return_inverse=True)[1]
    x, owner = np.broadcast_arrays(x[:, None] if wide else x, result._row_sensors)

    size = 8, 0.6 + 1.3 * len(chosen)
    axes = plt.subplots(len(chosen), sharex=True, squeeze=False, figsize=size, layout="constrained")[1][:, 0]
    for ax, label in zip(axes, chosen, strict=True):
        own, options = (owner == result.sensors.index(label)) & ~np.isnan(values), {"markersize": 2} | _plain(style)
        ax.axhspan(-1.96, 1.96, color="0.9", linewidth=0)
        ax.plot(x[own & ~flagged], values[own & ~flagged], ".", **options)
        ax.plot(x[own & flagged], values[own & flagged], "x", color="red", markersize=4)
        ax.set_ylabel(str(label), parse_math=False)
    axes[0].set_title("residuals, in standard deviations")
    return list(axes)


def track(
    result: FilterResult, ax: Axes | None = None, *, index: int = 0, times: Any = None, prob: float = 0.95, **style: Any
) -> Axes:
    """Coordinate `index` of a filtered or smoothed state against time, in a band that holds `prob`.

    `times` has one entry for each step, and may be dates. Steps that are improper are left blank.
    """
    if not isinstance(result, FilterResult):
        raise TypeError(f"result must come from kalman_filter or kalman_smoother, got {type(result).__name__}.")
    mean, std = np.asarray(result.mean, float), np.asarray(result.std, float)
    chosen, times = coordinates(index, mean.shape[-1]), np.arange(len(mean)) if times is None else np.asarray(times)
    if mean.ndim != 2 or len(chosen) != 1 or times.shape != mean.shape[:1] or not 0 < prob < 1:
        raise ValueError(
            "track draws one coordinate of one chain, with a time for each step and prob between 0 and 1; got means "
            f"of shape {mean.shape}, index {index}, times of shape {times.shape} and prob {prob}."
        )
    ax, centre, half = ax or plt.gca(), mean[:, chosen[0]], norm.ppf(0.5 + prob / 2) * std[:, chosen[0]]
    (line,) = ax.plot(times, centre, **_plain(style))
    ax.fill_between(times, centre - half, centre + half, color=line.get_color(), alpha=0.25, linewidth=0)
    ax.set(xlabel=ax.get_xlabel() or "time", ylabel=ax.get_ylabel() or f"x[{chosen[0]}]")
    return ax
