"""Running one member's program on a tile of members, with the members along the last axis of every array.

That is `vmap` with another layout. `vmap` puts the batch first, which leaves a CPU a small state to vectorise
over. An operation with no rule here goes through `vmap`, so a missing rule costs only time. Only the
library's own arithmetic comes through here.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

SHORT = 16  # axes up to this length are written out term by term: that fuses, and XLA's reductions over them are slow
_BRANCHES = 8
_WORTH_STORING = 24  # operations in a call; XLA would repeat them for each use of the result

Value = Any  # an array with its variable's shape if the members share it, and otherwise with the lanes after that
Rule = Callable[..., Sequence[Value] | None]  # of an equation, the lane count and the operands; None declines
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def settled(x: Value) -> Value:
    """`x`, computed once and stored row by row. Unflattened, XLA could store a transpose by relabelling its axes."""
    return lax.optimization_barrier(lax.optimization_barrier(x).reshape(-1)).reshape(x.shape)


def varies(value: Value, variable: Any) -> bool:
    return jnp.ndim(value) > variable.aval.ndim


def widen(values: Sequence[Value], variables: Sequence[Any], lanes: int) -> list[Value]:
    """Give shared values their lanes."""
    return [
        x if varies(x, v) else lax.broadcast_in_dim(x, (*v.aval.shape, lanes), range(v.aval.ndim))
        for x, v in zip(values, variables, strict=True)
    ]


def run(closed: Any, lanes: int, *operands: Value) -> list[Value]:
    """Evaluate a closed jaxpr."""
    jaxpr = closed.jaxpr
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *operands), strict=True))

    def read(variables: Sequence[Any]) -> list[Value]:
        return [v.val if isinstance(v, Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _apply(equation, lanes, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(equation: JaxprEqn, *operands: Value, **changed: Any) -> list[Value]:
    """Evaluate one equation as JAX would."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changed))
    return results if primitive.multiple_results else [results]


def _apply(equation: JaxprEqn, lanes: int, operands: list[Value]) -> Sequence[Value]:
    axes = [-1 if varies(x, v) else None for x, v in zip(operands, equation.invars, strict=True)]
    if not any(axes):
        return bind(equation, *operands)
    own = RULES.get(equation.primitive.name)
    results = own(equation, lanes, *operands) if own else None
    if results is None:
        results = jax.vmap(lambda *x: bind(equation, *x), axes, -1)(*operands)
        return results if len(operands) == 1 else [settled(x) for x in results]
    return results


