"""Why a graph is refused, and what to do about it."""

from .._core import Cause

_REFACTOR = (
    "Give the factors as functions, or build them with model.likelihood(y, near=...), which work near the answer; or "
    "add absolute readings.{working}"
)


class GraphFault(Cause):
    LOST_SCALE = 5, f"rounding may have moved the graph's log evidence by over 0.1 nat. {_REFACTOR}"
    ROUNDED_GRAPH = 16, f"rounding may have moved this variable's mean by over 0.1 standard deviation. {_REFACTOR}"
    UNDER_CONSTRAINED = (
        22,
        (
            "the graph is under-constrained: some direction that moves this variable is flat or has negative "
            "curvature, or so nearly that rounding decides. Relative readings alone fix no origin, so add a prior or "
            "an absolute reading.{working}"
        ),
    )
    SWEEP_LIMIT = (
        42,
        (
            "belief propagation did not converge within its sweeps, and may be diverging. Use solve, add damping or "
            "raise max_steps. allow_unconverged=True gives the last beliefs."
        ),
    )
    DIVERGED = (
        44,
        (
            "belief propagation diverged, as it can on tight loops or with indefinite potentials. Use solve, or add "
            "damping."
        ),
    )
    BAD_DAMPING = 70, "damping must be at least 0 and below 1."
