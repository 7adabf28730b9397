"""Exact inference on Gaussian potentials."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _kernels as la
from .._beliefs import LOG_2PI, Form, Logarithm
from .._core import flag, worst
from . import elimination, joint
from .elimination import Eliminated
from .faults import GraphFault
from .plan import Plan
from .sparse import Blocks, by_dimension, collect
from .structure import Structure


class Elimination(NamedTuple):
    """What the marginals are computed from."""

    blocks: Blocks
    gradient: Array
    eliminated: Eliminated
    mode: joint.Mode
    evidence: Logarithm

    @property
    def weakest(self) -> Array:
        return self.mode.weakest

    def _beliefs(self, cov: Array, part: Float[Array, "n d 3"]) -> Form:
        (anchor, step, mean_error), inverse = jnp.moveaxis(part, -1, 0), la.invert(cov).matrix
        return joint.marginal(
            anchor, la.matvec(inverse, step), inverse, mean_error, self.mode.variance_error, self.evidence
        )

    def _means(self, structure: Structure, plan: Plan) -> Float[Array, "N 3"]:
        step = elimination.solution(structure, plan, *self[:3], self.mode.step)
        return jnp.stack([self.mode.anchor, step, self.mode.mean_error], -1)

    def marginals(self, structure: Structure, plan: Plan) -> dict[int, Form]:
        covs = elimination.covariances(plan, self.blocks, self.eliminated)[1]
        return jax.tree.map(self._beliefs, covs, by_dimension(structure, self._means(structure, plan)))

    def together(self, structure: Structure, plan: Plan, coordinates: Array) -> Form:
        """The marginal over some coordinates, by a solve for each."""
        units = jax.nn.one_hot(coordinates, structure.size, dtype=self.gradient.dtype).T
        cov = la.symmetrise(elimination.solve(structure, plan, self.blocks, self.eliminated, units)[coordinates])
        return jax.tree.map(lambda x: x[0], self._beliefs(cov[None], self._means(structure, plan)[coordinates][None]))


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
    """`fault` is one that the caller found, in the dtype of the answers."""
    return la.wide(partial(_infer, structure, plan), forms, fault)


def _infer(structure: Structure, plan: Plan, forms: list[Form], fault: Array) -> Elimination:
    """An under-constrained graph outranks all faults but bad input."""
    blocks, (start, size) = [form.precision for form in forms], joint.first_guess(structure, forms)
    eliminated, definite = _eliminate_anyway(plan, lax.stop_gradient(blocks), size)
    early, late = jnp.asarray(plan.crowding, size.dtype)
    size = early * size + (late - 1) * jnp.abs(eliminated.diagonal)
    mode = joint.find_mode(structure, forms, start, size, lambda x: (elimination.substitute(plan, eliminated, x), True))
    forms = joint.about(structure, forms, mode.anchor)
    gradient = collect(structure, [form.gradient for form in forms])
    volume = (
        elimination.log_volume(structure, plan, blocks, gradient, eliminated, mode.step) + 0.5 * len(size) * LOG_2PI
    )
    given = joint.input_fault(forms)
    weak = worst(joint.weakness(mode), flag(~definite, GraphFault.UNDER_CONSTRAINED, size.dtype))
    dtype, fault = fault.dtype, jnp.where(given != 0, given, jnp.where(weak != 0, weak, fault.astype(size.dtype)))
    return Elimination(blocks, gradient, eliminated, mode, joint.evidence(forms, volume, mode, fault, dtype))
