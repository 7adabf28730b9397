"""The Gaussian belief: its constructors, the answers it gives, its product and its indexing."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import _linalg as la
from . import blocks, construct, readout
from .arrays import Data, Inputs, require_last_axis, static_shape
from .belief import Belief, require_model
from .form import Form, align, broadcast, multiply, power
from .indexing import coordinates, others
from .noise import named_noise
from .refusal import is_traced, of_shape, refuse, worst

if TYPE_CHECKING:
    from .linear import LinearGaussian


class Gaussian(Belief):
    """An unnormalised Gaussian, b(x) = exp(c + ηᵀx − ½ xᵀΛx), or a batch of them.

    The last axis of every vector is the state, and leading axes are batch axes. Λ may be singular: then the
    belief is improper, which is legal, but it has no moments and no evidence. Build one with `from_moments`,
    `from_canonical`, `flat`, `measurement` or `LinearGaussian.likelihood`. It is a pytree with private leaves.

    A refused value raises `BeliefError` when it is concrete. Under `jit`, `vmap` and `grad` it is NaN, in
    value and gradient, for that batch member alone.

    >>> fused = jg.Gaussian.from_moments(5.0, var=4.0) * jg.measurement(6.5, var=1.0)
    >>> fused
    Gaussian(mean=[6.2], std=[0.894427], log_evidence=-1.94866)
    """

    _form: Form

    def __init__(self, form: Form) -> None:
        if not isinstance(form, Form):
            raise TypeError("build a Gaussian with Gaussian.from_moments, from_canonical or flat.")
        self._form = form

    @staticmethod
    def from_moments(mean: Data, *, cov: Data = None, var: Data = None, std: Data = None) -> "Gaussian":
        """The normalised density N(x; mean, noise).

        `mean` is (..., d). Give one of `cov` (..., d, d), `var` or `std` (a scalar, (..., 1) or (..., d)).
        Refused if anything is NaN or infinite, or the noise is not symmetric positive definite.

        >>> jg.Gaussian.from_moments([0.0, 1.0], std=[1.0, 2.0]).precision.tolist()
        [[1.0, 0.0], [0.0, 0.25]]
        """
        return accept(construct.centred("mean", mean, cov, var, std, gaps=False))

    @staticmethod
    def from_canonical(info: Data, precision: Data) -> "Gaussian":
        """exp(ηᵀx − ½ xᵀΛx), from `info` η (..., d) and `precision` Λ (..., d, d).

        Λ may be singular or indefinite. Refused if it is not symmetric, or anything is NaN or infinite.

        >>> jg.Gaussian.from_canonical([6.0], [[2.0]]).mean.tolist()
        [3.0]
        """
        inputs = Inputs(info=info, precision=precision)
        return accept(construct.canonical(inputs.vector("info"), inputs.array("precision")))

    @staticmethod
    def flat(dim: int, batch_shape: int | Sequence[int] = (), dtype: Any = None) -> "Gaussian":
        """The constant 1: no knowledge, and the unit of `*`. `dtype` defaults to JAX's default float.

        >>> jg.Gaussian.flat(2)
        Gaussian(improper, dim=2, info=[0, 0], precision=[[0, 0], [0, 0]])
        """
        dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
        if dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"dtype must be float32 or float64, got {dtype}.")
        return wrap(construct.constant(operator.index(dim), static_shape(batch_shape), dtype))

    @property
    def dim(self) -> int:
        """The length d of the state."""
        return self._form.anchor.shape[-1]

    @property
    def info(self) -> Float[Array, "*batch d"]:
        """The information vector η, which is Λ times the mean. An improper belief has one too."""
        return refuse("info", *readout.info(self._form))

    @property
    def precision(self) -> Float[Array, "*batch d d"]:
        """The precision matrix Λ. An improper belief has one too."""
        return refuse("precision", *readout.precision(self._form))

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        """Λ⁻¹η. Refused if improper, or if rounding may have moved it by 0.1 standard deviation."""
        return refuse("mean", *readout.mean(self._form))

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        """Λ⁻¹. Refused if improper."""
        return refuse("cov", *readout.cov(self._form))

    @property
    def std(self) -> Float[Array, "*batch d"]:
        """The standard deviation of each coordinate, √diag Λ⁻¹. Refused if improper."""
        return refuse("std", *readout.std(self._form))

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """log ∫ b(x) dx: for a product of a prior and likelihoods, log p(data).

        Refused if improper, or if rounding may have moved it by 0.1 nat.
        """
        return refuse("log_evidence", *readout.log_evidence(self._form))

    def is_proper(self) -> Bool[Array, "*batch"]:
        """Whether Λ is positive definite by enough that rounding moves no variance by 5%.

        False too for a member made from bad input. Never refused.
        """
        return readout.is_proper(self._form)

    def log_prob(self, x: Data) -> Float[Array, "*batch"]:
        """log N(x; mean, cov), for `x` (..., d), whose batch axes broadcast with the belief's.

        Refused where the mean is, or if `x` is not finite.

        >>> round(float(jg.Gaussian.from_moments(0.0, std=1.0).log_prob(1.0)), 4)
        -1.4189
        """
        inputs = Inputs(self.dtype, x=x)
        return refuse("log_prob", *readout.score(self._form, inputs.vector("x"), inputs.remainder("x"), True))

    def log_value(self, x: Data) -> Float[Array, "*batch"]:
        """log b(x), scale included, for `x` (..., d). An improper belief has one too.

        Refused if rounding may have moved it by 0.1 nat, or if `x` is not finite.

        >>> float(jg.Gaussian.from_canonical([3.0], [[0.0]]).log_value(2.0))
        6.0
        """
        inputs = Inputs(self.dtype, x=x)
        return refuse("log_value", *readout.log_value(self._form, inputs.vector("x"), inputs.remainder("x")))

    def update(self, model: "LinearGaussian", y: Data) -> "Gaussian":
        """Bayes' rule: `self * model.likelihood(y)`, formed around the answer so that no digits are lost.

        `y` is (..., m), with NaN for missing entries. Refused where `likelihood` is.

        >>> first_coordinate = jg.LinearGaussian([[1.0, 0.0]], var=1.0)
        >>> jg.Gaussian.from_moments([0.0, 0.0], var=1.0).update(first_coordinate, [2.0])
        Gaussian(mean=[1, 0], std=[0.707107, 1], log_evidence=-2.26551)
        """
        return require_model(model)._update(self, y)

    def predict(self, model: "LinearGaussian") -> "Gaussian":
        """The belief over the model's y: ∫ b(x) N(y; matrix (x − about) + offset, noise) dx.

        The belief may be improper, and the noise singular or absent. A flat direction that y does not see makes
        the scale infinite. Refused if the result has infinite precision, or if the integral diverges.

        >>> jg.Gaussian.from_moments([1.0, 2.0], var=1.0).predict(jg.LinearGaussian([[1.0, 1.0]], var=2.0)).std.tolist()
        [2.0]
        """
        return require_model(model)._predict(self)

    def condition(self, index: Any, value: Data) -> "Gaussian":
        """The slice at x[index] = `value` (..., k), as a belief over the other coordinates, in their order.

        The scale keeps the density of that value. `index` is static. Refused if `value` is not finite.

        >>> jg.Gaussian.from_moments([0.0, 0.0], cov=[[2.0, 1.0], [1.0, 1.0]]).condition([1], [3.0])
        Gaussian(mean=[3], std=[1], log_evidence=-5.41894)
        """
        index, inputs = coordinates(index, self.dim), Inputs(self.dtype, value=value)
        if len(index) == self.dim:
            raise ValueError("conditioning on every coordinate leaves no state. Use log_value(x) for the scale.")
        if not index:
            require_last_axis("value", inputs.vector("value"), 0)
            return self
        sliced = blocks.condition(self._form, index, inputs.vector("value"), inputs.remainder("value"))
        return wrap(refuse("condition", *sliced))

    def marginal(self, index: Any) -> "Gaussian":
        """The belief over x[index], in that order, with the other coordinates integrated out.

        Only those others need be proper. If they have a flat direction the scale becomes infinite, and only the
        evidence is refused. Refused if the integral diverges in any other way. `index` is static.

        >>> jg.measurement([1.0, float("nan")], std=2.0).marginal([0]).std.tolist()
        [2.0]
        """
        index = coordinates(index, self.dim)
        if not index:
            raise ValueError("index must keep at least one coordinate. Use log_evidence to integrate them all out.")
        return wrap(refuse("marginal", *blocks.marginal(self._form, index)))

    def clamp(self, index: Any, value: Data, *, cov: Data = None, var: Data = None, std: Data = None) -> "Gaussian":
        """A soft clamp: the update by a noisy reading `value` of x[index]. The dimension stays.

        As the noise goes to zero, the other coordinates and the evidence tend to those of `condition`.

        >>> jg.Gaussian.flat(2).clamp([1], [3.0], var=0.5).precision.tolist()
        [[0.0, 0.0], [0.0, 2.0]]
        """
        index, noise = coordinates(index, self.dim), named_noise(cov, var, std)
        if not index:
            raise ValueError("index must pick at least one coordinate to clamp.")
        (kind,), inputs = noise, Inputs(self.dtype, value=value, **noise)
        require_last_axis("value", inputs.vector("value"), len(index))
        reading = inputs.vector("value"), inputs.remainder("value"), inputs.array(kind)
        return wrap(refuse("clamp", *_clamp(self._form, index, kind, reading)))

    @property
    def log_partition(self) -> Float[Array, "*batch"]:
        """½ ηᵀΛ⁻¹η − ½ log det Λ + (d/2) log 2π: the log evidence without the scale c. Refused if improper."""
        return refuse("log_partition", *readout.log_partition(self._form))

    def mahalanobis_sq(self, x: Data) -> Float[Array, "*batch"]:
        """(x − mean)ᵀ Λ (x − mean), for `x` (..., d). Refused where `log_prob` is.

        >>> float(jg.Gaussian.from_moments(1.0, std=2.0).mahalanobis_sq(7.0))
        9.0
        """
        inputs = Inputs(self.dtype, x=x)
        return refuse("mahalanobis_sq", *readout.score(self._form, inputs.vector("x"), inputs.remainder("x"), False))

    def entropy(self) -> Float[Array, "*batch"]:
        """½ log det(2πe cov), in nats. It may be negative. Refused if improper."""
        return refuse("entropy", *readout.entropy(self._form))

    def mutual_information(self, first: Any, second: Any = None) -> Float[Array, "*batch"]:
        """H(x[first]) + H(x[second]) − H(both), in nats. `second` defaults to the rest. Refused if improper.

        >>> round(float(jg.Gaussian.from_moments([0, 0], cov=[[1, 0.6], [0.6, 1]]).mutual_information([0])), 4)
        0.2231
        """
        first = coordinates(first, self.dim)
        second = others(first, self.dim) if second is None else coordinates(second, self.dim)
        if not first or not second or set(first) & set(second):
            raise ValueError(f"the two blocks must be non-empty and share no coordinate, got {first} and {second}.")
        apart = self.marginal(first).entropy() + self.marginal(second).entropy()
        return apart - self.marginal(first + second).entropy()

    def information_gain(self, model: "LinearGaussian") -> Float[Array, "*batch"]:
        """The entropy that observing the model's y would remove, whatever y is. Refused if improper.

        >>> round(float(jg.Gaussian.from_moments(0.0, var=3.0).information_gain(jg.LinearGaussian([[1]], var=1))), 4)
        0.6931
        """
        return require_model(model)._information_gain(self)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Draws of shape `shape` + batch + (d,), as mean + U z with UUᵀ = cov, so gradients pass through.

        float32 draws of z stop at about 5.4, and are coarse beyond 5. Refused where the mean is.

        >>> jg.Gaussian.from_moments([0.0, 0.0], var=1.0).sample(jax.random.key(0), 5).shape
        (5, 2)
        """
        return refuse("sample", *readout.sample(self._form, key, static_shape(shape)))

    def __truediv__(self, other: "Gaussian") -> "Gaussian":
        """The pointwise quotient. It may be improper or indefinite. No value is refused."""
        if not isinstance(other, Gaussian):
            return NotImplemented
        return wrap(_divide(self._form, other._form))

    def __pow__(self, exponent: Data) -> "Gaussian":
        """b(x) to a power, one for all or one for each member. Refused if that is not finite."""
        return wrap(refuse("power", *_power(self._form, Inputs(self.dtype, exponent=exponent).array("exponent"))))

    def __mul__(self, other: "Gaussian") -> "Gaussian":
        """The pointwise product: η, Λ and c add, and batch axes broadcast. No value is refused."""
        if not isinstance(other, Gaussian):
            return NotImplemented
        return wrap(_multiply(self._form, other._form))

    def __repr__(self) -> str:
        form = self._form
        if not isinstance(form.fault, jax.Array) or is_traced(form) or self.batch_shape:
            return self._describe("dim")
        with jax.ensure_compile_time_eval():
            if of_shape(form.fault) != 0:
                return f"Gaussian(refused, dim={self.dim}; jaxgauss.check gives the cause)"
            if self.is_proper():
                shown = {"mean": readout.mean, "std": readout.std, "log_evidence": readout.log_evidence}
            else:
                shown = {f"improper, dim={self.dim}, info": readout.info, "precision": readout.precision}
            texts = (f"{label}={_brief(answer(form)[0])}" for label, answer in shown.items())
            return f"Gaussian({', '.join(texts)})"


