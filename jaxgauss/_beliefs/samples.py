"""Weighted points: a grid or a particle set."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .. import _linalg as la
from .arrays import Data, Inputs, common_batch, require_dim, static_shape
from .belief import Belief
from .construct import finite
from .gaussian import Gaussian
from .mixture import Mixture, mixture_value
from .readout import Answer, Logarithm, value_at
from .refusal import answer, of_shape, poison, refuse, worst
from .weights import NOTHING, Moments, choose, chosen, log_sum, log_weights_of, pool, weighs


class Cloud(NamedTuple):
    points: Float[Array, "*batch n d"]
    remainder: Float[Array, "*batch n d"]  # what the dtype could not hold of the points
    shares: Float[Array, "*batch n"]  # the logs of weights that sum to 1
    scale: Float[Array, "*batch"]
    scale_tail: Float[Array, "*batch"]
    fault: Float[Array, "*batch"]


class Samples(Belief):
    """Σᵢ exp(log_weights[i]) δ(x − points[i]), for `points` (..., n, d) and `log_weights` (..., n).

    The weights default to 1/n. They need not sum to 1: their sum is the evidence. A log weight may be −inf.
    Multiplying by a Gaussian or a mixture is Bayes' rule on the points. Refused if a point is not finite, a log
    weight is NaN or +inf, or every weight is zero.

    >>> cells = jg.Samples(np.arange(4)[:, None]).reweight(np.log([0.6, 0.2, 0.6, 0.2]))
    >>> [round(w, 3) for w in cells.weights.tolist()], round(float(np.exp(cells.log_evidence)), 3)
    ([0.375, 0.125, 0.375, 0.125], 0.4)
    """

    _form: Cloud

    def __init__(self, points: Data, log_weights: Data = None) -> None:
        inputs = Inputs(points=points, **({} if log_weights is None else {"log_weights": log_weights}))
        logs = None if log_weights is None else (inputs.array("log_weights"), inputs.lost("log_weights"))
        cloud = _cloud(inputs.array("points"), inputs.lost("points"), *(logs or (None, None)))
        self._form = refuse("belief", cloud, cloud.fault)

    def _read(self, what: str, value: Array) -> Array:
        return refuse(what, *answer(value, of_shape(self._form.fault)))

    @property
    def dim(self) -> int:
        return self._form.points.shape[-1]

    @property
    def size(self) -> int:
        """The number of points."""
        return self._form.points.shape[-2]

    @property
    def points(self) -> Float[Array, "*batch n d"]:
        return self._read("points", self._form.points)

    @property
    def weights(self) -> Float[Array, "*batch n"]:
        """The weights, scaled to sum to 1."""
        return self._read("weights", jnp.exp(self._form.shares))

    @property
    def log_weights(self) -> Float[Array, "*batch n"]:
        """The log weights, scale included."""
        return jnp.where(weighs(self._form.shares), self._form.shares, -jnp.inf) + self.log_evidence[..., None]

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The log of the sum of the weights."""
        return refuse("log_evidence", *answer(self._form.scale + self._form.scale_tail, self._form.fault))

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        moments = cloud_moments(self._form)
        return self._read("mean", moments.anchor + moments.offset)

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        """The covariance of the weighted points themselves, with no correction for their number."""
        return self._read("cov", cloud_moments(self._form).cov)

    def entropy(self) -> Float[Array, "*batch"]:
        """−Σ w log w, in nats, of the weights scaled to sum to 1."""
        shares = self._form.shares
        return self._read("entropy", -la.pairwise_sum(jnp.exp(shares) * jnp.where(weighs(shares), shares, 0), -1))

    def effective_sample_size(self) -> Float[Array, "*batch"]:
        """1 / Σ w², of the weights scaled to sum to 1."""
        return self._read("effective_sample_size", 1 / la.pairwise_sum(jnp.exp(2 * self._form.shares), -1))

    def expectation(self, f: Callable[[Array], PyTree]) -> PyTree:
        """Σ w f(x), where `f` maps one point (d,) to any pytree of arrays. Points of zero weight are left out."""
        weights, points = self.weights, self._form.points
        heaviest = jnp.take_along_axis(points, weights.argmax(-1)[..., None, None], -2)
        for _ in range(weights.ndim):
            f = jax.vmap(f)

        def average(x: Array) -> Array:
            w = weights.reshape(weights.shape + (1,) * (x.ndim - weights.ndim))
            return la.pairwise_sum(w * x.astype(w.dtype), weights.ndim - 1)

        return jax.tree.map(average, f(jnp.where(weights[..., None] > 0, points, heaviest)))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Points drawn by weight, of shape `shape` + batch + (d,). No gradient reaches the weights."""
        return refuse("sample", *_sample(self._form, key, static_shape(shape)))

    def reweight(self, likelihood: "Gaussian | Mixture | Data") -> "Samples":
        """Bayes' rule, by a belief's value at each point or by log-likelihoods (..., n), which may be −inf."""
        if isinstance(likelihood, Gaussian | Mixture):
            cloud, fault = _reweight_by_belief(self._form, likelihood)
        else:
            inputs = Inputs(self.dtype, likelihood=likelihood)
            cloud, fault = _reweight_by_logs(self._form, inputs.array("likelihood"), inputs.lost("likelihood"))
        return self._of(refuse("reweight", cloud, of_shape(fault)))

    def __mul__(self, other: "Gaussian | Mixture") -> "Samples":
        return self.reweight(other) if isinstance(other, Gaussian | Mixture) else NotImplemented

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return self._describe("size", "dim")


def _reweight(cloud: Cloud, factors: Logarithm) -> tuple[Cloud, Array]:
    batch = common_batch(samples=cloud.fault.shape, likelihood=factors.value.shape[:-1])
    dtype, rank = factors.value.dtype, cloud.fault.ndim
    cloud = jax.tree.map(lambda x: la.broadcast_batch(x, batch, x.ndim - rank).astype(dtype), cloud)
    factors = Logarithm(*(jnp.broadcast_to(x, cloud.shares.shape) for x in factors))
    # A zero likelihood is a zero weight, not a very small value.
    total, shares, fault = log_sum(jnp.where(weighs(factors.value), cloud.shares, NOTHING), factors)
    scale, tail = la.two_sum(cloud.scale, cloud.scale_tail + total.value)
    return cloud._replace(shares=shares, scale=scale, scale_tail=tail, fault=worst(cloud.fault, fault)), fault


@la.compiled()
def _reweight_by_logs(cloud: Cloud, given: Array, lost: Array | None) -> tuple[Cloud, Array]:
    logs, fault = log_weights_of(given, cloud.shares.shape[-1], given.dtype, "log-likelihoods")
    return _reweight(cloud, _exact(logs, lost, fault))


def _exact(logs: Array, lost: Array | None, fault: Array) -> Logarithm:
    return Logarithm(logs, jnp.zeros_like(logs), fault[..., None], jnp.zeros_like(logs) if lost is None else lost)


@la.compiled()
def _reweight_by_belief(cloud: Cloud, belief: Any) -> tuple[Cloud, Array]:
    dtype = np.result_type(cloud.scale.dtype, belief.dtype)
    points, remainder, form = cloud.points.astype(dtype), cloud.remainder.astype(dtype), belief[..., None]._form
    return _reweight(cloud, (value_at if isinstance(belief, Gaussian) else mixture_value)(form, points, remainder))


@la.compiled()
def _cloud(points: Array, lost: Array | None, log_weights: Array | None, logs_lost: Array | None) -> Cloud:
    if points.ndim < 2 or not points.shape[-2]:
        raise ValueError(
            f"points must have shape (..., n, d), got {points.shape}. Write n scalars as points[..., None]."
        )
    require_dim("points", points.shape[-1])
    points, fault = finite(points, 2)
    zero, shares = jnp.zeros_like(fault), jnp.zeros_like(points[..., 0])
    cloud = Cloud(points, jnp.zeros_like(points) if lost is None else lost, shares, zero, zero, fault)
    logs, fault = log_weights_of(log_weights, points.shape[-2], points.dtype)
    return _reweight(cloud, _exact(logs, logs_lost, fault))[0]


@la.compiled()
def cloud_moments(cloud: Cloud) -> Moments:
    return pool(jnp.exp(cloud.shares), cloud.points, cloud.remainder, None)


@la.compiled(2)
def _sample(cloud: Cloud, key: Array, shape: tuple[int, ...]) -> Answer:
    fault = of_shape(cloud.fault)
    return chosen(poison(cloud.points, fault), choose(key, cloud.shares, shape), fault.ndim), fault
