"""Small dense kernels and their derivatives: the only code that factors a matrix or asks the platform."""

from .devices import compiled, record, replay
from .elementwise import diagonal, diagonal_matrix, everywhere, fold, patch, reciprocal, symmetrise
from .elimination import asymmetry_tolerance
from .inverse import Inverse, asymmetric, cholesky, eigh, invert, semidefinite
from .lanes import settled
from .loops import scan
from .pivoting import general_inverse, triangle
from .precise import precise_affine
from .primitive import broadcast_batch
from .products import dot, gram, matmul, matvec
from .rank import independent
from .sharing import jvp_of_moving, moving, sharing
from .sums import batch_max, batch_sum, pairwise_sum, segment_sum, two_sum
from .tiles import memberwise

__all__ = [
    "Inverse",
    "asymmetric",
    "asymmetry_tolerance",
    "batch_max",
    "batch_sum",
    "broadcast_batch",
    "cholesky",
    "compiled",
    "diagonal",
    "diagonal_matrix",
    "dot",
    "eigh",
    "everywhere",
    "fold",
    "general_inverse",
    "gram",
    "independent",
    "invert",
    "jvp_of_moving",
    "matmul",
    "matvec",
    "memberwise",
    "moving",
    "pairwise_sum",
    "patch",
    "precise_affine",
    "reciprocal",
    "record",
    "replay",
    "scan",
    "segment_sum",
    "semidefinite",
    "settled",
    "sharing",
    "symmetrise",
    "triangle",
    "two_sum",
]
