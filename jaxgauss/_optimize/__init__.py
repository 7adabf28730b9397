"""Searching for the mode of an energy."""

from .faults import SearchFault
from .problem import NOISE, Local, Problem, Scalar, Solve, Step, Vector, inside
from .trust_region import Found, curved, least_damping, search

__all__ = [
    "Found",
    "Local",
    "NOISE",
    "Problem",
    "Scalar",
    "SearchFault",
    "Solve",
    "Step",
    "Vector",
    "curved",
    "inside",
    "least_damping",
    "search",
]
