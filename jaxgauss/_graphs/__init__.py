"""Factor graphs: structure on the host, sparse elimination, and belief propagation."""

from .factor import Factor
from .graph import FactorGraph
from .results import PropagateResult, SolveResult

__all__ = [
    "Factor",
    "FactorGraph",
    "PropagateResult",
    "SolveResult",
]
