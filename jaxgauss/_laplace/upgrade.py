"""From a search's last point to a belief: a last check, and implicit derivatives."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import _kernels as la
from .._beliefs import MEAN_TOLERANCE, Form, Stored, closed, semidefinite
from .._core import bypassed, flag, with_implicit_derivative, worst
from .._optimize import Found, Local, SearchFault, Vector, curved, inside, least_damping, search
from .faults import LaplaceFault
from .problems import Dense, Energy, Field, LeastSquares, Matrix

_MOST_SHIFT = 0.3


@inside
def _far_along_flat(problem: Dense, x: Vector, here: Local) -> Array:
    """Two distant points along the directions that have no curvature."""
    added = least_damping(problem, here.diagonal)
    flat = problem.factor(here.curvature, added)[0](added * jnp.where(x == 0, 1, x))
    return jnp.stack([x - flat, x + 16 * flat]).astype(problem.dtype)


@inside
def _stays_flat(
    problem: Dense, x: Vector, values: Any, hessian: Matrix, here: Local, far: Array, there: Local
) -> Array:
    """Whether those directions are still flat there, unlike those of a plateau or a bent valley."""
    moves, seen = far - x[None], curved(here.diagonal, problem.dtype)
    allowed = 16 * la.matvec(moves * moves + (x * x)[None], jnp.where(seen, least_damping(problem, here.diagonal), 0))
    if isinstance(problem, Field):
        level = jnp.abs(moves * there.gradient).sum(1) <= allowed
    else:
        level = jnp.abs(there.value - here.value) <= allowed + here.noise
    # Too few readings are fitted exactly along a curve. Curvature that has underflowed is no such case.
    too_few = problem.fits_exactly(x, values) & seen.any() & (seen | (here.diagonal == 0)).all()
    return too_few | (level.all() & semidefinite(la.symmetrise(problem.with_prior(hessian)), problem.dtype))


@inside
def _newton(problem: Dense, found: Found, own: Matrix) -> tuple[Vector, Vector, Bool[Array, ""], Bool[Array, ""]]:
    """The point after one step with the whole Hessian, the diagonal that its belief should have, whether that Hessian
    is clear of singular, and whether the step was taken."""
    hessian, gradient = problem.with_prior(own), found.local.gradient
    inverse, condition = problem.inverse(hessian)
    step = la.matvec(inverse, gradient)
    sharp = problem.is_sharp(condition) & la.fold(jnp.logical_and, curved(la.diagonal(hessian), problem.dtype))
    taken = (found.fault == 0) & sharp & (la.dot(gradient, step) <= MEAN_TOLERANCE**2)
    diagonal = la.diagonal(hessian) if problem.exact else found.local.diagonal
    return jnp.where(taken, found.x - step, found.x).astype(problem.dtype), diagonal, sharp, taken


@inside
def _collinear(problem: LeastSquares, here: Local) -> Bool[Array, ""]:
    seen = la.all_finite(here.value, here.curvature) & la.fold(jnp.logical_and, curved(here.diagonal, problem.dtype))
    return seen & ~problem.is_sharp(problem.inverse(here.curvature)[1])


def _settle(problem: Dense, start: Vector, max_steps: Array) -> tuple[Found, Vector, Bool[Array, ""]]:
    """Search, then judge the end by the whole Hessian, and take one Newton step with it."""
    found = search(problem, start, max_steps)
    values = problem.evaluate(found.x)
    hessian, _ = problem.own_hessian(found.x, values)
    x, diagonal, sharp, taken = _newton(problem, found, hessian)

    def flat_or_sharp() -> Array:
        far = _far_along_flat(problem, found.x, found.local)
        there = jax.vmap(problem.local)(far)
        return sharp | _stays_flat(problem, found.x, values, hessian, found.local, far, there)

    sound = lax.cond(la.everywhere(sharp | (found.fault != 0)), lambda: sharp, flat_or_sharp)
    fault = jnp.where((found.fault == 0) & ~sound, jnp.int32(SearchFault.CURVATURE), found.fault)
    if isinstance(problem, LeastSquares):
        fault = jnp.where((fault != 0) & _collinear(problem, found.local), jnp.int32(LaplaceFault.COLLINEAR), fault)
    return found._replace(x=x, fault=fault), diagonal, taken


def unless_failed(form: Form, fault: Float[Array, ""], bypass: Float[Array, ""]) -> Form:
    """The form, or if there is a fault, finite stand-ins that hold the `bypass` and that fault."""
    stand_in = jax.tree.map(lambda x: jnp.where(fault != 0, bypass.astype(x.dtype), x), form)
    code = jnp.where(fault != 0, fault.astype(form.fault.dtype), form.fault)
    return stand_in._replace(rounding=lax.stop_gradient(stand_in.rounding), fault=lax.stop_gradient(code))


@inside
def _examined(problem: Energy, x: Vector, values: tuple, hessian: Matrix) -> Array:
    finite = la.all_finite(x, *values[:2], hessian)
    saddle = flag(~semidefinite(la.symmetrise(hessian), problem.dtype), LaplaceFault.SADDLE, problem.dtype)
    return worst(saddle, flag(~finite, SearchFault.BAD_START))


@la.compiled()
def expand(problem: Energy, x: Vector, fault: Array) -> Stored:
    """The second-order expansion at any point."""
    still, point = lax.stop_gradient((problem, x))
    values = still.evaluate(point)
    fault = worst(fault, _examined(still, point, values, still.own_hessian(point, values)[0]))
    (problem, x), bypass = bypassed((problem, x), fault)
    return _expanded(problem, x, *problem.derivatives(x), fault, bypass)


@inside
def _expanded(problem: Energy, x: Vector, values: tuple, hessian: Any, fault: Array, bypass: Array) -> Stored:
    return closed(unless_failed(problem.expansion(x, values, hessian), fault, bypass), problem.dtype)


def upgrade(
    problem: Dense, start: Vector, max_steps: Array, lenient: bool
) -> tuple[Stored, Vector, Bool[Array, ""], Int[Array, ""]]:
    """The belief at the mode, the last point, whether the search converged, and its steps."""
    (x, _, code, steps), diagonal, stepped = _settle(*lax.stop_gradient((problem, start)), max_steps)
    given, excused = problem.input_fault(), (code != int(SearchFault.BAD_START)) & lenient
    fault = worst(given, jnp.where(excused, 0, code).astype(x.dtype))

    @inside
    def belief(
        problem: Dense, x: Vector, derivatives: tuple, failure: tuple, diagonal: Vector, checked: Array
    ) -> tuple:
        form = unless_failed(problem.expansion(x, *derivatives), *failure)
        # If so small a step changed the curvature, as when an amplitude goes to zero, the curvature is an accident.
        shifted = jnp.abs(lax.stop_gradient(la.diagonal(form.precision)) - diagonal) > _MOST_SHIFT * diagonal
        fragile = la.fold(jnp.logical_or, shifted) & checked
        fault = worst(form.fault, flag(fragile & (not lenient), SearchFault.CURVATURE))
        return closed(form._replace(fault=fault), problem.dtype), fragile

    problem, bypass = bypassed(problem, fault)
    mode = with_implicit_derivative(problem, x)
    stored, fragile = belief(
        problem, mode, problem.derivatives(mode), (fault, bypass), diagonal, stepped & (fault == 0)
    )
    return stored, x, (code == 0) & (given == 0) & ~fragile, steps
