"""A loop whose members, under `vmap`, take turns, so that a slow one does not keep all the others computing."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from .widening import wide

_SHARES = 32  # the pool holds one in so many members
_LEAST_ON_CPU, _LEAST_ON_ACCELERATOR = 16, 1024


def pooled_loop[T](going: Callable[[T], Array], step: Callable[[Any, T], T], given: Any, state: T) -> T:
    """Repeat `state = step(given, state)` while `going(state)`. It has no derivative, and closes over no tracers.

    `vmap` of a `while_loop` steps every member until the last has ended. Here each step is of the first members that
    are still going, so the batch costs about the sum of its members' steps. A sharded batch is not gathered for that.
    """

    def plain(given: Any, state: T) -> T:
        return lax.while_loop(going, lambda state: step(given, state), state)

    loop = custom_vmap(plain)

    @loop.def_vmap
    def _(count: int, batched: list, given: Any, state: T) -> tuple[T, Any]:
        axes, of_state = jax.tree.map(lambda own: 0 if own else None, batched)
        state = wide(lambda state: jax.vmap(lambda x: x, (of_state,), axis_size=count)(state), state)
        least = _LEAST_ON_CPU if jax.default_backend() == "cpu" else _LEAST_ON_ACCELERATOR
        width, everything = max(math.ceil(count / _SHARES), least), jax.tree.map(lambda _: True, state)
        if width >= count or jax.device_count() > 1:
            return jax.vmap(plain, (axes, 0))(given, state), everything

        def take(index: Array, tree: Any) -> Any:
            return jax.tree.map(lambda x: x[jnp.where(index < count, index, index[0])], tree)

        def put(index: Array, whole: T, part: T) -> T:
            return jax.tree.map(lambda x, y: x.at[index].set(y, mode="drop"), whole, part)

        def turn(state: T) -> T:
            (index,) = jnp.nonzero(jax.vmap(going)(state), size=width, fill_value=count)
            own = jax.tree.map(lambda x, own: wide(take, index, x) if own else x, given, batched[0])
            return wide(put, index, state, jax.vmap(step, (axes, 0))(own, wide(take, index, state)))

        return lax.while_loop(lambda state: jax.vmap(going)(state).any(), turn, state), everything

    return loop(given, state)
