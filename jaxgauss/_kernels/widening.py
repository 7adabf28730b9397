"""The primitive that lets float64 run inside a float32 program, under every transformation.

`jax.enable_x64` alone is not enough, because JAX runs its rules for derivatives, batching and lowering after the
context has closed. So a function is recorded as the program of one primitive, whose every rule opens it again.

The program is that of one batch member. The operands' leading axes, beyond those that the program expects, are batch
axes and broadcast. `vmap` only adds one more, so the schedule is chosen last, when the batch and the platform are
known. A derivative is another such call, which computes the function anew.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun  # pyright: ignore[reportPrivateImportUsage]
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jaxtyping import Array

from .precision import needs_x64, working_dtype, working_precision
from .primitive import device_count, varying_alike
from .schedules import (
    Program,
    Schedule,
    Shape,
    Target,
    as_arrays,
    batches_of,
    mapped,
    small_matrices,
    small_matrices_in_a_loop,
)

Choice = Callable[[Any], Any] | None

_MOST_SHARED = 64  # entries of a shared operand whose cotangent each member may hold before they are summed

_call = Primitive("jaxgauss_wide")
_call.multiple_results = True


def wide[T](f: Callable[..., T], *args: Any) -> T:
    """`f(*args)` with float64 available. `f` takes and returns pytrees of arrays, and closes over no traced ones."""
    return call(f, args, [0] * len(jax.tree.leaves(args)), schedule=as_arrays)


def memberwise[T](
    f: Callable[..., T], args: Sequence[Any], batches: Sequence[Shape], choice: Choice = None, looped: bool = False
) -> T:
    """As `wide`, for an `f` of one member. The leaves of each argument start with its batch shape, and those broadcast.

    If the matrices are small, `f` is written out entry by entry. Work that members share is done once.

    `choice` picks out results that `f` was free to choose, and that rounding may lead it to choose differently when it
    is computed anew. Derivatives then come from `f(*args, choice(results))`, which must keep to them.

    `looped` says that it is part of an iteration, beside which a kernel's fixed cost is small.
    """
    ranks = [len(batch) for arg, batch in zip(args, batches, strict=True) for _ in jax.tree.leaves(arg)]
    return call(f, args, ranks, schedule=small_matrices_in_a_loop if looped else small_matrices, choice=choice)


def held_where[T](condition: Array, tree: T) -> T:
    """The same values, but with no derivative where `condition` holds. The leaves may be wider than the program."""

    def hold(condition: Array, x: Array) -> Array:
        return jnp.where(condition, jax.lax.stop_gradient(x), x)

    return jax.tree.map(lambda x: wide(hold, condition, x) if eqx.is_inexact_array(x) else x, tree)


def call[T](
    f: Callable[..., T],
    args: Sequence[Any],
    ranks: Sequence[int],
    schedule: Schedule,
    x64: bool | None = None,
    choice: Choice = None,
) -> T:
    """`f(*args)` as one call of the primitive. `ranks` counts the batch axes of each leaf of the arguments."""
    operands, structure = jax.tree.flatten(tuple(args))
    with jax.enable_x64(x64 := needs_x64(operands) if x64 is None else x64):
        types = [jax.typeof(x) for x in operands]
        types = [jax.ShapeDtypeStruct(t.shape[rank:], t.dtype) for t, rank in zip(types, ranks, strict=True)]
        program, results = record_wide(f, structure.unflatten(types))
        tree, working = jax.tree.structure(results), working_dtype()
        chosen, layout = jax.tree.flatten(choice(tree.unflatten(range(tree.num_leaves))) if choice else None)

        def keeping(choices: list[Array], *operands: Array) -> list[Array]:
            with working_precision(working):
                return jax.tree.leaves(f(*structure.unflatten(operands), layout.unflatten(choices)))

        again = (tuple(chosen), keeping) if choice else None
        return tree.unflatten(
            _call.bind(*varying_alike(*operands), program=program, schedule=schedule, x64=x64, again=again)
        )


def record_wide(f: Callable[..., Any], types: Sequence[Any]) -> tuple[Program, Any]:
    """The program of `f`, and the types of its results. A jit holds the constants, so that it can be pruned."""
    closed, results = jax.make_jaxpr(jax.jit(lambda *x: f(*x)), return_shape=True)(*types)
    return pruned(closed), results


def pruned(program: Program, wanted: Sequence[bool] | bool = True) -> Program:
    """The program without the work that its wanted results do not need. It still takes all its operands."""
    return ClosedJaxpr(pe.dce_jaxpr(program.jaxpr, wanted, instantiate=True)[0], [])


def _prune(wanted: list[bool], *context: Any) -> tuple[list[bool], Any]:
    """Most calls stay whole, so that XLA sees that the calls behind a mean and a covariance are one."""
    equation = context[-1]  # JAX versions differ in what comes before it
    program, schedule = equation.params["program"], equation.params["schedule"]
    if any(wanted) and not all(wanted) and hasattr(schedule, "keeping"):
        changed = {"program": pruned(program, wanted), "schedule": schedule.keeping(wanted)}
        equation = equation.replace(outvars=list(compress(equation.outvars, wanted)), params=equation.params | changed)
    return [any(wanted)] * len(equation.invars), equation if any(wanted) else None


def _result_types(*operands: Any, program: Program, x64: bool, **_: Any) -> list[Any]:
    batch = np.broadcast_shapes(*batches_of(program, operands))

    def zeros(like: Array | None = None) -> list[Array]:
        """Inside `shard_map`, they vary over the devices as an operand does."""
        return [jnp.zeros_like(0 if like is None else like, t.dtype, batch + t.shape) for t in program.out_avals]

    with jax.enable_x64(x64):
        return jax.make_jaxpr(zeros)(*[x for x in operands if isinstance(x.dtype, np.dtype)][:1]).out_avals


def _batch_inside(operands: Sequence[Array], axes: Sequence[int | None], program: Program, x64: bool) -> tuple:
    """`vmap` of the program itself. Results that members share, such as a common matrix, stay unbatched."""
    run, varying = jaxpr_as_fun(program), []
    watched = custom_vmap(lambda *results: results)

    @watched.def_vmap
    def _(size: int, batched: list[bool], *results: Array) -> tuple:
        varying[:] = batched
        return results, tuple(batched)

    def whole(*operands: Array) -> list[Array]:
        jax.eval_shape(jax.vmap(lambda *x: watched(*run(*x)), tuple(axes)), *operands)
        varying[:] = varying or [False] * len(program.out_avals)
        return jax.vmap(run, tuple(axes), [0 if varies else None for varies in varying])(*operands)

    return call(whole, operands, [0] * len(operands), as_arrays, x64), [0 if varies else None for varies in varying]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], program: Program, x64: bool, **params: Any) -> tuple:
    if params["schedule"] is as_arrays:
        return _batch_inside(operands, axes, program, x64)
    ranks = [len(own) - (axis is not None) for own, axis in zip(batches_of(program, operands), axes, strict=True)]
    with jax.enable_x64(x64):
        operands = [
            x if axis is None else jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, 1 + max(ranks) - rank))
            for x, axis, rank in zip(operands, axes, ranks, strict=True)
        ]
        return _call.bind(*operands, program=program, x64=x64, **params), [0] * len(program.out_avals)


def _with(run: Callable[..., list[Array]], operands: Sequence[Any], changed: dict[int, Array]) -> list[Array]:
    return run(*(changed.get(i, x) for i, x in enumerate(operands)))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], program: Program, schedule: Schedule, x64: bool, again: Any
) -> tuple:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    moved = [False] * len(program.out_avals)

    # Results that do not move must keep symbolic zeros, or every later call would differentiate through them.
    watched = jax.custom_jvp(lambda results: results)

    @partial(watched.defjvp, symbolic_zeros=True)
    def _(results: tuple, tangents: tuple) -> tuple:
        moved[:] = [not isinstance(t, jax.custom_derivatives.SymbolicZero) for t in tangents[0]]
        return results[0], tangents[0]

    def push(primals: list[Array], moving: dict[int, Array], choices: list[Array]) -> list[Array]:
        run, at = partial(again[1], choices) if again else jaxpr_as_fun(program), {i: primals[i] for i in moving}
        return list(compress(jax.jvp(lambda x: watched(_with(run, primals, x)), (at,), (moving,))[1], moved))

    with jax.enable_x64(x64):
        results = _call.bind(*primals, program=program, schedule=schedule, x64=x64, again=again)
        choices, ranks = [results[k] for k in again[0]] if again else [], list(map(len, batches_of(program, primals)))
        ranks += [ranks[i] for i in moving] + [max(ranks)] * len(choices)
        found = iter(
            call(push, (list(primals), moving, choices), ranks, getattr(schedule, "of_derivatives", schedule), x64)
        )
        zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
        return results, [next(found) if moves else zero for moves, zero in zip(moved, zeros, strict=True)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, program: Program, schedule: Schedule, x64: bool, **_: Any
) -> list[Array | None]:
    """Only the programs that `_jvp` makes are transposed, and those are linear in the operands that are unknown."""
    types = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
    known = [None if ad.is_undefined_primal(x) else x for x in operands]
    linear = [i for i, x in enumerate(known) if x is None]
    live = {k: cotangent for k, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero}
    batches = batches_of(program, types)
    batch = np.broadcast_shapes(*batches)

    def pull(run: Callable[..., list[Array]], types: Sequence[Any], known: list, live: dict) -> dict[int, Array]:
        zeros = {i: jnp.zeros(types[i].shape, types[i].dtype) for i in linear}
        return jax.vjp(lambda x: {k: y for k, y in enumerate(_with(run, known, x)) if k in live}, zeros)[1](live)[0]

    if not live:
        return [None] * len(operands)
    ranks = [len(own) for own, x in zip(batches, known, strict=True) if x is not None] + [len(batch)] * len(live)
    if schedule is as_arrays or any(program.in_avals[i].size > _MOST_SHARED for i in linear if batches[i] != batch):
        found = call(partial(pull, partial(mapped, program), types), (known, live), [0] * len(ranks), as_arrays, x64)
    else:
        each = call(partial(pull, jaxpr_as_fun(program), program.in_avals), (known, live), ranks, schedule, x64)
        with jax.enable_x64(x64):
            found = {i: _sum_to(each[i], types[i].shape) for i in linear}
    return [found.get(i) for i in range(len(operands))]


def _sum_to(x: Array, shape: Shape) -> Array:
    """The transpose of broadcasting."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum([axis for axis, size in enumerate(padded) if size != x.shape[axis]]).reshape(shape)


def _lower(cpu: bool, context: Any, *operands: Any, program: Program, schedule: Schedule, x64: bool, **_: Any) -> Any:
    run = partial(schedule, Target(cpu, device_count(context)), program)
    # The program was recorded with no notion of the devices that its operands vary over.
    plain = [ShapedArray(x.shape, x.dtype) for x in context.avals_in]
    with jax.enable_x64(x64):
        return mlir.lower_fun(run)(context.replace(avals_in=plain), *operands)


def _evaluate(*operands: Array, **params: Any) -> list[Array]:
    with jax.enable_x64(params["x64"]), jax.disable_jit(False):
        return _compiled(*operands, **params)


_compiled = jax.jit(_call.bind, static_argnames=("program", "schedule", "x64", "again"))
# JAX would refuse a program that holds one of its high-level primitives, though lowering it handles them.
_call.is_high = lambda *_, **__: False  # pyright: ignore[reportAttributeAccessIssue]
_call.def_impl(_evaluate)
_call.def_abstract_eval(_result_types)
batching.primitive_batchers[_call] = _batch
pe.dce_rules[_call] = _prune
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
mlir.register_lowering(_call, partial(_lower, True), platform="cpu")
mlir.register_lowering(_call, partial(_lower, False))
