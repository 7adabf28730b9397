"""The linear Gaussian model of a table of readings, in which items are independent.

    y[r] = loading[r] Σₖ pattern[r, k] t[k] + N(0, var[r])

The unknowns t are each item's value and the errors that its readings share. All have flat priors: a shared error's own
prior is one more row, which reads it as zero. With Λ the design, W = diag(1/var) and Σ = (ΛᵀWΛ)⁻¹, the evidence is that
of a Gaussian in y with the precision P = W − WΛΣΛᵀW.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from .._beliefs import LOG_2PI

Vector = Float[np.ndarray, " n"]
Matrix = Float[np.ndarray, "n k"]
Codes = Int[np.ndarray, " n"]
Sparse = Any  # a CSR array

_DENSE_FROM = 0.07  # the share of a matrix's entries in use from which a dense product is faster
_DENSE_ENTRIES, _SPARSE_ROWS = 2**22, 2**14  # at a time, so that they stay in the cache
_THREADS = 4


def scale_rows(matrix: Sparse, factors: Vector) -> Sparse:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


def squared(matrix: Sparse) -> Sparse:
    """Entry by entry, without the sorting that SciPy's `power` does first."""
    return sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)


def _compact(matrix: Sparse) -> Sparse:
    """With 32-bit indices, which its products inherit."""
    matrix.indices, matrix.indptr = sparse.safely_cast_index_arrays(matrix)
    return matrix


def one_block_each(codes: Codes, count: int, entries: Matrix) -> Sparse:
    """Row r holds entries[r] in the columns of block codes[r], of `count` blocks. A code of −1 leaves it empty."""
    width, used = entries.shape[1], codes >= 0
    columns = codes[used, None] * width + np.arange(width)
    starts = np.r_[0, np.cumsum(used) * width]
    return _compact(sparse.csr_array((entries[used].ravel(), columns.ravel(), starts), (len(codes), count * width)))


def gram(matrix: Sparse) -> Matrix:
    """matrixᵀ matrix."""
    rows, columns = matrix.shape
    dense = matrix.nnz > _DENSE_FROM * rows * columns
    size = _DENSE_ENTRIES // columns + 1 if dense else max(_SPARSE_ROWS, 16 * columns)

    def of_rows(start: int) -> Matrix:
        part = matrix[start : start + size]
        return (part := part.toarray()).T @ part if dense else (part.T.tocsr() @ part).toarray()

    with ThreadPoolExecutor(1 if dense else _THREADS) as threads:
        return sum(threads.map(of_rows, range(0, rows, size)), np.zeros((columns, columns)))


class Posterior(NamedTuple):
    mean: Vector  # of the unknowns
    root: Sparse  # with rootᵀ root = Σ
    loading: Vector  # this and the rest are for each row
    var: Vector
    spread: Sparse  # pattern rootᵀ
    predicted_var: Vector  # of the pattern's sum of unknowns
    weighted: Vector  # Py, which is the residual over its variance
    precision: Vector  # the diagonal of P
    log_evidence: Vector  # for each item

    @property
    def studentised(self) -> Vector:
        """Each row's distance from what the other rows predict, in deviations, where they predict it."""
        return self.weighted / np.sqrt(np.where(self.precision > 0, self.precision, np.nan))

    def quadratic(self, columns: Sparse) -> Matrix:
        """columnsᵀ P columns."""
        projected = scale_rows(self.spread, self.loading / self.var).T.tocsr() @ columns
        return gram(scale_rows(columns, self.var**-0.5)) - gram(projected)


