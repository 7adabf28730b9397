"""Belief propagation to a fixed point, its derivatives there, and the Bethe free energy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array

from .. import _linalg as la
from .._beliefs import readout
from .._beliefs.compare import separation
from .._beliefs.form import Form
from .._beliefs.readout import Logarithm
from .._beliefs.refusal import Fault, flag, of_shape, worst
from .._laplace.upgrade import at_root
from . import joint
from .messages import Message, Network, at_edges, edges_of
from .sparse import by_dimension, joined, times
from .structure import Structure


class Messages(NamedTuple):
    anchor: Array
    values: list[Message]


class Propagation(NamedTuple):
    forms: dict[int, Form]
    evidence: Logarithm  # Bethe's estimate
    messages: Messages
    weakest: Array

    def marginals(self, *_: Any) -> dict[int, Form]:
        return self.forms


def _largest(tree: Any) -> Array:
    return jnp.stack([jnp.abs(x).max() for x in jax.tree.leaves(tree)]).max()


def _bare(forms: list[Form]) -> list[Message]:
    return [Message(form.slope, form.precision) for form in forms]


class FixedPoint(eqx.Module):
    """The equation messages − sweep(messages) = 0, for `at_root`."""

    network: Network
    damping: Array
    tolerance: Array
    max_steps: Array

    def _damped(self, new: Any, old: Any) -> Any:
        return jax.tree.map(lambda new, old: (1 - self.damping) * new + self.damping * old, new, old)

    def iterate(self, messages: list[Message]) -> tuple[list[Message], Array, Array]:
        """The last messages, the sweeps taken, and a fault."""
        gather, zero = self.network.gathering(), jnp.zeros_like(self.damping)

        def sweep(carry: tuple) -> tuple:
            messages, steps, _, _ = carry
            sent, changes = self.network.sweep(messages, gather(messages)), []
            for new, old in zip(sent, messages, strict=True):
                change = separation(new, new._replace(slope=old.slope, precision=old.precision), jnp.abs(new.slope))
                changes.append(jnp.where(new.rounding.level < 0.1 * jnp.finfo(zero.dtype).max, change, jnp.inf))
            failed = _largest([new.fault for new in sent]) != 0
            return self._damped(_bare(sent), messages), steps + 1, _largest(changes), failed

        def running(carry: tuple) -> Array:
            return (carry[1] < self.max_steps) & (carry[2] > self.tolerance) & (carry[2] < jnp.inf)

        if not messages:
            return messages, jnp.int32(0), zero
        end, steps, change, failed = lax.while_loop(running, sweep, (messages, jnp.int32(0), zero + 1e30, zero > 0))
        limit = flag(change > self.tolerance, Fault.SWEEP_LIMIT, zero.dtype)
        return end, steps, jnp.where(~(change < jnp.inf) | (failed & (limit == 0)), int(Fault.DIVERGED), limit)

    def gradient(self, messages: list[Message]) -> list[Message]:
        sent = self.network.sweep(messages, self.network.gathering()(messages))
        return jax.tree.map(jnp.subtract, messages, _bare(sent))

    def response(self, messages: list[Message], push: list[Message]) -> list[Message]:
        """Solve the linearised equation by the same damped sweeps, in the beliefs' own units."""
        beliefs, units = lax.stop_gradient(self.network.gathering()(messages)), []
        for edges in edges_of(self.network.structure):
            size = jnp.abs(la.diagonal(at_edges(edges, beliefs).precision))
            root = jnp.sqrt(jnp.where(size > 0, size, 1))
            units.append(Message(root, root[..., None] * root[..., None, :]))
        _, linear = jax.linearize(self.gradient, messages)

        def scaled(x: Any) -> Any:
            return jax.tree.map(jnp.divide, linear(jax.tree.map(jnp.multiply, x, units)), units)

        def solve(apply: Callable[[Any], Any], b: Any) -> Any:
            tolerance = jnp.maximum(self.tolerance, 64 * jnp.finfo(self.tolerance.dtype).eps)

            def sweep(carry: tuple) -> tuple:
                x, steps, _ = carry
                rest = jax.tree.map(jnp.subtract, b, apply(x))
                x = self._damped(jax.tree.map(jnp.add, x, rest), x)
                return x, steps + 1, _largest(rest) > tolerance * _largest(x)

            start = b, jnp.int32(0), jnp.array(True)
            x, _, open_ = lax.while_loop(lambda c: c[2] & (c[1] < self.max_steps), sweep, start)
            return jax.tree.map(lambda x: jnp.where(open_, jnp.nan, x), x)

        found = lax.custom_linear_solve(scaled, jax.tree.map(jnp.divide, push, units), solve, solve)
        return jax.tree.map(jnp.multiply, found, units)


@jax.custom_jvp
def _bethe_volume(network: Network, messages: list[Message]) -> Array:
    """The factors' log volumes, less each variable's for every factor beyond its first. Unary ones do not count."""

    def volumes(part: Message | Form) -> Array:
        return readout.log_volume(la.invert(part.precision, part.slope), part.slope.shape[-1])

    beliefs = network.gathering()(messages)
    own = {dim: volumes(belief) for dim, belief in beliefs.items()}
    shared = [-at_edges(edges, own) for edges in edges_of(network.structure)]
    return joint.total([*own.values(), *shared, *map(volumes, network.with_cavities(messages, beliefs).values())])


