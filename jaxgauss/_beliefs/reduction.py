"""Approximating a belief by fewer Gaussians with the same moments."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .. import _linalg as la
from .belief import form_of
from .construct import normal
from .dirac import Dirac
from .form import Form, rescale
from .gaussian import Gaussian, wrap
from .mixture import Blend, Mixture, parts_of
from .refusal import BeliefError, Fault, of_shape, refuse, worst
from .samples import Cloud, Samples, cloud_moments
from .weights import NOTHING, Moments, pool, weighs

MAX_TO_REDUCE = 2048


def moment_match(belief: Samples | Mixture | Gaussian) -> Gaussian:
    """The Gaussian with the belief's mean, covariance and evidence. A Gaussian is returned as it is.

    Refused if the covariance is singular, as for a point mass or too few samples, or a component is improper.

    >>> jg.moment_match(jg.Samples([[1.0], [5.0]]))
    Gaussian(mean=[3], std=[2], log_evidence=...)
    """
    if isinstance(belief, Gaussian):
        return belief
    if isinstance(belief, Dirac):
        raise BeliefError("moment_match refused: a point mass has infinite precision. Give it noise with measurement.")
    if not isinstance(belief, Samples | Mixture):
        raise TypeError(f"belief must be Samples, a Mixture or a Gaussian, got {type(belief).__name__}.")
    form = _match(belief._form)
    return wrap(refuse("moment_match", form, of_shape(form.fault)))


def _gaussian(moments: Moments) -> Form:
    mean, rest = la.two_sum(moments.anchor, moments.offset)
    form = normal(mean, rest, moments.cov, "mean", "cov", False)
    return form._replace(fault=jnp.where(form.fault == 0, form.fault, int(Fault.INFINITE_PRECISION)))


@la.compiled()
def _match(source: Cloud | Blend) -> Form:
    if isinstance(source, Cloud):
        moments, scale, fault = cloud_moments(source), source.scale + source.scale_tail, source.fault
    else:
        parts = parts_of(source)
        moments, scale, fault = parts.pooled(), parts.total.value, parts.fault
    form = rescale(_gaussian(moments), scale, fault)
    return form._replace(fault=jnp.where(of_shape(fault) != 0, fault, form.fault))  # the earlier cause stands


def reduce_mixture(mixture: Mixture, max_components: int) -> Mixture:
    """Merge components until at most `max_components` are left, keeping the mean, covariance and evidence.

    Each merge is of the pair with the least cost ½ ((wᵢ + wⱼ) log det Σᵢⱼ − wᵢ log det Σᵢ − wⱼ log det Σⱼ), Runnalls'
    bound on the KL divergence that it adds. Gradients treat the choice of pairs as fixed. It takes at most 2,048
    components, and is refused if one is improper.

    >>> three = jg.Mixture(jg.Gaussian.from_moments([[0.0], [9.0], [1.0]], var=1.0))
    >>> np.round(jg.reduce_mixture(three, 2).components.mean, 3).tolist()
    [[0.5], [9.0]]
    """
    blend, target = form_of("mixture", mixture, Mixture), operator.index(max_components)
    if target < 1:
        raise ValueError(f"max_components must be at least 1, got {target}.")
    if mixture.size <= target:
        return mixture
    if mixture.size > MAX_TO_REDUCE:
        raise ValueError(
            f"reduce_mixture takes at most {MAX_TO_REDUCE} components, got {mixture.size}. Reduce after each product."
        )
    reduced = _reduce(blend, target)
    return Mixture._of(refuse("reduce_mixture", reduced, reduced.fault))


@la.compiled(1)
def _reduce(blend: Blend, target: int) -> Blend:
    parts = parts_of(blend)
    anchors, offsets, covs = parts.moments
    means = (anchors - parts.pooled().anchor[..., None, :]) + offsets
    find = jnp.vectorize(partial(_groups, target=target), signature="(k),(k,d),(k,d,d)->(m,k)")
    members = find(*lax.stop_gradient((jnp.exp(parts.shares), means, covs)))

    # Merging is associative, so each group's moments come straight from its members, differentiably.
    shares = jnp.where(members, parts.shares[..., None, :], 100 * NOTHING)
    logs = jax.nn.logsumexp(shares, -1)
    each = (
        jnp.broadcast_to(jnp.expand_dims(x, -1 - rank), members.shape + x.shape[x.ndim - rank + 1 :])
        for x, rank in ((anchors, 2), (offsets, 2), (covs, 3))
    )
    form = _gaussian(pool(jax.nn.softmax(shares, -1), *each))
    fault = worst(parts.fault, jnp.where(weighs(logs), form.fault, 0).max(-1))
    fault = jnp.where(parts.fault != 0, parts.fault, fault)
    return Blend(rescale(form, jnp.broadcast_to(parts.total.value[..., None], logs.shape), form.fault), logs, fault)


def _groups(
    weights: Float[Array, " k"], means: Float[Array, "k d"], covs: Float[Array, "k d d"], target: int
) -> Int[Array, "m k"]:
    """Which components end in each group. A merge changes one row of the table of costs."""
    count = len(weights)
    position = jnp.arange(count)

    def merged(i: Array, weights: Array, means: Array, covs: Array) -> tuple[Array, Array, Array]:
        """Component i merged with each component."""
        total = weights[i] + weights
        part = jnp.where(total > 0, weights / jnp.where(total > 0, total, 1), 0.5)[:, None]
        gap, square = means - means[i][None], part[..., None]
        cov = (1 - square) * (covs[i][None] + square * gap[..., None] * gap[:, None]) + square * covs
        return total, means[i][None] + part * gap, cov

    def costs(i: Array, logdets: Array, *state: Array) -> tuple[Array, Array]:
        """The cost of merging i with each, and i's own log-determinant, which is that of i merged with itself."""
        (total, _, cov), weights = merged(i, *state), state[0]
        inverse = la.invert(cov)
        cost = total * inverse.logdet - weights[i] * inverse.logdet[i] - weights * logdets
        usable = jnp.isfinite(inverse.condition + cost) | (total == 0)
        return jnp.where(usable, cost, jnp.finfo(cost.dtype).max), inverse.logdet[i]

    def merge(_: Array, carry: tuple) -> tuple:
        table, owner, logdets, state = carry
        alive = owner == position
        open_pairs = alive[:, None] & alive[None] & (position[:, None] < position[None])
        i, j = jnp.divmod(jnp.where(open_pairs, table, jnp.inf).argmin(), count)
        state = tuple(old.at[i].set(new[j]) for old, new in zip(state, merged(i, *state), strict=True))
        row, own = costs(i, logdets, *state)
        return table.at[i].set(row).at[:, i].set(row), jnp.where(owner == j, i, owner), logdets.at[i].set(own), state

    state, logdets = (weights, means, covs), la.invert(covs).logdet
    table = lax.map(lambda i: costs(i, logdets, *state)[0], position)
    owner = lax.fori_loop(0, count - target, merge, (table, position, logdets, state))[1]
    return jnp.nonzero(owner == position, size=target)[0][:, None] == owner[None]
