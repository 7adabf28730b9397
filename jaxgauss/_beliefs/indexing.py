"""Indexing: the batch axes of a stored form, and static sets of coordinates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array

from .. import _linalg as la
from .refusal import Fault, is_traced

Form = Any  # a named tuple of arrays, each of which starts with the batch shape of its `fault`
_MOST_RUNS = 3  # of consecutive coordinates, beyond which a gather beats joining slices


def take(form: Form, index: tuple) -> Form:
    """Index as NumPy would. Positions are passed to the compiled code as data, so new ones do not recompile."""
    shape = form.fault.shape
    index = tuple(
        part if isinstance(part, Tracer | slice) or part is None or part is ... else _concrete(part) for part in index
    )
    # JAX clamps a position that is out of range, so NumPy judges the index first, on an array with no data.
    known = tuple(np.zeros(p.shape, p.dtype) if isinstance(p, Tracer) else p for p in index)
    try:
        np.empty(shape, np.dtype([]))[known]
    except IndexError as error:
        raise IndexError(f"indexing applies to the batch shape {shape}: {error}") from None
    pattern, positions = [], []
    for part in index:
        if isinstance(part, np.ndarray | Tracer):
            arrays = np.nonzero(part) if part.dtype == bool else (part,)
            pattern += ["position"] * len(arrays)
            positions += arrays
        else:
            pattern.append((part.start, part.stop, part.step) if isinstance(part, slice) else part)
    return _take(form, positions, tuple(pattern))


def _concrete(part: Any) -> np.ndarray:
    array = np.asarray(part)
    return array if array.size or array.dtype == bool else array.astype(int)


@la.compiled(2)
def _take(form: Form, positions: list[Array], pattern: tuple) -> Form:
    given = iter(positions)
    index = tuple(next(given) if p == "position" else slice(*p) if isinstance(p, tuple) else p for p in pattern)

    def leaf(x: Array, fill: int = 0) -> Array:
        trailing = (slice(None),) * (x.ndim - form.fault.ndim) if ... in pattern else ()
        if not positions:  # a slice, which needs no gather
            return x[index + trailing]
        return jnp.asarray(x).at[index + trailing].get(mode="fill", fill_value=fill)

    return jax.tree.map(leaf, form)._replace(fault=leaf(form.fault, int(Fault.BAD_INDEX)))


def coordinates(index: Any, dim: int) -> tuple[int, ...]:
    """Distinct positions in the state, in the order given, from an int, a slice, a sequence or a boolean mask."""
    if is_traced(index):
        raise TypeError("a coordinate index must be static, not traced. Pass a Python list or a NumPy array.")
    index = index if isinstance(index, slice) else _concrete(sorted(index) if isinstance(index, set) else index)
    try:
        found = np.atleast_1d(np.arange(dim)[index])
    except IndexError as error:
        raise ValueError(f"index must pick coordinates of a state of dimension {dim}: {error}") from None
    if found.ndim > 1 or len(set(found.tolist())) < len(found):
        raise ValueError(f"index must be a flat list of distinct coordinates, got {found.tolist()}.")
    return tuple(found.tolist())


def others(index: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return tuple(sorted(set(range(dim)) - set(index)))


def pick(x: Array, *indexes: tuple[int, ...]) -> Array:
    """Static coordinates along the last axes: a slice where they are evenly spaced, which costs nothing."""
    for axis, index in enumerate(indexes, x.ndim - len(indexes)):
        first, last, stride = min(index), max(index), max(index[1] - index[0], 1) if len(index) > 1 else 1
        if index == tuple(range(first, last + 1, stride)):
            x = lax.slice_in_dim(x, first, last + 1, stride, axis)
        elif len(runs := np.split(index, np.flatnonzero(np.diff(index) != 1) + 1)) <= _MOST_RUNS:
            x = jnp.concatenate([lax.slice_in_dim(x, run[0], run[-1] + 1, 1, axis) for run in runs], axis)
        else:
            x = jnp.take(x, np.array(index, np.int32), axis, mode="clip", unique_indices=True)
    return x