@_bethe_volume.defjvp
def _bethe_volume_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """It is stationary in the messages at a fixed point."""
    _, slope = jax.jvp(lambda network: _bethe_volume.fun(network, primals[1]), primals[:1], tangents[:1])
    return _bethe_volume(*primals), slope


def _conjugate_gradients(
    structure: Structure, forms: list[Form], size: Array, covs: dict[int, Array], steps: Array, x: Array
) -> Array:
    """Λ⁻¹x, roughly. The tolerance is low enough to notice one weak direction among all."""
    blocks, root = [form.precision for form in forms], jnp.sqrt(size)[:, None]

    def apply(x: Array) -> Array:
        return times(structure, blocks, x / root) / root

    def precondition(x: Array) -> Array:
        return root * joined(structure, jax.tree.map(la.matmul, covs, by_dimension(structure, root * x)))

    length = jnp.sqrt(((x / root) ** 2).sum(0, keepdims=True))
    length, tolerance = jnp.where(length > 0, length, 1), 0.01 / np.sqrt(len(size)).item()
    return cg(apply, x / root / length, tol=tolerance, maxiter=steps, M=precondition)[0] * length / root  # pyright: ignore[reportArgumentType]


@partial(jax.jit, static_argnums=(0, 6))
def propagate(
    structure: Structure,
    forms: list[Form],
    start: Messages | None,
    damping: Array,
    tolerance: Array,
    max_steps: Array,
    lenient: bool,
) -> tuple[Propagation, Array, Array]:
    """The result, whether it converged, and the sweeps taken."""
    (anchor, size), all_edges = joint.first_guess(structure, forms), edges_of(structure)
    given = lax.stop_gradient(worst(*(of_shape(form.fault).max() for form in forms)))
    given = worst(given, flag(~((damping >= 0) & (damping < 1)), Fault.BAD_DAMPING, size.dtype))
    sound = [form._replace(fault=jnp.zeros_like(form.fault)) for form in forms]
    network = Network(joint.about(structure, sound, anchor), structure)

    def moved(messages: list[Message], step: Array) -> list[Message]:
        steps = by_dimension(structure, step)
        return [message.moved(at_edges(edges, steps)) for message, edges in zip(messages, all_edges, strict=True)]

    first = [network.flat(edges.ids.shape, edges.dim) for edges in all_edges]
    if start is not None:
        start = jax.tree.map(lambda x: x.astype(size.dtype), start)
        first = moved(start.values, anchor - start.anchor)  # pyright: ignore[reportOptionalMemberAccess]
    problem = FixedPoint(network, *lax.stop_gradient((damping, tolerance)), jnp.where(given == 0, max_steps, 0))
    last, steps, fault = lax.stop_gradient(problem).iterate(lax.stop_gradient(first))
    last = jax.tree.map(lambda x: jnp.where(fault == int(Fault.DIVERGED), 0, x), last)
    converged = (fault == 0) & (given == 0)
    messages = at_root(problem, last) if last else last
    beliefs = network.gathering()(messages)

    # The sweeps can stall short of the means along a weak direction, and on loops their variances hide it.
    # So the joint itself has the last word on the means, and says whether it is proper.
    solved = {dim: la.invert(belief.precision, belief.slope) for dim, belief in lax.stop_gradient(beliefs).items()}
    guess = la.settled(anchor + joined(structure, {dim: own.solution for dim, own in solved.items()}))
    covs = {dim: own.matrix for dim, own in solved.items()}
    improper = joined(structure, {dim: own.condition[:, None] + own.solution for dim, own in solved.items()}) == jnp.inf
    rounds = jnp.where(converged & ~improper.any(), min(4 * len(size) + 20, 20_000), 0)
    solver = partial(_conjugate_gradients, structure, lax.stop_gradient(forms), size, covs, rounds)
    mode = joint.find_mode(structure, forms, guess, size, solver)
    mode = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), mode)
    fault = jnp.where(converged, joint.weakness(mode), jnp.where(lenient & (fault != int(Fault.DIVERGED)), 0, fault))
    fault = jnp.where(given != 0, given, fault)

    there, near = joint.about(structure, forms, mode.anchor), moved(messages, mode.anchor - anchor)
    evidence = joint.evidence(there, _bethe_volume(Network(there, structure), near), mode, fault)
    evidence = evidence._replace(fault=worst(evidence.fault, flag(improper.any(), Fault.INFINITE_SCALE, size.dtype)))

    def marginal(belief: Message, parts: Array) -> Form:
        point, shift, step, blur = jnp.moveaxis(parts, -1, 0)
        slope = la.patch(converged, la.matvec(belief.precision, step), belief.moved(shift).slope)
        return joint.marginal(point, slope, belief.precision, blur, mode.variance_error, evidence)

    parts = by_dimension(structure, jnp.stack([mode.anchor, mode.anchor - anchor, mode.step, mode.blur], -1))
    weakest = jnp.where(improper.any(), jnp.argmax(improper).astype(jnp.int32), mode.weakest)
    found = {dim: marginal(beliefs[dim], parts[dim]) for dim in parts}
    return Propagation(found, evidence, Messages(anchor, last), weakest), converged, steps
