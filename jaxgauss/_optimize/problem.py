"""What a search needs to know of an energy."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import _kernels as la

Vector = Float[Array, " d"]
Scalar = Float[Array, ""]
Solve = Callable[[Vector], Vector]

NOISE = 8  # ulps by which rounding may move an energy


class Local(NamedTuple):
    """A quadratic model of the energy about a point."""

    value: Scalar
    gradient: Vector
    diagonal: Vector  # the size of the curvature's diagonal
    noise: Scalar  # how far rounding may have moved the value
    curvature: Any


class Step(NamedTuple):
    move: Vector
    added: Vector  # to the diagonal, so the model's gradient at the end is −added × move

    def promise(self, gradient: Vector) -> Scalar:
        return 0.5 * la.fold(jnp.add, (self.added * self.move - gradient) * self.move)


class Problem(eqx.Module):
    """An energy that comes from users' functions. Points are in their `dtype`, and models in the working precision."""

    dtype: np.dtype = eqx.field(static=True)
    small: ClassVar[bool] = True  # whether its curvature is one matrix, so that a batch of such problems is common

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.dtype).eps)

    @property
    def resolution(self) -> float:
        """The rounding error of the curvature, on a unit diagonal."""
        return self.eps

    @property
    def bare(self) -> "Problem":
        """The problem without its functions."""
        raise NotImplementedError

    def evaluate(self, x: Vector) -> Any:
        """The functions' values and derivatives."""
        raise NotImplementedError

    def model(self, x: Vector, values: Any) -> Local:
        """The quadratic model, from what `evaluate` gave."""
        raise NotImplementedError

    def local(self, x: Vector) -> Local:
        return inside(type(self).model)(self, x, self.evaluate(x))

    def factor(self, curvature: Any, added: Vector) -> tuple[Solve, Bool[Array, ""]]:
        """A solver for the curvature plus a diagonal, and whether that sum is positive definite."""
        raise NotImplementedError

    def agreement(self, old: Local, new: Local, step: Step, scale: Vector) -> Scalar:
        """The fall in energy over the promised fall. Where rounding hides it, the gradients measure it instead."""
        fall, by_gradients = old.value - new.value, -0.5 * la.fold(jnp.add, (old.gradient + new.gradient) * step.move)
        return jnp.where(jnp.abs(fall - by_gradients) <= old.noise, by_gradients, fall) / step.promise(old.gradient)


def inside[F: Callable[..., Any]](f: F) -> F:
    """Make `f(problem, *arrays)` run in the working precision, on the bare problem and with every float widened."""

    @wraps(f)
    def call(problem: Problem, *args: Any) -> Any:
        working = la.working_dtype(problem.dtype)

        def widened(problem: Problem, *args: Any) -> Any:
            return f(problem, *jax.tree.map(lambda x: x.astype(working) if eqx.is_inexact_array(x) else x, args))

        args = (problem.bare, *args)
        return la.memberwise(widened, args, [()] * len(args), looped=True) if problem.small else la.wide(widened, *args)

    return cast(F, call)