def _brief(x: Array) -> str:
    text = np.array2string(np.asarray(x), threshold=36, separator=", ", formatter={"float_kind": "{:.6g}".format})
    return " ".join(text.split())


wrap = Gaussian._of


def accept(form: Form) -> Gaussian:
    """The belief of a form made from users' input, or the error that the input earned."""
    return wrap(refuse("belief", form, form.fault))


@la.compiled()
def _multiply(a: Form, b: Form) -> Form:
    return multiply(*align(a, b))


@la.compiled(1, 2)
def _clamp(form: Form, index: blocks.Index, kind: str, reading: tuple) -> tuple[Form, Array]:
    own = construct.normal(reading[0], reading[1], reading[2], "value", kind, True)
    return multiply(*align(form, blocks.extend(own, index, form.anchor.shape[-1]))), own.fault


@la.compiled()
def _divide(a: Form, b: Form) -> Form:
    return multiply(*align(a, power(b, -jnp.ones_like(b.scale))))


@la.compiled()
def _power(form: Form, exponent: Array) -> tuple[Form, Array]:
    (form,) = align(broadcast(form, form.scale.shape, exponent.dtype), exponent=exponent.shape)
    exponent, fault = construct.finite(jnp.broadcast_to(exponent, form.scale.shape), 0)
    return power(form, exponent)._replace(fault=worst(form.fault, fault)), fault
