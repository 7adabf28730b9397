"""The point mass: a Gaussian's limit as its precision grows without bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _kernels as la
from .._core import Data, Inputs, answer, flag, of_shape, refuse, require_dim, static_shape, worst
from . import readout
from .affine import Linear
from .belief import Belief, joint_dtype, read, require_model
from .construct import normal
from .coordinates import Index, coordinates, pick
from .faults import Fault
from .form import Form, rescale
from .gaussian import Gaussian, wrap
from .linear import LinearGaussian, reading, require_state
from .noise import Noise
from .observe import Reading
from .operation import Vectors, apply
from .readout import Logarithm
from .rounding import spacing
from .values import all_entries, finite

_SAME = 2  # ulps of the answers' dtype within which two points agree


class Point(NamedTuple):
    value: Float[Array, "*batch d"]
    scale: Float[Array, "*batch"]
    error: Float[Array, "*batch"]  # of the scale, in nats
    fault: Float[Array, "*batch"]

    @property
    def dim(self) -> int:
        return self.value.shape[-1]

    def times(self, factor: Logarithm) -> "Point":
        return Point(self.value, self.scale + factor.value, self.error + factor.error, worst(self.fault, factor.fault))

    def spread(self, noise: Noise) -> Form:
        """A normal density about the point, with the point's scale."""
        form = normal(False, self.value, noise)
        return rescale(form._replace(rounding=form.rounding.adding(scale=self.error)), self.scale, self.fault)


class Dirac(Belief):
    """A point mass at `value` (..., d), with a scale that starts at 1. Refused if `value` is not finite.

    It dominates a product with a Gaussian, and keeps that factor's value at the point as its scale. The product
    of two that agree is one with an infinite scale; two that disagree are refused.

    >>> product = jg.Dirac([1.0]) * jg.Gaussian.from_moments(0.0, var=1.0)
    >>> product.mean.tolist(), round(float(product.log_evidence), 4)
    ([1.0], -1.4189)
    """

    _stored: Point

    def __init__(self, value: Data) -> None:
        inputs = Inputs(value=value)
        require_dim("value", (value := inputs.vector("value")).shape[-1])
        point = apply(_point, inputs.dtype, value=Vectors(value))
        self._stored = refuse("belief", point, point.fault)

    @property
    def value(self) -> Float[Array, "*batch d"]:
        """The point."""
        return refuse("value", *read(self, _value))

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
        return refuse("log_evidence", *read(self, _log_evidence))

    def normalized(self) -> "Dirac":
        """The same point with a scale of 1."""
        return self._of(read(self, _normalized))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Copies of the point."""
        return jnp.broadcast_to(self.value, static_shape(shape) + self._stored.value.shape)

    def marginal(self, index: Any) -> "Dirac":
        require_dim("index", len(index := coordinates(index, self.dim)))
        return self._of(read(self, _marginal, index))

    def update(self, model: LinearGaussian, y: Data) -> "Dirac":
        """The same point, with its scale multiplied by the density of `y`."""
        require_state(require_model(model)._parts, self.dim)
        inputs = Inputs(self.dtype, *model._dtypes, y=y)
        return self._of(
            refuse(
                "belief",
                *apply(_update, inputs.dtype, belief=self._stored, **reading(model._parts, inputs.vector("y"))),
            )
        )

    def predict(self, model: LinearGaussian) -> "Gaussian | Dirac":
        """A Gaussian, or a point mass if the model has no noise. Singular noise is refused."""
        require_state(require_model(model)._parts, self.dim)
        stored = apply(_predict, model._answers_in(self.dtype), belief=self._stored, model=model._parts)
        refuse("predict", stored, of_shape(stored.fault))
        return self._of(stored) if isinstance(stored, Point) else wrap(stored)

    def __mul__(self, other: "Gaussian | Dirac") -> "Dirac":
        if not isinstance(other, Gaussian | Dirac):
            return NotImplemented
        dtype, pair = joint_dtype(self, other), {"a": self._stored, "b": other._stored}
        if isinstance(other, Gaussian):
            return self._of(apply(_weigh, dtype, **pair))
        eps = max(spacing(self._stored.fault), spacing(other._stored.fault))
        return self._of(refuse("product", *apply(_meet, dtype, eps, **pair)))

    __rmul__ = __mul__

    def __truediv__(self, other: Gaussian) -> "Dirac":
        return self * other**-1 if isinstance(other, Gaussian) else NotImplemented

    def __repr__(self) -> str:
        return self._describe("dim")


def _point(value: Array) -> Point:
    value, fault = finite(value)
    return Point(value, jnp.zeros_like(fault), jnp.zeros_like(fault), fault)


def _value(point: Point) -> readout.Answer:
    return answer(point.value, of_shape(point.fault))


def _log_evidence(point: Point) -> Logarithm:
    return Logarithm(point.scale, point.error, point.fault)


def _normalized(point: Point) -> Point:
    return _point(point.value)._replace(fault=of_shape(point.fault))


def _marginal(index: Index, point: Point) -> Point:
    return point._replace(value=pick(point.value, index))


def _weigh(point: Point, form: Form) -> Point:
    return point.times(readout.log_value(form, point.value))


def _update(point: Point, model: Linear, y: Array) -> tuple[Point, Array]:
    form = Reading.of(model, y).about(point.value)
    return point.times(Logarithm(form.scale, form.rounding.scale, form.fault)), form.fault


def _meet(eps: float, a: Point, b: Point) -> tuple[Point, Array]:
    apart = ~all_entries(jnp.abs(a.value - b.value) <= _SAME * eps * jnp.abs(a.value))
    fault = flag(apart, Fault.DISAGREEMENT)
    return a._replace(fault=worst(a.fault, b.fault, fault, flag(~apart, Fault.INFINITE_SCALE))), fault


def _predict(point: Point, model: Linear) -> Point | Form:
    mean, fault = model.mean.checked()
    point = point._replace(value=mean(point.value), fault=worst(point.fault, fault))
    return point if model.noise is None else point.spread(model.noise)
