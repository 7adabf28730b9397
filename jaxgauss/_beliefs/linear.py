"""Linear Gaussian models, and the beliefs that their observations give."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .arrays import Data, Inputs, common_batch, require_dim, require_last_axis
from .construct import finite, observation
from .form import Form, add_at, broadcast, fresh
from .gaussian import Gaussian, accept, wrap
from .noise import Noise, named_noise
from .readout import MEAN_TOLERANCE
from .refusal import BeliefError, Checkable, Fault, flag, refuse, worst

Cast = tuple[Array, Array | None]  # an array, and what the cast to float32 took from it


class LinearGaussian(Checkable):
    """The model y = matrix (x − about) + offset + noise, or a batch of them.

    `matrix` is (..., m, d), `offset` (..., m) and `about` (..., d); the last two default to zero. Give at most
    one of `cov` (..., m, m), `var` or `std`. With none the map is exact. Singular noise is a valid model but
    has no likelihood. Refused if anything is NaN or infinite, or the noise is not positive semidefinite.

    >>> difference = jg.LinearGaussian([[1.0, -1.0]], std=0.5)
    >>> difference.likelihood([2.0]).precision.tolist()
    [[4.0, -4.0], [-4.0, 4.0]]
    """

    matrix: Float[Array, "*batch m d"]
    offset: Float[Array, "*batch m"]
    about: Float[Array, "*batch d"]
    _noise: Noise | None
    _remainder: Float[Array, "*batch m"]  # what casting `offset` and `about` to float32 took from y

    def __init__(
        self,
        matrix: Data,
        offset: Data = None,
        *,
        cov: Data = None,
        var: Data = None,
        std: Data = None,
        about: Data = None,
    ) -> None:
        noise = named_noise(cov, var, std, optional=True)
        offset, about = (np.int8(0) if x is None else x for x in (offset, about))
        inputs = Inputs(matrix=matrix, offset=offset, about=about, **noise)
        parts, fault = _model_parts(
            inputs.array("matrix"),
            (inputs.array("offset"), inputs.remainder("offset")),
            (inputs.array("about"), inputs.remainder("about")),
            next((Noise(inputs.array(kind), kind) for kind in noise), None),
        )
        self.matrix, self.offset, self.about, self._noise, self._remainder = refuse("LinearGaussian", parts, fault)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch axes that the parts broadcast to."""
        return self.matrix.shape[:-2]

    def likelihood(self, y: Data, near: Data = None) -> Gaussian:
        """N(y; matrix (x − about) + offset, noise) as a belief over x. It is improper unless y pins all of x.

        `y` is (..., m), and a NaN entry is missing. `near` (..., d) is a guess at x. It changes only the
        rounding, which grows with the distance from it along the directions that y does not see; it defaults
        to `about`. Refused if the noise is singular, if `y` is infinite, or if float32 cannot hold `y`.

        >>> jg.LinearGaussian([[2.0]], 1.0, var=4.0).likelihood([7.0]).mean.tolist()
        [3.0]
        """
        inputs = Inputs(self.matrix.dtype, y=y, near=self.about if near is None else near)
        form = _likelihood(self, inputs.vector("y"), inputs.remainder("y"), inputs.vector("near"))
        return accept(form)

    def _update(self, belief: Gaussian, y: Data) -> Gaussian:
        inputs = Inputs(self.matrix.dtype, belief.dtype, y=y)
        return wrap(refuse("belief", *_update(self, inputs.vector("y"), inputs.remainder("y"), belief._form)))

    def _check(self, proper: bool) -> None:
        refuse("LinearGaussian", None, _model_fault(self.matrix, self.offset, self.about, self._noise))

    def __repr__(self) -> str:
        if not hasattr(self.matrix, "shape"):
            return super().__repr__()
        noise = "exact" if self._noise is None else f"noise={self._noise.kind}"
        rows, dim = self.matrix.shape[-2:]
        return f"LinearGaussian({dim} -> {rows}, {noise}, batch_shape={self.batch_shape})"


def _model_fault(matrix: Array, offset: Array, about: Array, noise: Noise | None) -> Array:
    faults = [finite(matrix, 2)[1], finite(offset)[1], finite(about)[1]]
    return worst(*faults, *([] if noise is None else [noise.fault()]))


@jax.jit
def _model_parts(matrix: Array, offset: Cast, about: Cast, noise: Noise | None) -> tuple[tuple, Array]:
    if matrix.ndim < 2 or not matrix.shape[-2]:
        raise ValueError(f"matrix must have shape (..., m, d), got {matrix.shape}. Write one row as [[...]].")
    rows, dim = matrix.shape[-2:]
    require_dim("matrix", dim)

    def vector(name: str, x: Array, lost: Array | None, size: int) -> tuple[Array, Array]:
        x = x if x.ndim else jnp.broadcast_to(x, size)
        require_last_axis(name, x, size)
        return x, jnp.zeros_like(x) if lost is None else jnp.broadcast_to(lost, x.shape)

    (shift, shift_lost), (origin, origin_lost) = vector("offset", *offset, rows), vector("about", *about, dim)
    noise = None if noise is None else noise.shaped(rows)
    noise_shape = {} if noise is None else {noise.kind: noise.batch_shape}
    batch = common_batch(matrix=matrix.shape[:-2], offset=shift.shape[:-1], about=origin.shape[:-1], **noise_shape)
    fault = _model_fault(matrix, shift, origin, noise)
    # Every part gets the whole batch shape, so that vmap and scan can run over a model.
    shift, origin, shift_lost = (la.broadcast_batch(x, batch, 1) for x in (shift, origin, shift_lost))
    matrix = la.broadcast_batch(matrix, batch, 2)
    remainder = shift_lost - la.matvec(lax.stop_gradient(finite(matrix, 2)[0]), origin_lost)
    return (matrix, shift, origin, None if noise is None else noise.broadcast(batch), remainder), fault


