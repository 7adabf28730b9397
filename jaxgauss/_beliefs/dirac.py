"""The point mass: a Gaussian's limit as its precision grows without bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import _linalg as la
from .arrays import Data, Inputs, common_batch, require_dim, static_shape
from .belief import Belief, require_model
from .construct import finite, normal
from .form import Form, rescale
from .gaussian import Gaussian, wrap
from .indexing import coordinates, pick
from .linear import LinearGaussian
from .readout import Logarithm, judged, step_to, value_at
from .refusal import Fault, answer, flag, of_shape, refuse, worst

_SAME = 2  # spacings within which two points agree


class Point(NamedTuple):
    value: Float[Array, "*batch d"]
    remainder: Float[Array, "*batch d"]  # what the dtype could not hold of the value
    scale: Float[Array, "*batch"]
    error: Float[Array, "*batch"]  # of the scale, in nats
    fault: Float[Array, "*batch"]


class Dirac(Belief):
    """A point mass at `value` (..., d), with a scale that starts at 1. Refused if `value` is not finite.

    It dominates a product with a Gaussian, and keeps that factor's value at the point as its scale. The product
    of two that agree is one with an infinite scale; two that disagree are refused.

    >>> product = jg.Dirac([1.0]) * jg.Gaussian.from_moments(0.0, var=1.0)
    >>> product.mean.tolist(), round(float(product.log_evidence), 4)
    ([1.0], -1.4189)
    """

    _form: Point

    def __init__(self, value: Data) -> None:
        inputs = Inputs(value=value)
        point = _point(inputs.vector("value"), inputs.remainder("value"))
        self._form = refuse("belief", point, point.fault)

    @property
    def dim(self) -> int:
        return self._form.value.shape[-1]

    @property
    def value(self) -> Float[Array, "*batch d"]:
        """The point."""
        return refuse("value", *answer(self._form.value, of_shape(self._form.fault)))

    mean = value

    @property
    def std(self) -> Float[Array, "*batch d"]:
        return 0 * self.value

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        return la.diagonal_matrix(self.std)

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The log of the scale."""
        return refuse("log_evidence", *judged(Logarithm(self._form.scale, self._form.error, self._form.fault)))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Copies of the point."""
        return jnp.broadcast_to(self.value, static_shape(shape) + self._form.value.shape)

    def marginal(self, index: Any) -> "Dirac":
        index, point = coordinates(index, self.dim), self._form
        require_dim("index", len(index))
        return self._of(point._replace(value=pick(point.value, index), remainder=pick(point.remainder, index)))

    def update(self, model: LinearGaussian, y: Data) -> "Dirac":
        """The same point, with its scale multiplied by the density of `y`."""
        return self * require_model(model).likelihood(y, near=self._form.value)

    def predict(self, model: LinearGaussian) -> "Gaussian | Dirac":
        """A Gaussian, or a point mass if the model has no noise. Singular noise is refused."""
        require_model(model)._require_state(self.dim)
        form = _predict(self._form, model, np.result_type(self.dtype, *model._dtypes))
        refuse("predict", form, of_shape(form.fault))
        return self._of(form) if isinstance(form, Point) else wrap(form)

    def __mul__(self, other: "Gaussian | Dirac") -> "Dirac":
        if isinstance(other, Dirac):
            return self._of(refuse("product", *_meet(self._form, other._form)))
        return self._of(_weigh(self._form, other._form)) if isinstance(other, Gaussian) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: Gaussian) -> "Dirac":
        return self * other**-1 if isinstance(other, Gaussian) else NotImplemented

    def __repr__(self) -> str:
        return self._describe("dim")


def spread_point(point: Point, batch: tuple[int, ...], dtype: Any) -> Point:
    return jax.tree.map(lambda x: la.broadcast_batch(x, batch, x.ndim - point.fault.ndim).astype(dtype), point)


def scaled(point: Point, factor: Logarithm) -> Point:
    """The point with its scale multiplied by a factor, whose batch shape and dtype it takes."""
    point = spread_point(point, factor.value.shape, factor.value.dtype)
    fault = worst(point.fault, factor.fault)
    return point._replace(scale=point.scale + factor.value, error=point.error + factor.error, fault=fault)


@la.compiled()
def _point(value: Array, remainder: Array | None) -> Point:
    require_dim("value", value.shape[-1])
    value, fault = finite(value)
    zero = jnp.zeros_like(fault)
    return Point(value, jnp.zeros_like(value) if remainder is None else remainder, zero, zero, fault)


@la.compiled()
def _weigh(point: Point, form: Form) -> Point:
    point = spread_point(point, point.fault.shape, np.result_type(point.scale.dtype, form.scale.dtype))
    return scaled(point, value_at(form, point.value, point.remainder))


@la.compiled()
def _meet(a: Point, b: Point) -> tuple[Point, Array]:
    batch, dtype = common_batch(a=a.fault.shape, b=b.fault.shape), np.result_type(a.scale.dtype, b.scale.dtype)
    eps = max(float(jnp.finfo(point.scale.dtype).eps) for point in (a, b))
    a, b = spread_point(a, batch, dtype), spread_point(b, batch, dtype)
    apart = la.fold(
        jnp.logical_or,
        jnp.abs(step_to(a.value, b.value, b.remainder - a.remainder, "value")[0]) > _SAME * eps * jnp.abs(a.value),
    )
    fault = flag(apart, Fault.DISAGREEMENT, dtype)
    return a._replace(fault=worst(a.fault, b.fault, fault, flag(~apart, Fault.INFINITE_SCALE, dtype))), fault


@la.compiled(2)
def _predict(point: Point, model: LinearGaussian, dtype: np.dtype) -> Point | Form:
    affine, fault = model._map.usable(dtype)
    point = spread_point(point, common_batch(belief=point.fault.shape, model=fault.shape), dtype)
    value, rest = affine.at(point.value)
    value, rest = la.two_sum(value, rest + la.matvec(affine.parts.matrix, point.remainder))
    fault = worst(point.fault, fault)
    if model._noise is None:
        return point._replace(value=value, remainder=rest, fault=fault)
    form = normal(value, rest, model._noise.value.astype(dtype), "y", model._noise.kind, False)
    level = form.rounding.level + jax.lax.stop_gradient(point.error) / jnp.finfo(dtype).eps
    return rescale(form._replace(rounding=form.rounding._replace(level=level)), point.scale, fault)
