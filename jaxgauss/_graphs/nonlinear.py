"""Factors given as functions, and the search for the mode of a graph that has some."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .. import _kernels as la
from .._beliefs import MEAN_TOLERANCE, Form, move
from .._core import bypassed, with_implicit_derivative, worst
from .._laplace import LeastSquares, unless_failed
from .._optimize import NOISE, Found, Local, Problem, SearchFault, Solve, Vector, inside, search
from . import elimination, joint
from .exact import Elimination, infer
from .plan import Plan
from .sparse import Blocks, collect, diagonal_size, spread
from .structure import Structure


class Fits(eqx.Module):
    """A least-squares problem for each factor of a group. The function's arguments and the data have a row for each."""

    problem: LeastSquares

    @property
    def fault(self) -> Array:
        return self.problem.data.fault

    def each(self, f: Callable[..., Any], *rows: Any) -> Any:
        """`f(problem, *row)` for each factor."""
        function = self.problem.function

        def one(arguments: Any, data: Any, *row: Any) -> Any:
            return f(replace(self.problem, function=function and function.with_arguments(arguments), data=data), *row)

        return jax.vmap(one)(function and function.arguments, self.problem.data, *rows)


Part = Form | Fits


def _independent(form: Form) -> Form:
    """The factors' values round independently, so each is charged only its share of a sum in squares."""
    errors = form.rounding.scale
    total = jnp.sqrt((errors * errors).sum())
    return form._replace(rounding=form.rounding._replace(scale=errors * errors / jnp.where(total > 0, total, 1)))


def linearised(structure: Structure, parts: list[Part], x: Vector) -> list[Form]:
    def form(fit: LeastSquares, x: Vector) -> Form:
        return inside(LeastSquares.expansion)(fit, x, *fit.derivatives(x))

    return [
        la.wide(_independent, part.each(form, own)) if isinstance(part, Fits) else part
        for part, own in zip(parts, spread(structure, x), strict=True)
    ]


class Sparse(Problem):
    """The energy of a graph. Its curvature is a block for each factor."""

    parts: list[Part]
    structure: Structure = eqx.field(static=True)
    plan: Plan = eqx.field(static=True)
    small: ClassVar[bool] = False

    @property
    def resolution(self) -> float:
        return next(part.problem.resolution for part in self.parts if isinstance(part, Fits))

    @property
    def bare(self) -> "Sparse":
        return replace(self, parts=[Fits(x.problem.bare) if isinstance(x, Fits) else x for x in self.parts])

    def _of_fits(self, f: Callable[[LeastSquares, Vector], Any], x: Vector) -> list:
        pairs = zip(self.parts, spread(self.structure, x), strict=True)
        return [part.each(f, own) if isinstance(part, Fits) else None for part, own in pairs]

    def evaluate(self, x: Vector) -> list[Local | None]:
        return self._of_fits(LeastSquares.local, x)

    def model(self, x: Vector, values: list[Local | None]) -> Local:
        def of_form(form: Any, x: Array) -> Local:
            form = move(form._replace(scale=jnp.zeros_like(form.scale)), x)
            return Local(-form.scale, -form.gradient, form.weights, NOISE * form.rounding.scale, form.precision)

        parts = zip(values, zip(self.parts, spread(self.structure, x), strict=True), strict=True)
        energies, gradients, _, noises, blocks = map(list, zip(*(own or of_form(*x) for own, x in parts), strict=True))
        gradient, diagonal = collect(self.structure, gradients), diagonal_size(self.structure, blocks)
        return Local(joint.total(energies), gradient, diagonal, joint.total(noises), blocks)

    def factor(self, curvature: Blocks, added: Vector) -> tuple[Solve, Bool[Array, ""]]:
        eliminated = elimination.eliminate(self.plan, lax.stop_gradient(curvature), added)
        return partial(elimination.solve, self.structure, self.plan, curvature, eliminated), eliminated.definite

    def hessians(self, x: Vector) -> list[Array | None]:
        """The function factors' blocks of the whole Hessian."""
        return self._of_fits(lambda fit, x: fit.own_hessian(x, fit.evaluate(x))[0], x)

    def newton(self, hessians: list[Array | None], b: Vector) -> tuple[Vector, Bool[Array, ""]]:
        blocks = [cast(Form, x).precision if own is None else own for x, own in zip(self.parts, hessians, strict=True)]
        solve, definite = self.factor(blocks, jnp.zeros_like(b))
        return solve(b), definite

    def residual(self, x: Vector) -> Vector:
        return self.local(x).gradient

    def solve(self, x: Vector, b: Vector) -> Vector:
        return inside(lambda problem, *x: problem.newton(*x)[0].astype(self.dtype))(self, self.hessians(x), b)


@inside
def _polished(problem: Sparse, found: Found, hessians: list[Array | None]) -> tuple[Array, ...]:
    """The point after one Newton step, the search's fault, and that of the input."""
    (step, definite), ended = problem.newton(hessians, found.local.gradient), found.fault == 0
    x = jnp.where(
        ended & definite & ((found.local.gradient * step).sum() <= MEAN_TOLERANCE**2), found.x - step, found.x
    )
    code = jnp.where(ended & ~definite, jnp.int32(SearchFault.CURVATURE), found.fault)
    return tuple(x.astype(problem.dtype) for x in (x, code, joint.input_fault(problem.parts)))


def infer_at_mode(
    problem: Sparse, start: Vector, max_steps: Array, lenient: bool
) -> tuple[Elimination, Vector, Bool[Array, ""], Int[Array, ""]]:
    """Laplace's approximation with Gauss-Newton curvature, the last point, whether it converged, and the steps."""
    still, structure = lax.stop_gradient(problem), problem.structure
    found = search(still, lax.stop_gradient(start), max_steps)
    x, code, given = _polished(still, found, still.hessians(found.x))
    unusable = worst(given, jnp.where(code == int(SearchFault.BAD_START), code, 0))
    problem, bypass = bypassed(problem, unusable)
    forms = linearised(structure, problem.parts, with_implicit_derivative(problem, x))
    forms = [la.wide(unless_failed, form, unusable, bypass) for form in forms]
    inferred = infer(structure, problem.plan, forms, 0 * code if lenient else code)
    return inferred, x, (code == 0) & (given == 0), found.steps