def _observe(model: LinearGaussian, y: Array, y_lost: Array | None, near: Array, prior: Form | None) -> Form:
    """The likelihood of y, anchored at the mode of its product with `prior` that is nearest to `near`."""
    if model._noise is None:
        raise BeliefError(
            "likelihood refused: an exact model has infinite precision, which a Gaussian cannot hold. Give "
            "the model noise with cov=, var= or std=."
        )
    noise = jax.tree.map(lambda x: x.astype(y.dtype), model._noise)
    require_last_axis("y", y, model.matrix.shape[-2])
    batch = common_batch(model=model.batch_shape, y=y.shape[:-1], x=near.shape[:-1])

    def full(x: Array) -> Array:
        return jnp.broadcast_to(x, (*batch, x.shape[-1])).astype(y.dtype)

    y, observed, bad_y = observation(y)
    matrix, bad_matrix = finite(model.matrix.astype(y.dtype), 2)
    (offset, bad_offset), (about, bad_about) = finite(full(model.offset)), finite(full(model.about))
    near, bad_near = finite(full(lax.stop_gradient(near)))
    weight = noise.weight(observed)
    weighted = weight.times(matrix)
    precision = la.symmetrise(la.gram(matrix, weighted))
    lost = -full(model._remainder) if y_lost is None else full(y_lost) - full(model._remainder)

    def residual_and_slope(x: Array) -> tuple[Array, Array]:
        residual = (full(y) - offset - la.matvec(matrix, x - about)) + lost
        residual = jnp.where(jnp.broadcast_to(observed, residual.shape), residual, 0)
        return residual, la.gram(weighted, residual[..., None])[..., 0]

    def joint_slope(x: Array) -> Array:
        slope = residual_and_slope(x)[1]
        return slope if prior is None else slope + full(prior.slope) - la.matvec(prior.precision, x - near)

    joint = precision if prior is None else jnp.add(*jnp.broadcast_arrays(precision, prior.precision))
    anchor = _approach_mode(joint_slope, joint, near)
    residual, slope = residual_and_slope(anchor)
    misfit = la.pairwise_sum(residual * weight.times(residual[..., None])[..., 0], -1)
    scale = jnp.broadcast_to(weight.log_normaliser, batch) - 0.5 * misfit

    # With correlated noise the terms behind Λ and the misfit can be much larger than their sums.
    size = la.diagonal(precision)
    if weight.matrix is not None:
        size = jnp.maximum(size, la.matvec((matrix * matrix).mT, weight.diagonal))
    misfit_size = 0.5 * la.dot(weight.diagonal, residual * residual)
    erased = la.fold(jnp.logical_or, full(weight.diagonal) * lost * lost > MEAN_TOLERANCE**2)
    faults = (bad_y, bad_matrix, bad_offset, bad_about, bad_near, flag(erased, Fault.ROUNDED_INPUT, y.dtype))
    return fresh(anchor, scale, slope, precision, worst(weight.fault, *faults), size, misfit_size)


def _approach_mode(slope_at: Callable[[Array], Array], precision: Array, start: Array) -> Array:
    """Two damped Newton steps. Any anchor gives the same function, so the damping biases nothing."""
    precision = lax.stop_gradient(precision)
    entries = la.diagonal(precision)
    damping = jnp.where(entries > 0, 8 * start.shape[-1] * jnp.finfo(start.dtype).eps * entries, 1)
    inverse = la.invert(precision + la.diagonal_matrix(damping))
    gain = jnp.where(jnp.isfinite(inverse.condition)[..., None, None], inverse.matrix, 0)
    # Along a flat direction the steps magnify rounding. A loop makes XLA compute them once; written out, it
    # would repeat them in several kernels, which would then disagree about the anchor.
    return lax.fori_loop(0, 2, lambda _, x: lax.stop_gradient(x + la.matvec(gain, slope_at(x))), start)


@jax.jit
def _likelihood(model: LinearGaussian, y: Array, y_lost: Array | None, near: Array) -> Form:
    require_last_axis("near", near, model.matrix.shape[-1])
    return _observe(model, y, y_lost, near, None)


@jax.jit
def _update(model: LinearGaussian, y: Array, y_lost: Array | None, prior: Form) -> tuple[Form, Array]:
    if prior.anchor.shape[-1] != model.matrix.shape[-1]:
        raise ValueError(
            f"the model's matrix must have shape (..., m, {prior.anchor.shape[-1]}) to match the belief, got "
            f"{model.matrix.shape}."
        )
    likelihood = _observe(model, y, y_lost, prior.anchor, broadcast(prior, prior.scale.shape, y.dtype))
    return add_at(likelihood.anchor, broadcast(prior, likelihood.scale.shape, y.dtype), likelihood), likelihood.fault
