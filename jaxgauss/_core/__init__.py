"""What every layer shares: one door for input, the way that values are refused, and users' functions."""

from .bypass import bypassed
from .casts import without_overflow
from .errors import (
    BeliefError,
    Cause,
    Checkable,
    answer,
    check,
    explain,
    flag,
    is_traced,
    of_shape,
    poison,
    refuse,
    remembered,
    worst,
)
from .functions import Function, as_arguments, as_leaf, float_dtypes, is_data
from .implicit import with_implicit_derivative
from .inputs import (
    MAX_DIM,
    Data,
    Inputs,
    blurs,
    common_batch,
    host_array,
    require_digits,
    require_dim,
    require_last_axis,
    static_shape,
)
from .text import digits, printable, progress_bar, table

__all__ = [
    "BeliefError",
    "Cause",
    "Checkable",
    "Data",
    "Function",
    "Inputs",
    "MAX_DIM",
    "answer",
    "as_arguments",
    "as_leaf",
    "blurs",
    "bypassed",
    "check",
    "common_batch",
    "digits",
    "explain",
    "flag",
    "float_dtypes",
    "host_array",
    "is_data",
    "is_traced",
    "of_shape",
    "poison",
    "printable",
    "progress_bar",
    "refuse",
    "remembered",
    "require_digits",
    "require_dim",
    "require_last_axis",
    "static_shape",
    "table",
    "with_implicit_derivative",
    "without_overflow",
    "worst",
]
