"""Letting the members of a `vmap` share the work that depends only on a common model and on a mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Bool

from . import lanes
from .elementwise import everywhere


def sharing(f: Callable[..., Any], model: Any, data: Any, mask: Bool[Array, "..."]) -> Any:
    """`f(model, data, mask)`. If members differ in data alone and no mask has a gap, they get one mask."""

    @custom_vmap
    def mapped(*args: Any) -> Any:
        return f(*args)

    @mapped.def_vmap
    def rule(size: int, batched: list, model: Any, data: Any, mask: Array) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda varies: 0 if varies else None, batched)
        results = partial(jax.vmap(f, tuple(axes)), model, data, mask)
        if batched[2] and not any(jax.tree.leaves(batched[0])):
            whole = jax.vmap(f, (axes[0], axes[1], None), axis_size=size)
            results = lax.cond(everywhere(mask), lambda: whole(model, data, jnp.ones(mask.shape[1:], bool)), results)
        else:
            results = results()
        return results, jax.tree.map(lambda _: True, results)

    # A custom_vmap has no reverse mode, so derivatives are those of f itself.
    @jax.custom_jvp
    def call(*args: Any) -> Any:
        return mapped(*args)

    @partial(call.defjvp, symbolic_zeros=True)
    def call_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        return jvp_of_moving(f, primals, tangents)

    return call(model, data, mask)


@lanes.rule("custom_vmap_call")
def _across_lanes(equation: JaxprEqn, count: int, *operands: Array) -> list[Array] | None:
    """Members that have models of their own share nothing, so they stay in lanes. Others go to the rule above."""
    own = [lanes.varies(x, v) for x, v in zip(operands, equation.invars, strict=True)]
    _, (model, _, _) = equation.params["in_tree"].unflatten(own)
    return lanes.run(equation.params["call"], count, *operands) if any(jax.tree.leaves(model)) else None


def moving(tangents: Any) -> Any:
    """Which leaves have a tangent, in a `custom_jvp` rule with symbolic zeros."""
    return jax.tree.map(lambda t: not isinstance(t, jax.custom_derivatives.SymbolicZero), tangents)


def jvp_of_moving(f: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """`jax.jvp`, for such a rule."""
    part, rest = eqx.partition(primals, moving(tangents))
    return jax.jvp(lambda part: f(*eqx.combine(part, rest)), (part,), (eqx.filter(tangents, moving(tangents)),))
