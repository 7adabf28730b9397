"""What `fit` returns: the optimum, and its uncertainty from the curvature that the search measured there."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .. import _kernels as la
from .._beliefs import Form, Gaussian, Matrices, Scalars, Vectors, apply, fresh, wrap
from .._core import BeliefError, Checkable, answer, digits, explain, flag, is_traced, refuse, table, worst
from .._optimize import MOST_SURVEYED, Curvature, Status
from .faults import LearningFault
from .parameters import Coordinates, Packing

_LEAST_LOADING = 0.01  # of a parameter in a direction that the loss leaves open, relative to the largest

EXPLANATIONS = {
    Status.STEP_LIMIT: (
        "it reached the step limit. Raise max_steps or rtol, or check that the loss has a minimum; with your "
        "own optimizer, try another learning rate or the default."
    ),
    Status.STALLED: (
        "no step lowers the loss, though its gradient is not zero. The loss may have a kink, be NaN just "
        "beyond these parameters, or have no minimum. Wrap variances in Positive."
    ),
    Status.BAD_START: (
        "the loss or its gradient is not finite at the starting parameters. Call the loss on them outside "
        "fit to see what is refused; leave improper members out with where(belief.is_proper(), ...)."
    ),
}


class Errors(NamedTuple):
    """Over the parameters as the loss sees them. Their covariance is the sum of the determined modes' squares."""

    estimate: Float[Array, "*batch n"]
    modes: Float[Array, "*batch n n"]
    determined: Bool[Array, "*batch n"]
    bound: Bool[Array, "*batch n"]
    fault: Float[Array, "*batch"]

    @staticmethod
    def of(coordinates: Coordinates, x: Array, found: Curvature, converged: Array, zero: Array) -> "Errors":
        """By the delta method. `zero` is added to what has no derivative."""
        scales = jnp.where(found.scales > 0, found.scales, 0)
        both = jnp.concatenate([found.modes, jnp.diag(scales)])
        modes, axes = jnp.split(jax.vmap(lambda v: jax.jvp(coordinates.values, (x,), (v,))[1])(both), 2)
        # The measured direction of a flat mode is inexact, and must not touch parameters that have no part in it.
        largest = jnp.where(scales[None] > 0, jnp.abs(found.modes) / scales[None], 0).max(1, keepdims=True)
        real = jnp.abs(modes) > _LEAST_LOADING * largest * jnp.abs(axes).sum(0, keepdims=True)
        modes = jnp.where(found.determined[:, None] | real | found.bound[None], modes, 0)
        fault = worst(flag(~converged, LearningFault.UNCONVERGED, x.dtype), flag(found.rough, LearningFault.ROUGH_LOSS))
        return Errors(coordinates.values(x) + zero, modes + zero, found.determined, found.bound, fault)

    @property
    def std(self) -> Float[Array, "*batch n"]:
        known, size = self.determined[..., None], jnp.abs(jax.lax.stop_gradient(self.modes)).max(-2, keepdims=True)
        size = jnp.where(size > 0, size, 1)
        std = size[..., 0, :] * jnp.sqrt((jnp.where(known, self.modes / size, 0) ** 2).sum(-2))
        unknown = (~known & (self.modes != 0)).any(-2) | (std == 0)
        return jnp.where(self.bound, jnp.nan, jnp.where(unknown, jnp.inf, std))


class FitResult(Checkable):
    """The best parameters that `fit` saw, the loss there, and how the search ended.

    `std`, `belief` and `summary` are for a loss that is minus a log-likelihood, or minus a log posterior. They come
    from its Hessian at the optimum, for at most 500 parameters, and have no derivative.
    """

    params: PyTree
    loss: Float[Array, "*batch"]
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    _status: Int[Array, "*batch"]
    _errors: Errors | None
    _packing: Packing = eqx.field(static=True)

    def _measured(self, what: str) -> Errors:
        if self._errors is None:
            raise ValueError(
                f"{what} is for at most {MOST_SURVEYED} parameters, and this fit has {self._packing.size}. Fit again "
                "over those that you need errors for, with the others passed in args."
            )
        return self._errors

    @property
    def std(self) -> PyTree:
        """Standard errors, shaped like `params`. Refused if the search did not converge, or the loss is rough.

        One is infinite if the loss does not determine that parameter, and NaN if the parameter is at its bound, as a
        variance is at zero. The others then hold with it left open, or fixed at the bound.
        """
        return self._packing.like(self.params, refuse("std", *_std(self._measured("std"))))

    @property
    def belief(self) -> Gaussian:
        """Laplace's approximation to exp(−loss), over the parameters in the order of the rows of `summary`.

        It is flat along what the loss does not determine or holds at a bound. Refused where `std` is.
        """
        estimate, modes, determined, _, fault = self._measured("belief")
        parts = Vectors(estimate), Matrices(modes), Vectors(determined), Scalars(self.loss), Scalars(fault)
        stored = apply(_form, estimate.dtype, **dict(zip("abcde", parts, strict=True)))
        return wrap(refuse("belief", stored, stored.fault))

    def summary(self) -> str:
        """A table of the estimates and their standard errors. A `PositiveDefinite` has rows for its lower triangle."""
        errors = self._measured("summary")
        if is_traced(self) or self.converged.ndim:
            raise ValueError("summary is for one fit, outside jit. Pick one with jax.tree.map(lambda x: x[i], fits).")
        rows, status = [["parameter", "estimate", "s.e."]], Status(int(self._status))
        stds = np.asarray(_std(errors)[0], float)
        for name, value, std in zip(self._packing.names(self.params), errors.estimate.tolist(), stds, strict=True):
            text = "undetermined" if std == math.inf else "at its bound" if math.isnan(std) else f"{std:.2g}"
            rows.append([name, digits(value, std), "" if errors.fault else text])
        ending = f"loss {float(self.loss):.8g}, {'' if self.converged else 'not '}converged after {self.steps} steps"
        if errors.fault:
            ending += f": {explain(int(errors.fault)) if self.converged else EXPLANATIONS[status]}"
        return "\n".join([*table(rows), ending])

    def __repr__(self) -> str:
        return f"FitResult(params={self.params}, loss={self.loss}, converged={self.converged}, steps={self.steps})"

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.converged.shape

    def _check(self, proper: bool) -> None:
        for index in np.argwhere(~np.atleast_1d(self.converged))[:1].tolist():
            place = f" at batch index {index}" if self.converged.ndim else ""
            status = Status(int(np.atleast_1d(self._status)[tuple(index)]))
            raise BeliefError(f"fit did not converge{place}: {EXPLANATIONS[status]}")


@la.compiled()
def _std(errors: Errors) -> tuple[Array, Array]:
    return answer(errors.std, errors.fault)


def _form(estimate: Array, modes: Array, determined: Array, loss: Array, fault: Array) -> Form:
    """The rows of the modes' inverse are independent standard normals, or flat."""
    good, eye = (fault == 0) & la.all_finite(estimate, modes, loss), jnp.eye(len(modes), dtype=modes.dtype)
    estimate, loss, modes = la.patch(~good, 0.0, estimate), la.patch(~good, 0.0, loss), la.patch(~good, eye, modes)
    white = la.general_inverse(modes.T)[0] * determined[:, None]
    precision = la.mirrored(la.matmul(white.T, white))
    return fresh(
        estimate, -loss, jnp.zeros_like(estimate), precision, worst(fault, flag(~good, LearningFault.ROUGH_LOSS))
    )
