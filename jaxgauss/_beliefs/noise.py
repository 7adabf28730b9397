"""Noise given as `cov=`, `var=` or `std=`: its shape, its validity and its inverse."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _linalg as la
from .arrays import Data
from .refusal import Fault, flag, worst

LOG_2PI = math.log(2 * math.pi)
VARIANCE_TOLERANCE = 0.05
_WORTH_SHARING = 256  # members; below this, inverting a shared covariance for each costs less than a branch


def named_noise(cov: Data, var: Data, std: Data, optional: bool = False) -> dict[str, Data]:
    """The one noise argument that was given, under its name."""
    given = {name: x for name, x in (("cov", cov), ("var", var), ("std", std)) if x is not None}
    if len(given) > 1 or not (given or optional):
        got = " and ".join(f"{name}=" for name in given) or "none"
        raise TypeError(f"give the noise as exactly one of cov=, var= or std=; got {got}.")
    return given


def worth_sharing(members: tuple[int, ...], distinct: tuple[int, ...]) -> bool:
    return math.prod(members) >= max(_WORTH_SHARING, 2 * math.prod(distinct))


class Weight(NamedTuple):
    """The inverse of the noise over the observed entries, and zero elsewhere."""

    matrix: Float[Array, "*batch m m"] | None  # None when it is diagonal
    diagonal: Float[Array, "*batch m"]
    log_normaliser: Float[Array, "*batch"]
    fault: Float[Array, "*batch"]

    def times(self, x: Float[Array, "*batch m k"]) -> Float[Array, "*batch m k"]:
        if self.matrix is not None:
            return la.matmul(self.matrix, x)
        return jnp.multiply(*jnp.broadcast_arrays(self.diagonal[..., None], x))


class Noise(eqx.Module):
    value: Array
    kind: str = eqx.field(static=True)

    def shaped(self, size: int) -> "Noise":
        """This noise as (..., size) or (..., size, size), or an error if it does not fit."""
        value, shape = self.value, self.value.shape
        if self.kind == "cov":
            value = value.reshape(1, 1) if size == 1 and not shape else value
            if value.shape[-2:] != (size, size):
                raise ValueError(
                    f"cov must have shape (..., {size}, {size}), got {shape}. For independent entries use var= or std=."
                )
            return Noise(value, self.kind)
        if shape[-1:] not in ((), (1,), (size,)):
            shapes = "(..., 1)" if size == 1 else f"(..., {size}) or (..., 1)"
            raise ValueError(
                f"{self.kind} must be a scalar or have shape {shapes}, got {shape}. Its last "
                f"axis is the state: write one value for each batch member as {self.kind}[..., None], after "
                "np.asarray for a pandas Series."
            )
        return Noise(jnp.broadcast_to(value, (*shape[:-1], size)), self.kind)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.value.shape[: -2 if self.kind == "cov" else -1]

    def broadcast(self, batch_shape: tuple[int, ...]) -> "Noise":
        return Noise(la.broadcast_batch(self.value, batch_shape, 2 if self.kind == "cov" else 1), self.kind)

    def fault(self) -> Float[Array, "*batch"]:
        """Whether this is noise at all. It may be singular, which `weight` does not allow."""
        value, dtype = lax.stop_gradient(self.value), self.value.dtype
        if self.kind != "cov":
            return flag(~la.fold(jnp.logical_and, (value >= 0) & (value < jnp.inf)), Fault.BAD_VARIANCE, dtype)
        return worst(
            flag(~la.semidefinite(value), Fault.BAD_COVARIANCE, dtype),
            flag(la.asymmetric(value), Fault.ASYMMETRIC, dtype),
            flag(~jnp.isfinite(value).all((-2, -1)), Fault.NOT_FINITE, dtype),
        )

    def covariance(self) -> Float[Array, "*batch m m"]:
        """As a matrix, with finite stand-ins."""
        value = la.patch(~jnp.isfinite(self.value), 0.0, self.value)
        if self.kind == "cov":
            return la.symmetrise(value)
        return la.diagonal_matrix(value * value if self.kind == "std" else value)

    def weight(self, observed: Bool[Array, "*batch m"] | None = None) -> Weight:
        """Invert the noise of the observed entries. It is masked first: a block of R⁻¹ is not that inverse."""
        if self.kind != "cov":
            return self._diagonal_weight(jnp.ones(self.value.shape, bool) if observed is None else observed)
        if self.value.shape[-1] == 1:
            return Noise(self.value[..., 0], "var").weight(observed)
        if observed is None:
            return _dense_weight(self.value, None)
        if not worth_sharing(jnp.broadcast_shapes(observed.shape[:-1], self.batch_shape), self.batch_shape):
            return _dense_weight(self.value, observed)
        return _shared_weight(self.value, observed)

    def _diagonal_weight(self, observed: Array) -> Weight:
        value, dtype = self.value, self.value.dtype
        tiny = float(jnp.finfo(dtype).tiny) ** (0.5 if self.kind == "std" else 1)
        usable = (value >= tiny) & (value <= 1 / tiny)
        var = la.patch(~usable, 1.0, value) ** (2 if self.kind == "std" else 1)
        # The logarithm and the division come before broadcasting, which is once for each sensor.
        parts = (observed, usable, jnp.isnan(value), la.reciprocal(var), -0.5 * (LOG_2PI + jnp.log(var)))
        observed, usable, nan, inverse, logs = jnp.broadcast_arrays(*parts)
        kept = observed.astype(dtype)
        fault = flag(la.fold(jnp.logical_or, nan | (observed & ~usable)), Fault.BAD_VARIANCE, dtype)
        return Weight(None, kept * inverse, la.pairwise_sum(kept * logs, -1), fault)


def _dense_weight(cov: Array, observed: Array | None) -> Weight:
    inverse, dtype = la.invert(cov, keep=observed), cov.dtype
    count = cov.shape[-1] if observed is None else la.fold(jnp.add, observed.astype(dtype))
    singular = inverse.condition > VARIANCE_TOLERANCE / jnp.finfo(dtype).eps
    log_normaliser = -0.5 * (count * LOG_2PI + inverse.logdet)
    return Weight(inverse.matrix, inverse.diagonal, log_normaliser, flag(singular, Fault.SINGULAR_COVARIANCE, dtype))


def _shared_weight(cov: Array, observed: Array) -> Weight:
    """Invert a covariance that many readings share just once, unless some reading is partly missing."""
    batch = jnp.broadcast_shapes(observed.shape[:-1], cov.shape[:-2])
    seen, whole = la.fold(jnp.logical_or, observed), la.fold(jnp.logical_and, observed)
    once = _dense_weight(cov, None)

    def copy() -> Weight:
        kept = jnp.broadcast_to(seen, batch).astype(cov.dtype)
        matrix = kept[..., None, None] * la.broadcast_batch(once.matrix, batch, 2)  # pyright: ignore[reportArgumentType]
        entries = kept[..., None] * la.broadcast_batch(once.diagonal, batch, 1)
        return Weight(matrix, entries, kept * jnp.broadcast_to(once.log_normaliser, batch), jnp.zeros_like(kept))

    return lax.cond(
        la.everywhere(seen == whole) & la.everywhere(once.fault == 0), copy, lambda: _dense_weight(cov, observed)
    )
