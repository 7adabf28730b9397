"""Forms from moments, from readings of the state and from canonical parameters."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import _linalg as la
from .arrays import Data, Inputs, common_batch, require_dim
from .form import Form, fresh
from .noise import Noise, named_noise
from .refusal import Fault, flag, worst


def finite(x: Array, rank: int = 1) -> tuple[Array, Array]:
    """`x` with finite stand-ins, and a fault for each member that needed one."""
    bad = ~jnp.isfinite(x)
    any_bad = bad
    for _ in range(rank):
        any_bad = la.fold(jnp.logical_or, any_bad)
    return la.patch(bad, 0.0, x), flag(any_bad, Fault.NOT_FINITE, x.dtype)


def observation(y: Array) -> tuple[Array, Array, Array]:
    """`y` with zeros in its gaps, which entries were observed, and a fault for the infinite ones."""
    observed = ~jnp.isnan(y)
    y, fault = finite(jnp.where(observed, y, 0))
    return y, observed, fault


def centred(name: str, centre: Data, cov: Data, var: Data, std: Data, gaps: bool) -> Form:
    """The form of N(x; centre, noise). With `gaps`, NaN entries of the centre are left out."""
    noise = named_noise(cov, var, std)
    (kind,), inputs = noise, Inputs(**{name: centre}, **noise)
    return normal(inputs.vector(name), inputs.remainder(name), inputs.array(kind), name, kind, gaps)


@la.compiled(3, 4, 5)
def normal(centre: Array, remainder: Array | None, value: Array, name: str, kind: str, gaps: bool) -> Form:
    require_dim(name, centre.shape[-1])
    noise = Noise(value, kind).shaped(centre.shape[-1])
    common_batch(**{name: centre.shape[:-1], kind: noise.batch_shape})
    if gaps:
        centre, observed, fault = observation(centre)
    else:
        (centre, fault), observed = finite(centre), None
    weight = noise.weight(observed)
    precision = la.diagonal_matrix(weight.diagonal) if weight.matrix is None else weight.matrix
    slope, drop = jnp.zeros_like(centre), 0.0
    if remainder is not None:  # the digits that float32 could not hold live on in the slope
        slope = weight.times(remainder[..., None])[..., 0]
        drop = 0.5 * la.dot(slope, remainder)
    scale = weight.log_normaliser - drop
    return fresh(centre, scale, slope, precision, worst(fault, weight.fault), weight.diagonal, drop)


@la.compiled()
def canonical(info: Array, precision: Array) -> Form:
    dim = info.shape[-1]
    require_dim("info", dim)
    precision = precision.reshape(1, 1) if dim == 1 and not precision.ndim else precision
    if precision.shape[-2:] != (dim, dim):
        raise ValueError(f"precision must have shape (..., {dim}, {dim}) to match info, got {precision.shape}.")
    common_batch(info=info.shape[:-1], precision=precision.shape[:-2])
    (info, bad_info), (precision, bad_precision) = finite(info), finite(precision, 2)
    skewed = flag(la.asymmetric(lax.stop_gradient(precision)), Fault.ASYMMETRIC, info.dtype)
    fault = worst(bad_info, bad_precision, skewed)
    return fresh(jnp.zeros_like(info), jnp.zeros((), info.dtype), info, la.symmetrise(precision), fault)


@la.compiled(0, 1, 2)
def constant(dim: int, batch_shape: tuple[int, ...], dtype: jnp.dtype) -> Form:
    require_dim("dim", dim)
    zero, vector = jnp.zeros(batch_shape, dtype), jnp.zeros(dim, dtype)
    return fresh(vector, zero, vector, jnp.zeros((dim, dim), dtype), zero)
