"""The likelihood of a linear model's reading, and Bayes' rule with it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .._core import worst
from .affine import Affine, Linear
from .form import Form, add, fresh, move
from .noise import Weight
from .rounding import spacing
from .values import finite, observation


class Reading(NamedTuple):
    """y = Hx + noise, where the noise has the inverse W."""

    mean: Affine
    y: Float[Array, " m"]
    observed: Bool[Array, " m"]
    weight: Weight
    precision: Float[Array, "d d"]  # HᵀWH
    fault: Float[Array, ""]

    @staticmethod
    def of(model: Linear, y: Array) -> "Reading":
        assert model.noise is not None
        (mean, bad_model), (y, observed, bad_y), noise = model.mean.checked(), observation(y), model.noise
        weight = noise.weight(observed)

        def information(weight: Weight) -> Array:
            return la.mirrored(la.gram(mean.matrix, weight.times(mean.matrix)))

        if noise.shared:  # many readings of one model share its precision, unless some have gaps
            once = information(noise.weight(jnp.ones(y.shape, bool)))
            precision = lax.cond(la.everywhere(observed), lambda: once, lambda: information(weight))
        else:
            precision = information(weight)
        return Reading(mean, y, observed, weight, precision, worst(bad_model, bad_y, weight.fault))

    def about(self, anchor: Float[Array, " d"]) -> Form:
        """The likelihood: c = log normaliser − ½ rᵀWr and g = HᵀWr, with r the residual at the anchor."""
        weight, matrix, eps = self.weight, self.mean.matrix, spacing(anchor)
        residual = jnp.where(self.observed, self.y - self.mean(anchor), 0)
        weighted = weight.times(residual[:, None])
        misfit = la.pairwise_sum(residual * weighted[:, 0], 0)
        form = fresh(
            anchor, weight.log_normaliser - 0.5 * misfit, la.gram(matrix, weighted)[:, 0], self.precision, self.fault
        )

        # With correlated noise the terms behind Λ and the misfit can be much larger than their sums.
        size = 0.0 if weight.matrix is None else la.matvec((matrix * matrix).T, weight.diagonal)
        slip = 0.5 * eps * self.mean.size(anchor)
        rounding = form.rounding.adding(size=size, relative=weight.relative).shifted(
            la.dot(weight.diagonal * slip, slip)
        )
        error = eps * la.dot(weight.diagonal * residual, residual) + weight.relative + rounding.relative * misfit
        return form._replace(rounding=rounding.adding(scale=error))


def towards_mode(anchor: Array, gradient: Array, precision: Array) -> Array:
    """A Newton step, slightly damped so that flat directions stay put. Any anchor gives the same function."""
    anchor, gradient, precision = lax.stop_gradient((anchor, gradient, precision))
    entries = la.diagonal(precision)
    damping = jnp.where(entries > 0, spacing(anchor) ** (2 / 3) * entries, 1)
    return anchor + la.invert(precision + la.diagonal_matrix(damping), gradient).solution


def likelihood(model: Linear, y: Array, near: Array | None = None, anchor: Array | None = None) -> Form:
    """N(y; mean(x), noise), anchored at the best fit to y that is nearest to `near`."""
    reading = Reading.of(model, y)
    near, fault = finite(reading.mean.about if near is None else near)
    if anchor is None:
        anchor = towards_mode(near, reading.about(near).gradient, reading.precision)
    form = reading.about(anchor)
    return form._replace(fault=worst(form.fault, fault))


def update(prior: Form, model: Linear, y: Array, anchor: Array | None = None) -> tuple[Form, Array]:
    """The prior times the likelihood, and the fault of the latter.

    They add at the prior's anchor. But a vague prior's anchor may lie millions of deviations from the reading, and the
    evidence would then be a difference of huge terms, so in that case the anchor moves to the posterior's mode first.
    """
    reading = Reading.of(model, y)
    anchor = _near_posterior(prior, reading) if anchor is None else anchor
    return add(move(prior, anchor), reading.about(anchor)), reading.fault


def _near_posterior(prior: Form, reading: Reading) -> Array:
    there = reading.about(lax.stop_gradient(prior.anchor))
    near = reading.weight.log_normaliser - there.scale <= spacing(reading.y) ** -0.2 + len(reading.y)

    def moved() -> Array:
        mode = towards_mode(there.anchor, prior.gradient + there.gradient, prior.precision + there.precision)
        return jnp.where(near, there.anchor, mode)

    return lax.cond(la.everywhere(near), lambda: there.anchor, moved)
