"""Linear Gaussian models, and the beliefs that their observations give."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .arrays import Data, Inputs, common_batch, require_dim, require_last_axis
from .construct import constant, finite, observation
from .form import Form, add_at, broadcast, fresh
from .gaussian import Gaussian, accept, wrap
from .noise import Noise, named_noise
from .readout import MEAN_TOLERANCE
from .refusal import BeliefError, Checkable, Fault, flag, is_traced, refuse, worst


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
        self.matrix, self.offset, self.about, self._noise, self._remainder = refuse(
            "LinearGaussian", parts, fault
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch axes that the parts broadcast to."""
        return _batch_shape(self.matrix, self.offset, self.about, self._noise)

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
        return accept("likelihood", form)

    def _update(self, belief: Gaussian, y: Data) -> Gaussian:
        inputs = Inputs(self.matrix.dtype, belief.dtype, y=y)
        return wrap(refuse("update", *_update(self, inputs.vector("y"), inputs.remainder("y"), belief._form)))

    def _check(self, proper: bool) -> None:
        refuse("LinearGaussian", None, _model_fault(self.matrix, self.offset, self.about, self._noise))

    def __repr__(self) -> str:
        if not hasattr(self.matrix, "shape"):
            return super().__repr__()
        noise = "exact" if self._noise is None else f"noise={self._noise.kind}"
        rows, dim = self.matrix.shape[-2:]
        return f"LinearGaussian({dim} -> {rows}, {noise}, batch_shape={self.batch_shape})"


def _batch_shape(matrix: Array, offset: Array, about: Array, noise: Noise | None) -> tuple[int, ...]:
    noise_shape = {} if noise is None else {noise.kind: noise.batch_shape}
    return common_batch(
        matrix=matrix.shape[:-2], offset=offset.shape[:-1], about=about.shape[:-1], **noise_shape
    )


def _model_fault(matrix: Array, offset: Array, about: Array, noise: Noise | None) -> Array:
    faults = [finite(matrix, 2)[1], finite(offset)[1], finite(about)[1]]
    return worst(*faults, *([] if noise is None else [noise.fault()]))


@jax.jit
def _model_parts(matrix: Array, offset: tuple, about: tuple, noise: Noise | None) -> tuple[tuple, Array]:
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
    _batch_shape(matrix, shift, origin, noise)
    moved = la.matvec(lax.stop_gradient(finite(matrix, 2)[0]), origin_lost)
    remainder = jnp.subtract(*jnp.broadcast_arrays(shift_lost, moved))
    return (matrix, shift, origin, noise, remainder), _model_fault(matrix, shift, origin, noise)


def _observe(model: LinearGaussian, y: Array, y_lost: Array | None, prior: Form) -> Form:
    """The likelihood of y, anchored at the mode of its product with `prior` that is nearest the prior's anchor."""
    if model._noise is None:
        raise BeliefError(
            "likelihood refused: an exact model has infinite precision, which a Gaussian cannot hold. Give "
            "the model noise with cov=, var= or std=."
        )
    model, (rows, dim) = jax.tree.map(lambda x: x.astype(y.dtype), model), model.matrix.shape[-2:]
    require_last_axis("y", y, rows)
    batch = common_batch(model=model.batch_shape, y=y.shape[:-1], x=prior.scale.shape)
    y, observed, bad_y = observation(y)
    (matrix, bad_matrix), (offset, bad_offset) = finite(model.matrix, 2), finite(model.offset)
    about, bad_about = finite(model.about)
    weight = model._noise.weight(observed)  # pyright: ignore[reportOptionalMemberAccess]
    weighted = weight.times(matrix)
    precision = la.symmetrise(la.gram(matrix, weighted))

    def full(x: Array) -> Array:
        return jnp.broadcast_to(x, (*batch, x.shape[-1]))

    lost = -full(model._remainder) if y_lost is None else full(y_lost) - full(model._remainder)

    def residual_and_slope(x: Array) -> tuple[Array, Array]:
        residual = (full(y) - full(offset) - la.matvec(matrix, x - full(about))) + lost
        residual = jnp.where(full(observed), residual, 0)
        return residual, la.gram(weighted, residual[..., None])[..., 0]

    # Any anchor gives the same function, so damping here biases nothing; it only keeps flat directions still.
    both = lax.stop_gradient(jnp.add(*jnp.broadcast_arrays(precision, prior.precision)))
    entries = la.diagonal(both)
    damping = jnp.where(entries > 0, 8 * dim * jnp.finfo(y.dtype).eps * entries, 1)
    damped_inverse = la.invert(both + la.diagonal_matrix(damping)).matrix
    anchor = start = full(prior.anchor)
    for _ in range(2):
        slope = residual_and_slope(anchor)[1] + full(prior.slope) - la.matvec(prior.precision, anchor - start)
        anchor = lax.stop_gradient(anchor + la.matvec(damped_inverse, slope))

    residual, slope = residual_and_slope(anchor)
    misfit = la.pairwise_sum(residual * weight.times(residual[..., None])[..., 0], -1)
    scale = jnp.broadcast_to(weight.log_normaliser, batch) - 0.5 * misfit
    entry_weight = full(weight.diagonal)
    size = la.pairwise_sum(
        jnp.multiply(*jnp.broadcast_arrays(weight.diagonal[..., None], matrix))
        * lax.broadcast_to_rank(matrix, max(matrix.ndim, weight.diagonal.ndim + 1)),
        -2,
    )
    erased = flag(
        la.fold(jnp.logical_or, entry_weight * lost * lost > MEAN_TOLERANCE**2), Fault.ROUNDED_INPUT, y.dtype
    )
    fault = worst(bad_y, bad_matrix, bad_offset, bad_about, weight.fault, erased)
    misfit_size = la.pairwise_sum(entry_weight * residual * residual, -1)
    return fresh(
        anchor, scale, slope, precision, fault, jnp.maximum(size, la.diagonal(precision)), 0.5 * misfit_size
    )


@jax.jit
def _likelihood(model: LinearGaussian, y: Array, y_lost: Array | None, near: Array) -> Form:
    dim = model.matrix.shape[-1]
    require_last_axis("near", near, dim)
    near, bad_near = finite(lax.stop_gradient(near))
    flat = constant(dim, (), y.dtype)
    form = _observe(model, y, y_lost, flat._replace(anchor=near, scale=jnp.zeros_like(bad_near)))
    return form._replace(fault=worst(form.fault, bad_near))


@jax.jit
def _update(model: LinearGaussian, y: Array, y_lost: Array | None, prior: Form) -> tuple[Form, Array]:
    if prior.anchor.shape[-1] != model.matrix.shape[-1]:
        raise ValueError(
            f"the model's matrix must have shape (..., m, {prior.anchor.shape[-1]}) to match the belief, got "
            f"{model.matrix.shape}."
        )
    likelihood = _observe(model, y, y_lost, broadcast(prior, prior.scale.shape, y.dtype))
    return add_at(
        likelihood.anchor, broadcast(prior, likelihood.scale.shape, y.dtype), likelihood
    ), likelihood.fault