@rule("add", "add_any", "sub", "mul", "div", "max", "min", "pow", "atan2", "rem", "select_n", "clamp")
@rule("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "shift_left", "shift_right_arithmetic")
def _elementwise(equation: JaxprEqn, lanes: int, *operands: Value) -> list[Value]:
    shape = (*equation.outvars[0].aval.shape, lanes)  # pyright: ignore[reportAttributeAccessIssue]
    pairs = zip(operands, equation.invars, strict=True)
    return bind(equation, *(jnp.broadcast_to(x if varies(x, v) else jnp.expand_dims(x, -1), shape) for x, v in pairs))


@rule("reshape", "squeeze")
def _reshape(equation: JaxprEqn, lanes: int, x: Value) -> list[Value] | None:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        return None
    return [lax.reshape(x, (*equation.outvars[0].aval.shape, lanes))]  # pyright: ignore[reportAttributeAccessIssue]


@rule("broadcast_in_dim")
def _broadcast(equation: JaxprEqn, lanes: int, x: Value) -> list[Value]:
    shape = equation.params["shape"]
    return [lax.broadcast_in_dim(x, (*shape, lanes), (*equation.params["broadcast_dimensions"], len(shape)))]


@rule("transpose")
def _transpose(equation: JaxprEqn, lanes: int, x: Value) -> list[Value]:
    return [lax.transpose(x, (*equation.params["permutation"], x.ndim - 1))]


@rule("optimization_barrier")
@rule("concatenate", "stack", "unstack", "split", "rev", "neg", "abs", "not", "stop_gradient", "convert_element_type")
def _along_leading_axes(equation: JaxprEqn, lanes: int, *operands: Value) -> list[Value]:
    return bind(equation, *widen(operands, equation.invars, lanes))


@rule("slice")
def _slice(equation: JaxprEqn, lanes: int, x: Value) -> list[Value]:
    start, limit, strides = (equation.params[name] for name in ("start_indices", "limit_indices", "strides"))
    return [lax.slice(x, (*start, 0), (*limit, lanes), strides and (*strides, 1))]


@rule("dynamic_slice", "dynamic_update_slice")
def _dynamic(equation: JaxprEqn, lanes: int, *operands: Value) -> list[Value] | None:
    arrays = 1 if equation.primitive.name == "dynamic_slice" else 2
    starts = operands[arrays:]
    if not starts or any(map(jnp.ndim, starts)):
        return None
    sizes = {"slice_sizes": (*equation.params["slice_sizes"], lanes)} if arrays == 1 else {}
    wide = widen(operands[:arrays], equation.invars[:arrays], lanes)
    return bind(equation, *wide, *starts, jnp.zeros_like(starts[0]), **sizes)


def _sum_along(x: Value, axis: int) -> Value:
    """A tree of short sums. XLA's own reduction goes to a library routine that is slow here."""
    terms = []
    while (length := x.shape[axis]) > SHORT:
        size = length // _BRANCHES
        terms += [lax.index_in_dim(x, k, axis, False) for k in range(size * _BRANCHES, length)]
        x = settled(
            reduce(operator.add, (lax.slice_in_dim(x, k * size, (k + 1) * size, 1, axis) for k in range(_BRANCHES)))
        )
    return reduce(operator.add, terms + [lax.index_in_dim(x, k, axis, False) for k in range(length)])


@rule("reduce_sum")
def _sum(equation: JaxprEqn, lanes: int, x: Value) -> list[Value] | None:
    return [reduce(_sum_along, sorted(equation.params["axes"], reverse=True), x)] if x.size else None


@rule("jit", "closed_call", "custom_jvp_call")
def _call(equation: JaxprEqn, lanes: int, *operands: Value) -> list[Value] | None:
    closed = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    results = run(closed, lanes, *operands)
    long = len(closed.jaxpr.eqns) > _WORTH_STORING
    return [settled(x) if long and varies(x, v) else x for x, v in zip(results, equation.outvars, strict=True)]


@rule("cond")
def _cond(equation: JaxprEqn, lanes: int, index: Value, *operands: Value) -> list[Value] | None:
    def branch(closed: Any) -> Callable[[], list[Value]]:
        return lambda: widen(run(closed, lanes, *operands), equation.outvars, lanes)

    if jnp.ndim(index) or "branches_platforms" in equation.params:
        return None
    return lax.switch(index, [branch(closed) for closed in equation.params["branches"]])


def _carry(body: Any, lanes: int, before: Sequence[Value], carry: Sequence[Value], after: int = 0) -> Callable:
    """A function that widens the parts of a loop's carry that may come to differ between members."""
    jaxpr = body.jaxpr
    carried = jaxpr.invars[len(before) : len(before) + len(carry)]
    varying = {v for x, v in zip((*before, *carry), jaxpr.invars, strict=False) if varies(x, v)}
    varying |= set(jaxpr.invars[len(jaxpr.invars) - after :])

    def reached(variables: Sequence[Any]) -> bool:
        return any(v in varying for v in variables if not isinstance(v, Literal))

    count = None
    while count != (count := len(varying)):
        for equation in jaxpr.eqns:
            varying |= set(equation.outvars) if reached(equation.invars) else set()
        varying |= {v for v, result in zip(carried, jaxpr.outvars, strict=False) if reached([result])}
    return lambda xs: [widen([x], [v], lanes)[0] if v in varying else x for x, v in zip(xs, carried, strict=True)]


@rule("while")
def _while(equation: JaxprEqn, lanes: int, *operands: Value) -> list[Value]:
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    first, second = equation.params["cond_nconsts"], equation.params["cond_nconsts"] + equation.params["body_nconsts"]
    start = widen(operands[second:], equation.outvars, lanes)

    def going(carry: list[Value]) -> Value:
        return run(test, lanes, *operands[:first], *carry)[0]

    def turn(carry: list[Value]) -> list[Value]:
        moved, live = widen(run(body, lanes, *operands[first:second], *carry), equation.outvars, lanes), going(carry)
        return [lax.select(jnp.broadcast_to(live, old.shape), new, old) for new, old in zip(moved, carry, strict=True)]

    return lax.while_loop(lambda carry: jnp.any(going(carry)), turn, start)


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many carried. Rows have an axis more than a step sees."""

    def same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    step = equation.params["jaxpr"].jaxpr
    carried = same_rank(equation.outvars, step.outvars)
    return same_rank(equation.invars, step.invars) - carried, carried


@rule("scan")
def _scan(equation: JaxprEqn, lanes: int, *operands: Value) -> list[Value]:
    body, options = equation.params["jaxpr"], {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    count, carried = scan_counts(equation)
    shared, start, rows = operands[:count], operands[count : count + carried], operands[count + carried :]
    settle = _carry(body, lanes, shared, start, len(rows))

    def turn(carry: list[Value], row: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        results = run(body, lanes, *shared, *carry, *row)
        return settle(results[:carried]), results[carried:]

    end, stacked = lax.scan(turn, settle(start), rows, **options)
    return [*end, *stacked]
