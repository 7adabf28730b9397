"""Linear Gaussian models, and the beliefs that their observations give."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .affine import Affine, PreciseAffine
from .arrays import Data, Inputs, common_batch, require_dim, require_last_axis
from .construct import finite, observation
from .form import Form, add_at, broadcast, fresh, memberwise
from .gaussian import Gaussian, accept, wrap
from .noise import Noise, Weight, named_noise, worth_sharing
from .predict import predict
from .refusal import BeliefError, Checkable, refuse, worst


class LinearGaussian(Checkable):
    """The model y = matrix (x − about) + offset + noise, or a batch of them.

    `matrix` is (..., m, d), `offset` (..., m) and `about` (..., d); the last two default to zero. Give at most
    one of `cov` (..., m, m), `var` or `std`. With none the map is exact. Singular noise is a valid model but
    has no likelihood. Refused if anything is NaN or infinite, or the noise is not positive semidefinite.

    >>> difference = jg.LinearGaussian([[1.0, -1.0]], std=0.5)
    >>> difference.likelihood([2.0]).precision.tolist()
    [[4.0, -4.0], [-4.0, 4.0]]
    """

    _map: PreciseAffine
    _noise: Noise | None
    _adaptable: bool = eqx.field(static=True)  # made from Python numbers alone, so it takes the dtype it meets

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
            Affine(*map(inputs.array, Affine._fields)),
            tuple(map(inputs.lost, Affine._fields)),
            next((Noise(inputs.array(kind), kind) for kind in noise), None),
        )
        (self._map, self._noise), self._adaptable = refuse("LinearGaussian", parts, fault), inputs.adaptable

    @property
    def matrix(self) -> Float[Array, "*batch m d"]:
        return self._map.parts.matrix

    @property
    def offset(self) -> Float[Array, "*batch m"]:
        return self._map.parts.offset

    @property
    def about(self) -> Float[Array, "*batch d"]:
        return self._map.parts.about

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The batch axes that the parts broadcast to."""
        return self.matrix.shape[:-2]

    @property
    def _dtypes(self) -> list[np.dtype]:
        return [] if self._adaptable else [self.matrix.dtype]

    def likelihood(self, y: Data, near: Data = None) -> Gaussian:
        """N(y; matrix (x − about) + offset, noise) as a belief over x. It is improper unless y pins all of x.

        `y` is (..., m), and a NaN entry is missing. `near` (..., d) is a guess at x. It changes only the
        rounding, which grows with the distance from it along the directions that y does not see; it defaults
        to `about`. Refused if the noise is singular or `y` is infinite.

        >>> jg.LinearGaussian([[2.0]], 1.0, var=4.0).likelihood([7.0]).mean.tolist()
        [3.0]
        """
        inputs = Inputs(*self._dtypes, y=y, **({} if near is None else {"near": near}))
        near = None if near is None else inputs.vector("near")
        return accept(_likelihood(self, inputs.vector("y"), inputs.remainder("y"), near))

    def _update(self, belief: Gaussian, y: Data) -> Gaussian:
        inputs = Inputs(*self._dtypes, belief.dtype, y=y)
        return self._observed_by(belief, inputs.vector("y"), inputs.remainder("y"))

    def _observed_by(self, belief: Gaussian, y: Any, y_lost: Array | None) -> Gaussian:
        self._require_state(belief.dim)
        return wrap(refuse("belief", *_update(self, y, y_lost, belief._form)))

    def _require_state(self, dim: int) -> None:
        if dim != self.matrix.shape[-1]:
            raise ValueError(
                f"the model's matrix must have shape (..., m, {dim}) to match the belief, got {self.matrix.shape}."
            )

    def _predict(self, belief: Gaussian) -> Gaussian:
        self._require_state(belief.dim)
        dtype = np.result_type(belief.dtype, *self._dtypes)
        return wrap(refuse("predict", *predict(belief._form, self._map, self._noise, dtype)))

    def _information_gain(self, belief: Gaussian) -> Array:
        """H(x) − H(x | y), which is H(y) − H(y | x). The one over fewer coordinates is the better conditioned."""
        before, (rows, dim) = belief.entropy(), self.matrix.shape[-2:]
        if self._noise is None or rows >= dim:
            before, after = jnp.broadcast_arrays(before, belief.update(self, np.zeros(rows, int)).entropy())
            return before.astype(after.dtype) - after
        spread = belief.predict(self).entropy()
        noise = Gaussian.from_moments(np.zeros(rows, int), **{self._noise.kind: self._noise.value}).entropy()
        spread, noise, before = (x.astype(spread.dtype) for x in jnp.broadcast_arrays(spread, noise, before))
        return spread - noise + 0 * before  # which is NaN for an improper belief

    def _check(self, proper: bool) -> None:
        refuse("LinearGaussian", None, _model_fault(self._map, self._noise))

    def __repr__(self) -> str:
        if not hasattr(self.matrix, "shape"):
            return super().__repr__()
        noise = "exact" if self._noise is None else f"noise={self._noise.kind}"
        rows, dim = self.matrix.shape[-2:]
        return f"LinearGaussian({dim} -> {rows}, {noise}, batch_shape={self.batch_shape})"


def _model_fault(affine: PreciseAffine, noise: Noise | None) -> Array:
    return worst(affine.usable(affine.parts.matrix.dtype)[1], *([] if noise is None else [noise.fault()]))


