"""The Gaussian belief: its constructors, the answers it gives, its product and its indexing."""

import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from . import construct, readout
from .arrays import Data, Inputs, common_batch
from .form import Form, broadcast, multiply
from .indexing import take
from .refusal import Checkable, is_traced, refuse

if TYPE_CHECKING:
    from .linear import LinearGaussian


class Gaussian(Checkable):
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
        shape = tuple(batch_shape) if isinstance(batch_shape, Sequence) else (batch_shape,)
        return wrap(construct.constant(operator.index(dim), shape, dtype))

    @property
    def dim(self) -> int:
        """The length d of the state."""
        return self._form.anchor.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes before the state."""
        return self._form.scale.shape

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self._form.scale.dtype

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
        return refuse("log_prob", *readout.log_prob(self._form, inputs.vector("x"), inputs.remainder("x")))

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
        if not hasattr(model, "_update"):
            raise TypeError(f"model must be a LinearGaussian, got {type(model).__name__}.")
        return model._update(self, y)

    def __mul__(self, other: "Gaussian") -> "Gaussian":
        """The pointwise product: η, Λ and c add, and batch axes broadcast. No value is refused."""
        if not isinstance(other, Gaussian):
            return NotImplemented
        return wrap(_multiply(self._form, other._form))

    def __getitem__(self, index: Any) -> "Gaussian":
        """Index the batch axes as NumPy would. A traced index that is out of range gives a refused member."""
        parts = index if isinstance(index, tuple) else (index,)
        return wrap(take(self._form, parts))

    def __iter__(self) -> Iterator["Gaussian"]:
        if not self.batch_shape:
            raise TypeError("cannot iterate over a belief that has no batch axes.")
        return (self[i] for i in range(self.batch_shape[0]))

    def __repr__(self) -> str:
        form = self._form
        if not all(hasattr(leaf, "shape") for leaf in (form.anchor, form.scale)):
            return f"Gaussian({form})"  # a tree of something else, such as vmap's in_axes
        if is_traced(form) or self.batch_shape:
            return f"Gaussian(dim={self.dim}, batch_shape={self.batch_shape}, dtype={self.dtype})"
        with jax.ensure_compile_time_eval():
            if form.fault != 0:
                return f"Gaussian(refused, dim={self.dim}; jaxgauss.check gives the cause)"
            if self.is_proper():
                shown = {"mean": readout.mean, "std": readout.std, "log_evidence": readout.log_evidence}
            else:
                shown = {f"improper, dim={self.dim}, info": readout.info, "precision": readout.precision}
            texts = (f"{label}={_brief(answer(form)[0])}" for label, answer in shown.items())
            return f"Gaussian({', '.join(texts)})"

    def _check(self, proper: bool) -> None:
        refuse("belief", None, self._form.fault)
        if proper:
            _ = self.mean, self.log_evidence


def _brief(x: Array) -> str:
    text = np.array2string(np.asarray(x), threshold=36, separator=", ", formatter={"float_kind": "{:.6g}".format})
    return " ".join(text.split())


def wrap(form: Form) -> Gaussian:
    """`Gaussian(form)` without equinox's construction checks, which cost as much as a small product."""
    belief = object.__new__(Gaussian)
    object.__setattr__(belief, "_form", form)
    return belief


def accept(form: Form) -> Gaussian:
    """The belief of a form made from users' input, or the error that the input earned."""
    return wrap(refuse("belief", form, form.fault))


def align(*forms: Form, **batch_shapes: tuple[int, ...]) -> list[Form]:
    """Give forms over one state a common batch shape and dtype."""
    dims = [form.anchor.shape[-1] for form in forms]
    if len(set(dims)) > 1:
        raise ValueError(f"beliefs must have the same dimension, got {sorted(set(dims))}.")
    shapes = {form.scale.shape: i for i, form in enumerate(forms)}
    batch = common_batch(**{f"belief {i}": shape for shape, i in shapes.items()}, **batch_shapes)
    dtype = max((form.scale.dtype for form in forms), key=lambda dtype: dtype.itemsize)
    return [broadcast(form, batch, dtype) for form in forms]


@jax.jit
def _multiply(a: Form, b: Form) -> Form:
    return multiply(*align(a, b))
