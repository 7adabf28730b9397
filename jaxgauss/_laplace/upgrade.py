"""From a search's last point to a belief: a last check, implicit derivatives, and keeping failures apart."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .. import _linalg as la
from .._beliefs.form import Form
from .._beliefs.noise import VARIANCE_TOLERANCE
from .._beliefs.readout import MEAN_TOLERANCE
from .._beliefs.refusal import Fault, flag, worst
from .problems import Dense, Energy, Field, Matrix
from .search import Found, Vector, curved, least_damping, search

_MOST_CUT = 4096  # entries of an array that is copied for each member to keep a failure out of its gradient


def _in_tiles(f: Callable[..., Any], problem: Dense, x: Vector, *rest: Any) -> Any:
    entries, forward = len(x) * problem.entries, problem.function.forward
    return la.memberwise(f, len(x), problem, x, *rest, entries=entries, derivatives=forward)


def _sharp(condition: Array) -> Array:
    return condition * jnp.finfo(condition.dtype).eps <= VARIANCE_TOLERANCE


def _level_both_ways(problem: Dense, x: Vector, hessian: Matrix) -> Bool[Array, ""]:
    """Whether the directions with no curvature stay flat far away, unlike those of a plateau or a bent valley."""
    here = problem.local(x)
    added = least_damping(here.diagonal)
    solve, _ = problem.factor(here.curvature, added)
    flat = solve(added * jnp.where(x == 0, 1, x))

    def level(move: Vector) -> Array:
        there = problem.local(x + move)
        seen = jnp.where(curved(here.diagonal), added, 0) * (move * move + x * x)
        tilt = jnp.abs(move * there.gradient).sum() if isinstance(problem, Field) else jnp.abs(there.value - here.value)
        return tilt <= 16 * seen.sum() + (0 if isinstance(problem, Field) else here.noise)

    return problem.fits_exactly(x) | (jax.vmap(level)(jnp.stack([-flat, 16 * flat])).all() & la.semidefinite(hessian))


def _settle(problem: Dense, start: Vector, max_steps: Array) -> Found:
    """Search, then judge the end by the whole Hessian, and take one Newton step with it."""
    x, fault, steps = search(problem, start, max_steps)
    gradient, hessian = problem.function.with_jacobian(x, problem.gradient)
    inverse, condition = problem.inverse(hessian)
    newton, ended = la.matvec(inverse, gradient), fault == 0
    sharp = _sharp(condition) & la.fold(jnp.logical_and, curved(la.diagonal(hessian)))
    sound = lax.cond(
        la.everywhere(sharp | ~ended),
        lambda: sharp,
        lambda: sharp | _level_both_ways(problem, x, la.symmetrise(hessian)),
    )
    x = jnp.where(ended & sharp & (la.dot(gradient, newton) <= MEAN_TOLERANCE**2), x - newton, x)
    return Found(x, jnp.where(ended & ~sound, jnp.int32(Fault.CURVATURE), fault), steps)


def _sensitivity(problem: Dense, x: Vector) -> Matrix:
    """The inverse Hessian, over the coordinates that it pins down."""
    hessian = problem.function.with_jacobian(x, problem.gradient)[1]
    inverse, condition = problem.inverse(hessian)

    def partly() -> Matrix:
        noise = jnp.finfo(x.dtype).eps / VARIANCE_TOLERANCE * jnp.abs(la.diagonal(hessian))
        keep, _ = la.independent(la.symmetrise(hessian), noise, jnp.ones(len(x), bool))
        return problem.inverse(hessian, keep | _sharp(condition))[0]

    return lax.cond(la.everywhere(_sharp(condition)), lambda: inverse, jax.checkpoint(partly))


@jax.custom_jvp
def _mode(problem: Dense, x: Vector) -> Vector:
    """`x`, with the derivative of a root of the problem's gradient: the implicit function theorem."""
    return x


@partial(_mode.defjvp, symbolic_zeros=True)
def _mode_jvp(primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
    problem, x = primals[0], _mode(*primals)
    moving = jax.tree.map(lambda t: not isinstance(t, jax.custom_derivatives.SymbolicZero), tangents[0])
    part, rest = eqx.partition(problem, moving)
    _, push = jax.jvp(lambda part: eqx.combine(part, rest).gradient(x), (part,), (eqx.filter(tangents[0], moving),))
    return x, -la.matvec(_sensitivity(problem, x), push)


def _apart(build: Callable[[Any], Form], inputs: Any, fault: Array) -> Form:
    """`build(inputs)`, or finite stand-ins if there is a fault.

    The user's function may then have NaN derivatives, so the gradient takes a way round it. That way passes on a
    refused answer's NaN, and also the zero of a member that `where` dropped.
    """
    failed = fault != 0
    floats, rest = eqx.partition(inputs, eqx.is_inexact_array)
    cut = jax.tree.map(lambda x: jnp.where(failed, lax.stop_gradient(x), x) if x.size <= _MOST_CUT else x, floats)
    form = build(eqx.combine(cut, rest))
    zero = jnp.zeros_like(form.scale)
    way_round = la.patch(jnp.array(True), 0.0, sum((x.sum().astype(zero.dtype) for x in jax.tree.leaves(floats)), zero))
    stand_in = jax.tree.map(lambda x: jnp.where(failed, way_round, x), form)
    return stand_in._replace(
        rounding=lax.stop_gradient(stand_in.rounding), fault=lax.stop_gradient(jnp.where(failed, fault, form.fault))
    )


@jax.jit
def expand(problem: Energy, x: Vector, fault: Array) -> Form:
    """The second-order expansion at any point."""

    def examine(problem: Energy, x: Vector) -> Array:
        local = problem.local(x)
        finite = jnp.isfinite(local.value + (0 * local.gradient + 0 * x).sum() + (0 * local.curvature).sum())
        saddle = flag(~la.semidefinite(la.symmetrise(local.curvature)), Fault.SADDLE, x.dtype)
        return worst(saddle, flag(~finite, Fault.BAD_START, x.dtype))

    fault = worst(fault, _in_tiles(examine, *lax.stop_gradient((problem, x))))
    return _apart(lambda inputs: _in_tiles(Energy.form, *inputs), (problem, x), fault)


def upgrade(
    problem: Dense, start: Vector, max_steps: Array, lenient: bool
) -> tuple[Form, Vector, Bool[Array, ""], Int[Array, ""]]:
    """The belief at the mode, the last point, whether the search converged, and its steps."""
    x, code, steps = _in_tiles(_settle, *lax.stop_gradient((problem, start)), max_steps)
    given = jnp.asarray(problem.input_fault(), x.dtype)
    excused = (code != int(Fault.BAD_START)) & lenient
    fault = worst(given, jnp.where(excused, 0, code).astype(x.dtype))

    def build(problem: Dense) -> Form:
        return _in_tiles(lambda problem, x: problem.form(_mode(problem, x)), problem, x)

    return _apart(build, problem, fault), x, (code == 0) & (given == 0), steps
