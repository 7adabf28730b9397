"""Searching for the mode of an energy, and for the minimum of a loss."""

from .either import when
from .faults import SearchFault
from .problem import NOISE, Local, Problem, Scalar, Solve, Step, Vector, inside
from .quasi_newton import Search, State, Status
from .site import Point, Space
from .survey import MOST_SURVEYED, Curvature
from .trust_region import Found, curved, least_damping, search

__all__ = [
    "Curvature",
    "Found",
    "Local",
    "MOST_SURVEYED",
    "NOISE",
    "Point",
    "Problem",
    "Scalar",
    "Search",
    "SearchFault",
    "Solve",
    "Space",
    "State",
    "Status",
    "Step",
    "Vector",
    "curved",
    "inside",
    "least_damping",
    "search",
    "when",
]
