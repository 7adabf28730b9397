"""What samples and mixtures share: log weights along a last axis, and the moments that they weigh."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _linalg as la
from .readout import SCALE_TOLERANCE, Logarithm
from .refusal import Fault, flag, worst

# The log of a zero weight. A finite stand-in keeps gradients clean.
NOTHING = -1e30


def log_weights_of(given: Array | None, count: int, dtype: jnp.dtype, name: str = "log_weights") -> tuple[Array, Array]:
    """Finite log weights (..., count), equal and summing to 1 by default, and their faults."""
    if given is None:
        return jnp.full(count, -math.log(count), dtype), jnp.zeros((), dtype)
    if given.shape[-1:] != (count,):
        raise ValueError(f"{name} must have shape (..., {count}), got {given.shape}.")
    bad = jnp.isnan(given) | (given == jnp.inf)
    return jnp.maximum(la.patch(bad, 0.0, given), NOTHING), flag(la.fold(jnp.logical_or, bad), Fault.NOT_FINITE, dtype)


def weighs(log_weights: Array) -> Bool[Array, "..."]:
    """Whether a weight is not zero."""
    return log_weights > 0.1 * NOTHING


def log_sum(log_weights: Array, terms: Logarithm) -> tuple[Logarithm, Array, Array]:
    """log Σ weight × term over the last axis, the log of each term's share in it, and the shares' fault.

    A term counts for its error only as far as it counts for the sum, and with a zero weight not at all. Shares
    are differences, so the spacing of a large sum excuses no error in them.
    """
    live = jnp.broadcast_to(weighs(log_weights), terms.value.shape)
    values, lost = la.two_sum(jnp.broadcast_to(log_weights, live.shape), terms.value)
    top = lax.stop_gradient(jnp.where(live, values, NOTHING).max(-1, keepdims=True))
    values = jnp.where(live, (values - top) + (lost + terms.tail), NOTHING)
    peak = lax.stop_gradient(values.max(-1, keepdims=True))
    rise = jnp.log(la.pairwise_sum(jnp.exp(values - peak), -1))
    shares = (values - peak) - rise[..., None]
    fault = worst(jnp.where(live, terms.fault, 0).max(-1), flag(~live.any(-1), Fault.NO_WEIGHT, values.dtype))
    total, tail = la.two_sum(top[..., 0], peak[..., 0] + rise)

    held, errors = lax.stop_gradient((shares, jnp.where(live, terms.error, 0)))
    first = (
        lax.broadcasted_iota(jnp.int32, live.shape, live.ndim - 1)
        == lax.argmax(held, live.ndim - 1, jnp.int32)[..., None]
    )
    slack = errors + jnp.where(first, errors, 0).sum(-1, keepdims=True)
    moved = jnp.where(first, 0, jnp.exp(held + slack) - jnp.exp(held)).sum(-1)
    total = Logarithm(total, jax.nn.logsumexp(held + errors, -1), fault, tail)
    return total, shares, worst(total.judged()[1], flag(moved > SCALE_TOLERANCE, Fault.ROUNDED_SCALE, moved.dtype))


class Moments(NamedTuple):
    """The mean is `anchor + offset`, kept apart so that the offset keeps its digits."""

    anchor: Float[Array, "*batch d"]
    offset: Float[Array, "*batch d"]
    cov: Float[Array, "*batch d d"]


def pool(weights: Float[Array, "*batch n"], anchors: Array, offsets: Array, covs: Array | None) -> Moments:
    """The overall moments of n parts, on the axis before the state's. The weights sum to 1."""
    anchor = lax.stop_gradient(jnp.take_along_axis(anchors, weights.argmax(-1)[..., None, None], -2))
    apart = (anchors - anchor) + offsets
    offset = la.pairwise_sum(weights[..., None] * apart, -2)
    apart -= offset[..., None, :]
    cov = la.symmetrise(la.gram(weights[..., None] * apart, apart))
    within = 0 if covs is None else la.pairwise_sum(weights[..., None, None] * covs, -3)
    return Moments(anchor[..., 0, :], offset, cov + within)


def choose(key: Array, shares: Float[Array, "*batch n"], shape: tuple[int, ...]) -> Array:
    """Positions drawn by log share, of shape `shape` + batch."""
    *batch, count = shares.shape
    rows = jnp.exp(lax.stop_gradient(shares)).reshape(math.prod(batch), count)
    drawn = jax.vmap(lambda key, p: jax.random.choice(key, count, shape, p=p), out_axes=-1)
    return drawn(jax.random.split(key, len(rows)), rows).reshape((*shape, *batch))


def chosen(x: Array, positions: Array, batch_rank: int) -> Array:
    """The parts of `x`, which is batch + (n, ...), at `positions`, which are shape + batch."""
    rest = x.ndim - batch_rank
    x = lax.broadcast_to_rank(x, positions.ndim + rest)
    return jnp.take_along_axis(x, positions.reshape(positions.shape + (1,) * rest), positions.ndim).squeeze(
        positions.ndim
    )
