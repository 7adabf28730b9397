"""Working precision, small matrices, sums and scans: the only code that extends JAX or asks the platform."""

from .devices import compiled, compiled_wide, record, replay
from .elementwise import (
    all_finite,
    diagonal,
    diagonal_matrix,
    everywhere,
    fold,
    mirrored,
    patch,
    reciprocal,
    symmetrise,
)
from .emit import reduce_by
from .inverse import Inverse, cholesky, eigh, invert
from .lanes import settled
from .loops import looping, once
from .pivoting import general_inverse, ldl
from .pool import pooled_loop
from .precision import has_float64, on_device, rounded, tracing, working_dtype, working_precision
from .primitive import broadcast_batch, over_batch, uses
from .products import dot, gram, matmul, matvec
from .rank import for_each, reveal_rank
from .sharing import jvp_of_moving, moving, sharing
from .sums import pairwise_sum, segment_sum, sums_and_maxima
from .whiten import factor_whitener
from .widening import held_where, memberwise, wide

__all__ = [
    "Inverse",
    "all_finite",
    "broadcast_batch",
    "cholesky",
    "compiled",
    "compiled_wide",
    "diagonal",
    "diagonal_matrix",
    "dot",
    "eigh",
    "everywhere",
    "factor_whitener",
    "fold",
    "for_each",
    "general_inverse",
    "gram",
    "has_float64",
    "held_where",
    "invert",
    "jvp_of_moving",
    "ldl",
    "looping",
    "matmul",
    "matvec",
    "memberwise",
    "mirrored",
    "moving",
    "on_device",
    "once",
    "over_batch",
    "pairwise_sum",
    "patch",
    "pooled_loop",
    "reciprocal",
    "record",
    "reduce_by",
    "replay",
    "reveal_rank",
    "rounded",
    "segment_sum",
    "settled",
    "sharing",
    "sums_and_maxima",
    "symmetrise",
    "tracing",
    "uses",
    "wide",
    "working_dtype",
    "working_precision",
]
