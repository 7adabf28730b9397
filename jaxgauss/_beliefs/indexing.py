"""Indexing the batch axes of a form."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .form import Form, map_leaves
from .refusal import Fault


def take(form: Form, index: tuple) -> Form:
    """Index as NumPy would. Positions are passed to the compiled code as data, so new ones do not recompile."""
    shape = form.scale.shape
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


@partial(jax.jit, static_argnums=2)
def _take(form: Form, positions: list[Array], pattern: tuple) -> Form:
    given = iter(positions)
    index = tuple(next(given) if p == "position" else slice(*p) if isinstance(p, tuple) else p for p in pattern)

    def leaf(rank: int, x: Array, fill: int = 0) -> Array:
        trailing = (slice(None),) * rank if ... in pattern else ()
        return jnp.asarray(x).at[index + trailing].get(mode="fill", fill_value=fill)

    return map_leaves(leaf, form)._replace(fault=leaf(0, form.fault, int(Fault.BAD_INDEX)))