@la.compiled()
def _model_parts(given: Affine, lost: tuple, noise: Noise | None) -> tuple[tuple, Array]:
    if given.matrix.ndim < 2 or not given.matrix.shape[-2]:
        raise ValueError(f"matrix must have shape (..., m, d), got {given.matrix.shape}. Write one row as [[...]].")
    rows, dim = given.matrix.shape[-2:]
    require_dim("matrix", dim)

    def shaped(matrix: Array, offset: Array, about: Array) -> Affine:
        offset, about = (x if x.ndim else jnp.broadcast_to(x, size) for x, size in ((offset, rows), (about, dim)))
        require_last_axis("offset", offset, rows)
        require_last_axis("about", about, dim)
        return Affine(matrix, offset, about)

    parts = shaped(*given)
    rest = shaped(*(jnp.zeros_like(x) if small is None else small for x, small in zip(given, lost, strict=True)))
    noise = None if noise is None else noise.shaped(rows)
    shapes = {"matrix": parts.matrix.shape[:-2], "offset": parts.offset.shape[:-1], "about": parts.about.shape[:-1]}
    batch = common_batch(**shapes, **({} if noise is None else {noise.kind: noise.batch_shape}))
    # Every part gets the whole batch shape, so that vmap and scan can run over a model.
    affine = PreciseAffine(parts.broadcast(batch), rest.broadcast(batch))
    return (affine, None if noise is None else noise.broadcast(batch)), _model_fault(affine, noise)


def _observe(model: LinearGaussian, y: Array, y_lost: Array | None, near: Array, prior: Form | None) -> Form:
    """The likelihood of y, anchored at the mode of its product with `prior` that is nearest to `near`."""
    if model._noise is None:
        raise BeliefError(
            "likelihood refused: an exact model has infinite precision, which a Gaussian cannot hold. Give "
            "the model noise with cov=, var= or std=."
        )
    noise = jax.tree.map(lambda x: x.astype(y.dtype), model._noise)
    require_last_axis("y", y, model.matrix.shape[-2])
    batch = common_batch(model=model.batch_shape, y=y.shape[:-1], **{"belief" if prior else "near": near.shape[:-1]})

    def full(x: Array) -> Array:
        return jnp.broadcast_to(x, (*batch, x.shape[-1])).astype(y.dtype)

    y, observed, bad_y = observation(y)
    affine, bad_model = model._map.usable(y.dtype)
    matrix = affine.parts.matrix
    near, bad_near = finite(full(lax.stop_gradient(near)))
    weight = noise.weight(observed)
    precision = _information(matrix, noise, weight, observed)

    def residual_and_slope(x: Array) -> tuple[Array, Array]:
        expected, rest = affine.at(x)
        residual = (full(y) - expected) - (rest if y_lost is None else rest - full(y_lost))
        residual = jnp.where(jnp.broadcast_to(observed, residual.shape), residual, 0)
        return residual, la.gram(matrix, weight.times(residual[..., None]))[..., 0]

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
    fault = worst(weight.fault, bad_y, bad_model, bad_near)
    return fresh(anchor, scale, slope, precision, fault, size, misfit_size)


def _information(matrix: Array, noise: Noise, weight: Weight, observed: Array) -> Array:
    """HᵀR⁻¹H. Many readings of one model share it, unless some have gaps."""

    def of(weight: Weight) -> Array:
        return la.symmetrise(la.gram(matrix, weight.times(matrix)))

    batch = jnp.broadcast_shapes(matrix.shape[:-2], observed.shape[:-1])
    if not worth_sharing(batch, matrix.shape[:-2]):
        return of(weight)
    shared = of(noise.weight())
    return lax.cond(
        la.everywhere(observed), lambda: la.broadcast_batch(shared, batch, 2), jax.checkpoint(lambda: of(weight))
    )


def _approach_mode(slope_at: Callable[[Array], Array], precision: Array, start: Array) -> Array:
    """Two damped Newton steps. Any anchor gives the same function, so the damping biases nothing."""
    precision = lax.stop_gradient(precision)
    entries = la.diagonal(precision)
    damping = jnp.where(entries > 0, start.shape[-1] * float(jnp.finfo(start.dtype).eps) ** 0.8 * entries, 1)
    inverse = la.invert(precision + la.diagonal_matrix(damping))
    gain = jnp.where(jnp.isfinite(inverse.condition)[..., None, None], inverse.matrix, 0)

    def step(_: int, x: Array) -> Array:
        return lax.stop_gradient(x + la.matvec(gain, slope_at(x)))

    # Along a flat direction the steps magnify rounding. A loop makes XLA compute them once; written out, it
    # would repeat them in several kernels, which would then disagree about the anchor.
    return lax.fori_loop(0, 2, step, start + jnp.zeros_like(step(0, start)))  # the zeros bring a step's sharding


@la.compiled()
def _likelihood(model: LinearGaussian, y: Array, y_lost: Array | None, near: Array | None) -> Form:
    near = model.about if near is None else near
    require_last_axis("near", near, model.matrix.shape[-1])
    batches, dim = [model.batch_shape, y.shape[:-1], near.shape[:-1]], max(model.matrix.shape[-2:])
    return la.memberwise(
        lambda m, y, x: _observe(m, y[0], y[1], x, None), dim, model, (y, y_lost), near, batches=batches
    )


@la.compiled()
def _update(model: LinearGaussian, y: Array, y_lost: Array | None, prior: Form) -> tuple[Form, Array]:
    batches = [model.batch_shape, y.shape[:-1]]
    return memberwise(_posterior, prior, model, (y, y_lost), batches=batches, dim=y.shape[-1])


def _posterior(prior: Form, model: LinearGaussian, reading: tuple[Array, Array | None]) -> tuple[Form, Array]:
    y, y_lost = reading
    likelihood = _observe(model, y, y_lost, prior.anchor, broadcast(prior, prior.scale.shape, y.dtype))
    return add_at(likelihood.anchor, broadcast(prior, likelihood.scale.shape, y.dtype), likelihood), likelihood.fault
