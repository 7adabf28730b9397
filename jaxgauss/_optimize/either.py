"""Arithmetic that is written once, and runs on NumPy's arrays as well as on JAX's.

An eager search then compiles nothing but its loss, and a traced one is a loop in the user's program.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _kernels as la


def namespace(x: Any) -> Any:
    """`numpy` or `jax.numpy`."""
    return x.__array_namespace__()


def when[T](condition: Any, f: Callable[[T], T], state: T) -> T:
    """`f(state)` if the condition holds, and otherwise `state`."""
    if not isinstance(condition, jax.Array):
        return f(state) if condition else state

    def select(new: Any, old: Any) -> Any:
        return old if new is old else jnp.where(condition, jnp.asarray(new).astype(old.dtype), old)

    # Under vmap this stays a branch, which skips what no member needs and keeps XLA from fusing one case into another.
    nowhere, state = la.everywhere(~condition), jax.tree.map(jnp.asarray, state)
    return lax.cond(nowhere, lambda state: state, lambda state: jax.tree.map(select, f(state), state), state)


def choose[T](condition: Any, a: T, b: T) -> T:
    return when(condition, lambda _: a, b)


def with_row(rows: Any, index: Any, row: Any) -> Any:
    """`rows` with one replaced. NumPy's are changed in place."""
    if isinstance(rows, jax.Array):
        return rows.at[index].set(jnp.asarray(row).astype(rows.dtype))
    rows[index] = row
    return rows


def over(a: Any, b: Any) -> Any:
    """a / b, and zero where b is."""
    xp = namespace(b)
    return xp.where(b > 0, a / xp.where(b > 0, b, 1), 0)
