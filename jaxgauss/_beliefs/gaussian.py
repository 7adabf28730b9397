"""The Gaussian belief: its constructors, the answers it gives, its product and its indexing."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._core import Data, Inputs, is_traced, of_shape, refuse, require_dim, require_last_axis, static_shape, worst
from . import blocks, construct, readout
from .belief import Belief, at_points, drawn, joint_dtype, read, require_model
from .coordinates import Index, coordinates, others
from .form import Form, multiply, power
from .noise import Noise, named_noise
from .operation import Matrices, Scalars, Vectors, apply
from .stored import Stored
from .values import Arrival, finite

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

    _stored: Stored

    def __init__(self, stored: Stored) -> None:
        if not isinstance(stored, Stored):
            raise TypeError("build a Gaussian with Gaussian.from_moments, from_canonical or flat.")
        self._stored = stored

    @staticmethod
    def _normal(name: str, centre: Any, noise: Noise, dtype: np.dtype, gaps: bool) -> "Gaussian":
        require_dim(name, centre.shape[-1])
        noise = noise.shaped(centre.shape[-1]).for_readings(centre.shape[:-1])
        return accept(apply(construct.normal, dtype, gaps, **{name: Vectors(centre), noise.kind: noise}))

    @staticmethod
    def from_moments(
        mean: Data, *, cov: Data = None, var: Data = None, std: Data = None, chol: Data = None
    ) -> "Gaussian":
        """The normalised density N(x; mean, noise).

        `mean` is (..., d). Give one of `cov` (..., d, d), its lower factor `chol` (..., d, d), `var` or `std` (a
        scalar, (..., 1) or (..., d)). Refused if anything is NaN or infinite, or the noise is not positive definite.

        >>> jg.Gaussian.from_moments([0.0, 1.0], std=[1.0, 2.0]).precision.tolist()
        [[1.0, 0.0], [0.0, 0.25]]
        """
        return centred("mean", mean, named_noise(cov, var, std, chol), gaps=False)

    @staticmethod
    def from_canonical(info: Data, precision: Data) -> "Gaussian":
        """exp(ηᵀx − ½ xᵀΛx), from `info` η (..., d) and `precision` Λ (..., d, d).

        Λ may be singular or indefinite. Refused if it is not symmetric, or anything is NaN or infinite.

        >>> jg.Gaussian.from_canonical([6.0], [[2.0]]).mean.tolist()
        [3.0]
        """
        inputs = Inputs(info=info, precision=precision)
        vector, matrix = inputs.vector("info"), inputs.exact("precision")
        require_dim("info", dim := vector.shape[-1])
        matrix = matrix.reshape(1, 1) if dim == 1 and not matrix.ndim else matrix
        if matrix.shape[-2:] != (dim, dim):
            raise ValueError(f"precision must have shape (..., {dim}, {dim}) to match info, got {matrix.shape}.")
        arrival = Arrival.of(matrix.dtype, inputs.dtype)
        return accept(
            apply(construct.canonical, inputs.dtype, arrival, info=Vectors(vector), precision=Matrices(matrix))
        )

    @staticmethod
    def flat(dim: int, batch_shape: int | Sequence[int] = (), dtype: Any = None) -> "Gaussian":
        """The constant 1: no knowledge, and the unit of `*`. `dtype` defaults to JAX's default float.

        >>> jg.Gaussian.flat(2)
        Gaussian(improper, dim=2, info=[0, 0], precision=[[0, 0], [0, 0]])
        """
        dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
        if dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"dtype must be float32 or float64, got {dtype}.")
        require_dim("dim", dim := operator.index(dim))
        if batch_shape := static_shape(batch_shape):
            return wrap(apply(construct.constant, dtype, dim, value=Scalars(np.zeros(batch_shape, dtype))))
        # One flat belief stays concrete under jit, so that a chain can see that it needs the diffuse start.
        return wrap(_flat(dim, dtype, la.working_dtype(dtype)))

    @property
    def info(self) -> Float[Array, "*batch d"]:
        """The information vector η, which is Λ times the mean. An improper belief has one too."""
        return refuse("info", *read(self, readout.info))

    @property
    def precision(self) -> Float[Array, "*batch d d"]:
        """The precision matrix Λ. An improper belief has one too."""
        return refuse("precision", *read(self, readout.precision))

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        """Λ⁻¹η. Refused if improper, or if rounding may have moved it by 0.1 standard deviation."""
        return refuse("mean", *read(self, readout.moments)[0])

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        """Λ⁻¹. Refused if improper."""
        return refuse("cov", *read(self, readout.moments)[1])

    @property
    def std(self) -> Float[Array, "*batch d"]:
        """The standard deviation of each coordinate, √diag Λ⁻¹. Refused if improper."""
        return refuse("std", *read(self, readout.std))

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """log ∫ b(x) dx: for a product of a prior and likelihoods, log p(data).

        Refused if improper, or if rounding may have moved it by 0.1 nat.
        """
        return refuse("log_evidence", *read(self, readout.moments)[2])

    def is_proper(self) -> Bool[Array, "*batch"]:
        """Whether Λ is positive definite by enough that rounding moves no variance by 5%.

        False too for a member made from bad input. Never refused.
        """
        return read(self, readout.is_proper)

    def log_prob(self, x: Data) -> Float[Array, "*batch"]:
        """log N(x; mean, cov), for `x` (..., d), whose batch axes broadcast with the belief's.

        Refused where the mean is, or if `x` is not finite.

        >>> round(float(jg.Gaussian.from_moments(0.0, std=1.0).log_prob(1.0)), 4)
        -1.4189
        """
        return refuse("log_prob", *at_points(self, readout.log_prob, x))

    def log_value(self, x: Data) -> Float[Array, "*batch"]:
        """log b(x), scale included, for `x` (..., d). An improper belief has one too.

        Refused if rounding may have moved it by 0.1 nat, or if `x` is not finite.

        >>> float(jg.Gaussian.from_canonical([3.0], [[0.0]]).log_value(2.0))
        6.0
        """
        return refuse("log_value", *at_points(self, readout.log_value, x))

    def normalized(self) -> "Gaussian":
        """The same shape with an integral of 1, so that its log evidence is 0. Refused where the mean is.

        >>> (jg.measurement(1.0, var=2.0) * jg.measurement(3.0, var=2.0)).normalized()
        Gaussian(mean=[2], std=[1], log_evidence=0)
        """
        return wrap(refuse("normalized", *read(self, readout.normalized)))

    def update(self, model: "LinearGaussian", y: Data) -> "Gaussian":
        """Bayes' rule: `self * model.likelihood(y)`.

        `y` is (..., m), with NaN for missing entries. Refused where `likelihood` is.

        >>> first_coordinate = jg.LinearGaussian([[1.0, 0.0]], var=1.0)
        >>> jg.Gaussian.from_moments([0.0, 0.0], var=1.0).update(first_coordinate, [2.0])
        Gaussian(mean=[1, 0], std=[0.707107, 1], log_evidence=-2.26551)
        """
        inputs = Inputs(self.dtype, *require_model(model)._dtypes, y=y)
        return model._update(self, inputs.vector("y"), inputs.dtype)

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
        require_last_axis("value", value := inputs.vector("value"), len(index))
        if not index:
            return self
        sliced = apply(blocks.condition, inputs.dtype, index, belief=self._stored, value=Vectors(value))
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
        return wrap(refuse("marginal", *read(self, blocks.marginal, index)))

    def clamp(
        self, index: Any, value: Data, *, cov: Data = None, var: Data = None, std: Data = None, chol: Data = None
    ) -> "Gaussian":
        """A soft clamp: the update by a noisy reading `value` of x[index]. The dimension stays.

        As the noise goes to zero, the other coordinates and the evidence tend to those of `condition`.

        >>> jg.Gaussian.flat(2).clamp([1], [3.0], var=0.5).precision.tolist()
        [[0.0, 0.0], [0.0, 2.0]]
        """
        index, noise = coordinates(index, self.dim), named_noise(cov, var, std, chol)
        if not index:
            raise ValueError("index must pick at least one coordinate to clamp.")
        (kind,), inputs = noise, Inputs(self.dtype, value=value, **noise)
        require_last_axis("value", inputs.vector("value"), len(index))
        reading = {"value": Vectors(inputs.vector("value")), kind: Noise(inputs.exact(kind), kind).shaped(len(index))}
        return wrap(refuse("clamp", *apply(_clamp, inputs.dtype, index, belief=self._stored, **reading)))

    @property
    def log_partition(self) -> Float[Array, "*batch"]:
        """½ ηᵀΛ⁻¹η − ½ log det Λ + (d/2) log 2π: the log evidence without the scale c. Refused if improper."""
        return refuse("log_partition", *read(self, readout.log_partition))

    def mahalanobis_sq(self, x: Data) -> Float[Array, "*batch"]:
        """(x − mean)ᵀ Λ (x − mean), for `x` (..., d). Refused where `log_prob` is.

        >>> float(jg.Gaussian.from_moments(1.0, std=2.0).mahalanobis_sq(7.0))
        9.0
        """
        return refuse("mahalanobis_sq", *at_points(self, readout.mahalanobis_sq, x))

    def entropy(self) -> Float[Array, "*batch"]:
        """½ log det(2πe cov), in nats. It may be negative. Refused if improper."""
        return refuse("entropy", *read(self, readout.entropy))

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
        shape = static_shape(shape)
        z = jax.random.normal(key, (*shape, *self.batch_shape, self.dim), self.dtype)
        return drawn(self, readout.sample, shape, z=Vectors(z))

    def __truediv__(self, other: "Gaussian") -> "Gaussian":
        """The pointwise quotient. It may be improper or indefinite. No value is refused."""
        if not isinstance(other, Gaussian):
            return NotImplemented
        return wrap(apply(_divide, joint_dtype(self, other), a=self._stored, b=other._stored))

    def __pow__(self, exponent: Data) -> "Gaussian":
        """b(x) to a power, one for all or one for each member. Refused if that is not finite."""
        inputs = Inputs(self.dtype, exponent=exponent)
        found = apply(_power, inputs.dtype, belief=self._stored, exponent=Scalars(inputs.exact("exponent")))
        return wrap(refuse("power", *found))

    def __mul__(self, other: "Gaussian") -> "Gaussian":
        """The pointwise product: η, Λ and c add, and batch axes broadcast. No value is refused."""
        if not isinstance(other, Gaussian):
            return NotImplemented
        return wrap(apply(multiply, joint_dtype(self, other), a=self._stored, b=other._stored))

    def __repr__(self) -> str:
        if not isinstance(self._stored.fault, jax.Array) or is_traced(self._stored) or self.batch_shape:
            return self._describe("dim")
        with jax.ensure_compile_time_eval():
            if of_shape(self._stored.fault) != 0:
                return f"Gaussian(refused, dim={self.dim}; jaxgauss.check gives the cause)"
            if self.is_proper():
                (mean, _), _, (evidence, _) = read(self, readout.moments)
                shown = {"mean": mean, "std": self.std, "log_evidence": evidence}
            else:
                shown = {f"improper, dim={self.dim}, info": self.info, "precision": self.precision}
            texts = (f"{label}={_brief(value)}" for label, value in shown.items())
            return f"Gaussian({', '.join(texts)})"


@lru_cache(maxsize=64)
def _flat(dim: int, dtype: np.dtype, _working: np.dtype) -> Stored:
    types = jax.eval_shape(lambda: apply(construct.constant, dtype, dim, value=Scalars(jnp.zeros((), dtype))))
    return jax.tree.map(lambda t: la.on_device(np.zeros(t.shape, t.dtype)), types)


def _brief(x: Array) -> str:
    text = np.array2string(np.asarray(x), threshold=36, separator=", ", formatter={"float_kind": "{:.6g}".format})
    return " ".join(text.split())


wrap = Gaussian._of


def accept(stored: Stored) -> Gaussian:
    """The belief that was made from users' input, or the error that the input earned."""
    return wrap(refuse("belief", stored, stored.fault))


def centred(name: str, centre: Data, noise: dict[str, Data], gaps: bool) -> Gaussian:
    """N(x; centre, noise), from data as users hold it. With `gaps`, NaN entries of the centre are left out."""
    (kind,), inputs = noise, Inputs(**{name: centre}, **noise)
    return Gaussian._normal(name, inputs.vector(name), Noise(inputs.exact(kind), kind), inputs.dtype, gaps)


def _clamp(index: Index, form: Form, value: Array, noise: Noise) -> tuple[Form, Array]:
    reading = construct.normal(True, value, noise)
    return multiply(form, blocks.extend(reading, index, len(form.anchor))), reading.fault


def _divide(a: Form, b: Form) -> Form:
    return multiply(a, power(b, -jnp.ones_like(b.scale)))


def _power(form: Form, exponent: Array) -> tuple[Form, Array]:
    exponent, fault = finite(exponent, 0)
    form = power(form, exponent)
    return form._replace(fault=worst(form.fault, fault)), fault
