"""Noise given as `cov=`, `var=`, `std=` or `chol=`: its shape, its validity and its inverse."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._core import Data, flag, worst
from .faults import Fault
from .rounding import VARIANCE_TOLERANCE, spacing
from .values import Arrival, all_entries, as_meant, finite, symmetric

LOG_2PI = math.log(2 * math.pi)
_WORTH_SHARING = 256  # readings; below this, inverting a shared covariance for each costs less than a branch


def named_noise(cov: Data, var: Data, std: Data, chol: Data, optional: bool = False) -> dict[str, Data]:
    """The one noise argument that was given, under its name."""
    given = {name: x for name, x in (("cov", cov), ("var", var), ("std", std), ("chol", chol)) if x is not None}
    if len(given) > 1 or not (given or optional):
        got = " and ".join(f"{name}=" for name in given) or "none"
        raise TypeError(f"give the noise as exactly one of cov=, var=, std= or chol=; got {got}.")
    return given


def _ones_where(observed: Array, dtype: np.dtype) -> Array:
    """XLA turns a product with a converted mask into a select, which would drop the NaN cotangent of a refusal."""
    return jnp.where(observed, jnp.ones((), dtype), 0)


class Weight(NamedTuple):
    """W, the inverse of the noise over the observed entries, and zero elsewhere."""

    matrix: Float[Array, "m m"] | None  # None when it is diagonal
    diagonal: Float[Array, " m"]
    whitener: Float[Array, "m m"] | None  # the lower triangle T with TᵀT = W, if it was asked for
    log_normaliser: Float[Array, ""]
    relative: Float[Array, ""]  # the error that inverting may have made
    fault: Float[Array, ""]

    def times(self, x: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return self.diagonal[:, None] * x if self.matrix is None else la.matmul(self.matrix, x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Noise:
    """It is not an equinox module, which would take an eager operation 50 µs to build."""

    value: Array
    kind: str = field(metadata={"static": True})
    shared: bool = field(
        default=False, metadata={"static": True}
    )  # by many readings, so that inverting it just once pays
    arrival: Arrival | None = field(default=None, metadata={"static": True})  # once the value has been cast

    @property
    def dense(self) -> bool:
        return self.kind in ("cov", "chol")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.value.shape[: -2 if self.dense else -1]

    def shaped(self, size: int) -> "Noise":
        """This noise as (..., size) or (..., size, size), or an error if it does not fit. A number stays one."""
        value, shape = self.value, self.value.shape
        if self.dense:
            value = value.reshape(1, 1) if size == 1 and not shape else value
            if value.shape[-2:] != (size, size):
                raise ValueError(
                    f"{self.kind} must have shape (..., {size}, {size}), got {shape}. For independent entries use var= "
                    "or std=."
                )
        elif shape[-1:] not in ((), (1,), (size,)):
            shapes = "(..., 1)" if size == 1 else f"(..., {size}) or (..., 1)"
            raise ValueError(
                f"{self.kind} must be a scalar or have shape {shapes}, got {shape}. Its last "
                f"axis is the state: write one value for each batch member as {self.kind}[..., None], after "
                "np.asarray for a pandas Series."
            )
        return self if value is self.value else self._holding(value)

    def full(self, size: int) -> "Noise":
        """As `shaped`, with a value for every entry."""
        noise = self.shaped(size)
        return self._holding(jnp.broadcast_to(noise.value, noise.batch_shape + (size,) * (1 + self.dense)))

    def broadcast(self, batch_shape: tuple[int, ...]) -> "Noise":
        value = jnp.atleast_1d(self.value)
        return self._holding(la.broadcast_batch(value, batch_shape, 1 + self.dense))

    def for_readings(self, batch_shape: tuple[int, ...]) -> "Noise":
        """This noise, marked as shared if a batch of readings has many for each of its own members."""
        shared = math.prod(batch_shape) >= max(_WORTH_SHARING, 2 * math.prod(self.batch_shape))
        return Noise(self.value, self.kind, True) if shared else self

    def _holding(self, value: Array) -> "Noise":
        return Noise(value, self.kind, self.shared, self.arrival)

    def opened(self, working: np.dtype, dtype: np.dtype) -> "Noise":
        """In the working precision, for answers of `dtype`."""
        arrival = self.arrival or Arrival.of(self.value.dtype, dtype)
        return Noise(self.value.astype(working), self.kind, self.shared, arrival)

    def _matrix(self) -> tuple[Array, Array]:
        """A symmetric covariance or a lower factor, with finite stand-ins, and its faults."""
        assert self.arrival is not None
        if self.kind == "cov":
            return symmetric(self.value, self.arrival)
        value, fault = finite(self.value, 2)
        upper = ~all_entries(jnp.triu(value, 1) == 0, 2)
        return jnp.tril(value), worst(fault, flag(upper, Fault.NOT_LOWER))

    def covariance(self) -> tuple[Array, Float[Array, "*batch"]]:
        """Variances (..., m) or a covariance (..., m, m), which may be singular, and whether this is noise at all."""
        if not self.dense:
            bad = ~((self.value >= 0) & (self.value < jnp.inf))
            value = la.patch(bad, 1.0, self.value)
            return value * value if self.kind == "std" else value, flag(~all_entries(~bad), Fault.BAD_VARIANCE)
        assert self.arrival is not None
        matrix, fault = self._matrix()
        if self.kind == "chol":
            return la.mirrored(la.matmul(matrix, matrix.mT)), fault
        matrix, semidefinite = as_meant(matrix, self.arrival, lenient=True)
        return matrix, worst(fault, flag(~semidefinite, Fault.BAD_COVARIANCE))

    def matrix(self) -> tuple[Float[Array, "*batch m m"], Float[Array, "*batch"]]:
        """As `covariance`, always as a matrix."""
        cov, fault = self.covariance()
        return cov if self.dense else la.diagonal_matrix(cov), fault

    def weight(self, observed: Bool[Array, " m"], root: bool = False) -> Weight:
        """Invert the noise of one member's observed entries. It is masked first: a block of R⁻¹ is not that inverse."""
        noise = self.full(len(observed))
        if not self.dense:
            return noise._diagonal_weight(observed)
        if not self.shared:
            return noise._dense_weight(observed, root)
        once, seen = noise._dense_weight(jnp.ones(observed.shape, bool), root), la.fold(jnp.logical_or, observed)
        return lax.cond(
            la.everywhere((seen == all_entries(observed)) & (once.fault == 0)),
            lambda: Weight(*(None if x is None else jnp.where(seen, x, 0) for x in once)),  # pyright: ignore[reportArgumentType]
            lambda: noise._dense_weight(observed, root),
        )

    def _diagonal_weight(self, observed: Array) -> Weight:
        assert self.arrival is not None
        least = self.arrival.least ** (0.5 if self.kind == "std" else 1)
        usable = (self.value >= least) & (self.value <= 1 / least)
        var = la.patch(~usable, 1.0, self.value)
        var, kept = var * var if self.kind == "std" else var, _ones_where(observed, var.dtype)
        fault = flag(~all_entries(usable | ~(observed | (self.value != self.value))), Fault.BAD_VARIANCE)
        log_normaliser = la.pairwise_sum(kept * (-0.5 * (LOG_2PI + jnp.log(var))), -1)
        return Weight(None, kept * la.reciprocal(var), None, log_normaliser, jnp.zeros((), var.dtype), fault)

    def _dense_weight(self, observed: Array, root: bool) -> Weight:
        assert self.arrival is not None
        (matrix, fault), kept = self._matrix(), _ones_where(observed, self.value.dtype)
        missing, eps = la.diagonal_matrix(1 - kept), spacing(kept)
        whitener: Any = None
        if self.kind == "cov":
            inverse = la.invert(
                matrix * (kept[:, None] * kept[None]) + missing, *[jnp.zeros_like(kept)] * root, root=root
            )
            weight, logdet, relative = inverse.matrix, inverse.logdet, eps * inverse.condition
            whitener = None if inverse.root is None else inverse.root.T * kept[None]
            singular = ~(inverse.condition < self.arrival.most_condition(len(kept)))
            variances = la.diagonal(matrix)
        else:
            rows = jnp.concatenate([kept[:, None] * matrix, missing], 1)
            singular = ~all_entries(jnp.isfinite(la.factor_whitener(lax.stop_gradient(rows))), 2)
            whitener = la.factor_whitener(la.patch(singular, jnp.eye(*rows.shape, dtype=rows.dtype), rows)) * kept[None]
            weight, variances = la.mirrored(la.matmul(whitener.T, whitener)), la.dot(matrix, matrix)
            logdet = -2 * la.fold(jnp.add, jnp.log(la.diagonal(whitener) + (1 - kept)))
            relative = 2 * eps * jnp.sqrt(lax.stop_gradient(la.dot(variances, la.diagonal(weight))))
        weight = weight * (kept[:, None] * kept[None])
        in_range = ~observed | ((variances >= self.arrival.least) & (variances <= 1 / self.arrival.least))
        singular |= ~(relative <= VARIANCE_TOLERANCE)
        fault = worst(
            fault,
            flag(singular, Fault.SINGULAR_COVARIANCE if self.kind == "cov" else Fault.SINGULAR_FACTOR),
            flag(~singular & ~all_entries(in_range), Fault.BAD_VARIANCE),
        )
        log_normaliser = -0.5 * (la.fold(jnp.add, kept) * LOG_2PI + logdet)
        relative = jnp.where(singular, 0, lax.stop_gradient(relative))
        return Weight(weight, la.diagonal(weight), whitener if root else None, log_normaliser, relative, fault)
