"""Kernels as JAX primitives, so that a schedule is chosen last, when platform and batch size are known."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Primitive, subjaxprs
from jax.interpreters import batching, mlir
from jaxtyping import Array


def batched_primitive(
    name: str, schedule: Callable[..., Sequence[Array]], shapes: Callable[..., Sequence[Array]]
) -> Primitive:
    """Make a primitive whose operands and results all start with the same batch axes.

    `vmap` adds one more batch axis, so it reaches the same code as an explicit batch.
    `schedule(*operands, platform=..., devices=...)` computes the results. `shapes(*operands)` is any cheap
    function whose results have the right types; it is only traced.
    """
    primitive = Primitive(f"jaxgauss_{name}")
    primitive.multiple_results = True
    primitive.def_impl(jax.disable_jit(False)(jax.jit(primitive.bind)))
    primitive.def_abstract_eval(lambda *types: jax.make_jaxpr(shapes)(*types).out_avals)

    def batch(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Any, list[int]]:
        aligned = jax.vmap(lambda *x: x, in_axes=tuple(axes))(*operands)
        results = primitive.bind(*aligned)
        return results, [0] * len(results)

    def lower(platform: str, context: Any, *operands: Any) -> Any:
        return mlir.lower_fun(partial(schedule, platform=platform, devices=device_count(context)))(context, *operands)

    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, partial(lower, "cpu"), platform="cpu")
    mlir.register_lowering(primitive, partial(lower, "accelerator"))
    return primitive


def device_count(context: Any) -> int:
    """How many devices the program that is being lowered spans."""
    return getattr(context.module_context.axis_context, "num_devices", 1)  # absent in shard_map


def varying_alike(*operands: Array) -> list[Array]:
    """Inside `shard_map`, mark every operand as varying over the devices that any of them varies over."""
    zeros = [jnp.zeros_like(x, shape=(), dtype=bool) for x in operands]
    if len({jax.typeof(zero) for zero in zeros}) <= 1:
        return list(operands)
    never = reduce(operator.or_, zeros)
    return [jnp.where(never, jnp.zeros_like(x), x) for x in operands]


def broadcast_batch(x: Array, batch_shape: tuple[int, ...], rank: int) -> Array:
    """Broadcast all but the last `rank` axes of `x` to `batch_shape`."""
    return jnp.broadcast_to(x, batch_shape + x.shape[x.ndim - rank :])


def over_batch(f: Callable[..., Any], batch_shape: tuple[int, ...], in_axes: Any = 0) -> Callable[..., Any]:
    """`f` under one `vmap` for each batch axis."""
    return reduce(lambda f, _: jax.vmap(f, in_axes), batch_shape, f)


def on_its_own(f: Callable[..., Any], *operands: Any) -> Any:
    """`f(*operands)`, which XLA's CPU compiler may not fuse with its neighbours.

    Fusion recomputes a producer for each use of each entry. A branch that is always taken stops that in every
    version of XLA; older ones drop `optimization_barrier` before they fuse.
    """
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(f, *operands))
    return lax.cond(lax.optimization_barrier(True), f, lambda *_: blank, *operands)


def uses(name: str, program: Any) -> bool:
    """Whether a jaxpr, closed or not, holds the primitive of this name at any depth."""
    jaxpr: Jaxpr = getattr(program, "jaxpr", program)
    return any(e.primitive.name == name for e in jaxpr.eqns) or any(uses(name, inner) for inner in subjaxprs(jaxpr))