class System:
    """`shares` is (readings, kinds): how much of each kind of shared error a reading holds, beside its item's value.

    The first unknowns are the values of `items`, which are those that were read. Then come the shared errors that each
    item has, and each of those adds a row after the readings.
    """

    def __init__(self, item: Codes, shares: Sparse) -> None:
        read = np.bincount(item) > 0
        self.items, item = np.flatnonzero(read), (np.cumsum(read) - 1)[item]
        count, kinds, shares = len(self.items), max(shares.shape[1], 1), shares.tocoo()
        errors, own = np.unique(item[shares.row] * kinds + shares.col, return_inverse=True)
        self.kind, self.item = errors % kinds, np.r_[item, errors // kinds]  # of each shared error, and of each row
        self.owner, added = np.r_[np.arange(count), errors // kinds], np.arange(len(errors))

        rows = np.r_[np.arange(len(item)), shares.row, len(item) + added]
        entries = np.r_[np.ones(len(item)), shares.data, np.ones(len(errors))]
        shape = len(self.item), len(self.owner)
        self.pattern = _compact(sparse.csr_array((entries, (rows, np.r_[item, count + own, count + added])), shape))
        self._transposed = self.pattern.T.tocsr()

        # Each item is a block of ΛᵀWΛ. With its value last, the root is as sparse as the sharing is.
        sizes = np.bincount(self.owner)
        order = np.lexsort((np.arange(len(self.owner)) < count, self.owner, sizes[self.owner]))
        lengths, numbers = np.unique(sizes, return_counts=True)
        parts = np.split(order, np.cumsum(lengths * numbers)[:-1])
        self._blocks = [part.reshape(-1, length) for part, length in zip(parts, lengths, strict=True)]
        self._row_start, self._column = np.empty_like(order), np.empty_like(order)
        self._row_start[order] = np.cumsum(sizes[self.owner[order]]) - sizes[self.owner[order]]
        for block in self._blocks:
            self._column[block] = np.arange(block.shape[1])

    def _root(self, weights: Vector) -> tuple[Sparse, Vector]:
        """The inverse of the Cholesky factor of ΛᵀWΛ, and its diagonal."""
        if len(self.owner) == len(self.items):
            diagonal = (self._transposed @ weights) ** -0.5
            return sparse.diags_array(diagonal, format="csr"), diagonal
        precision = (self._transposed @ scale_rows(self.pattern, weights)).tocoo()
        packed = np.zeros(sum(block.size * block.shape[1] for block in self._blocks))
        packed[self._row_start[precision.row] + self._column[precision.col]] = precision.data
        found = []
        for block in self._blocks:
            (count, size), first = block.shape, self._row_start[block[0, 0]]
            matrices = packed[first : first + count * size**2].reshape(count, size, size)
            roots = _inverse_of_lower(np.linalg.cholesky(matrices))
            k, i, j = np.nonzero(roots)
            found.append((roots[k, i, j], block[k, i], block[k, j]))
        entries, *places = map(np.concatenate, zip(*found, strict=True))
        root = _compact(sparse.csr_array((entries, places), precision.shape))
        return root, root.diagonal()

    def solve(self, y: Vector, loading: Vector, var: Vector, shared_var: Vector) -> Posterior:
        """The first three are for each reading, and `shared_var` is for each kind."""
        zeros = np.zeros(len(self.kind))
        y, loading, var = np.r_[y, zeros], np.r_[loading, zeros + 1], np.r_[var, shared_var[self.kind]]
        root, diagonal = self._root(loading**2 / var)
        mean, residual = np.zeros(len(self.owner)), y
        for _ in range(2):  # without the refinement, a nearly exact sensor's residual would be all rounding
            step = root.T @ (root @ (self._transposed @ (loading * residual / var)))
            mean, residual = mean + step, residual - loading * (self.pattern @ step)

        spread = self.pattern @ root.T.tocsr()
        predicted_var = squared(spread) @ np.ones(len(mean))
        log_evidence = np.bincount(self.owner, np.log(diagonal) + 0.5 * LOG_2PI)
        log_evidence -= 0.5 * np.bincount(self.item, residual**2 / var + np.log(var) + LOG_2PI)
        alone = np.bincount(self.item) == np.bincount(self.owner)
        precision = np.where(alone[self.item], 0, (1 - loading**2 * predicted_var / var) / var)
        return Posterior(mean, root, loading, var, spread, predicted_var, residual / var, precision, log_evidence)


def _inverse_of_lower(factors: Float[np.ndarray, "n k k"]) -> Float[np.ndarray, "n k k"]:
    """By forward substitution, which keeps the zeros that a general solver would fill with rounding."""
    inverse = np.zeros_like(factors)
    for i in range(factors.shape[1]):
        inverse[:, i, i] = 1 / factors[:, i, i]
        used = np.flatnonzero(factors[:, i, :i].any(0))
        inverse[:, i, :i] = -np.einsum("nk,nkj->nj", factors[:, i, used], inverse[:, used, :i]) * inverse[:, i, i, None]
    return inverse
