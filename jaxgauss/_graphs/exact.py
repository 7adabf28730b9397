"""Exact inference on Gaussian potentials."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import _linalg as la
from .._beliefs.form import Form
from .._beliefs.noise import LOG_2PI
from .._beliefs.readout import Logarithm
from .._beliefs.refusal import Fault, flag, of_shape, worst
from . import elimination, joint
from .elimination import Eliminated
from .plan import Plan
from .sparse import Blocks, by_dimension, collect
from .structure import Structure


class Elimination(NamedTuple):
    """What the marginals are computed from."""

    blocks: Blocks
    slope: Array
    eliminated: Eliminated
    mode: joint.Mode
    evidence: Logarithm

    def marginals(self, structure: Structure, plan: Plan) -> dict[int, Form]:
        step = elimination.solution(structure, plan, *self[:3], self.mode.step)
        covs = elimination.covariances(plan, self.blocks, self.eliminated)[1]
        parts = by_dimension(structure, jnp.stack([self.mode.anchor, self.mode.blur], -1))

        def of(cov: Array, step: Array, part: Array) -> Form:
            precision = la.invert(cov).matrix
            slope = la.matvec(precision, step)
            return joint.marginal(part[..., 0], slope, precision, part[..., 1], self.mode.variance_error, self.evidence)

        return jax.tree.map(of, covs, by_dimension(structure, step), parts)


def _eliminate_anyway(plan: Plan, blocks: Blocks, size: Array) -> tuple[Eliminated, Array]:
    """The factors, and whether they are the precision's own.

    If it is not definite, a growing diagonal is added, only so that the refusal can name a variable.
    """
    least = 16 * float(jnp.finfo(size.dtype).eps)

    def attempt(carry: tuple[Array, Eliminated]) -> tuple[Array, Eliminated]:
        return jnp.maximum(16 * carry[0], least), elimination.eliminate(plan, blocks, carry[0] * size)

    types = jax.eval_shape(partial(elimination.eliminate, plan), blocks, size)
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)
    damping, found = lax.while_loop(lambda c: ~c[1].definite & (c[0] < 1e3), attempt, (jnp.zeros_like(size[0]), blank))
    return found, damping == least


def infer(structure: Structure, plan: Plan, forms: list[Form], fault: Array) -> Elimination:
    """`fault` is one that the caller found; an under-constrained graph outranks all but bad input."""
    blocks, (start, size) = [form.precision for form in forms], joint.first_guess(structure, forms)
    eliminated, definite = _eliminate_anyway(plan, lax.stop_gradient(blocks), size)
    early, late = jnp.asarray(plan.crowding, size.dtype)
    size = early * size + (late - 1) * jnp.abs(eliminated.diagonal)
    mode = joint.find_mode(structure, forms, start, size, lambda x: (elimination.substitute(plan, eliminated, x), True))
    forms = joint.about(structure, forms, mode.anchor)
    slope = collect(structure, [form.slope for form in forms])
    volume = elimination.log_volume(structure, plan, blocks, slope, eliminated, mode.step) + 0.5 * len(size) * LOG_2PI
    given = lax.stop_gradient(worst(*(of_shape(form.fault).max() for form in forms)))
    weak = worst(joint.weakness(mode), flag(~definite, Fault.UNDER_CONSTRAINED, size.dtype))
    fault = jnp.where(given != 0, given, jnp.where(weak != 0, weak, fault))
    return Elimination(blocks, slope, eliminated, mode, joint.evidence(forms, volume, mode, fault))
