"""Belief propagation to a fixed point, its derivatives there, and the Bethe free energy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import _kernels as la
from .._beliefs import Fault, Form, Logarithm, readout, separation
from .._core import flag, with_implicit_derivative, worst
from . import joint
from .conjugate import Equations
from .faults import GraphFault
from .messages import Message, Network, at_edges, edges_of
from .sparse import by_dimension, collect, joined, spread
from .structure import Structure

MAX_SWEEPS = 10_000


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
    return [Message(form.gradient, form.precision) for form in forms]


def _level(precisions: list[Array]) -> list[Message]:
    return [Message(jnp.zeros_like(precision[..., 0]), precision) for precision in precisions]


def _long_enough(structure: Structure) -> int:
    return 2 * MAX_SWEEPS + 4 * structure.size


class FixedPoint(eqx.Module):
    """The sweeps, and the equation that the messages' precisions then satisfy, free of their gradients."""

    network: Network
    damping: Array

    def _damped(self, new: Any, old: Any) -> Any:
        return jax.tree.map(lambda new, old: (1 - self.damping) * new + self.damping * old, new, old)

    def iterate(
        self, messages: list[Message], tolerance: Array, max_steps: Array
    ) -> tuple[list[Message], Array, Array]:
        """The last messages, the sweeps taken, and a fault."""
        gather, zero = self.network.gathering(), jnp.zeros_like(self.damping)

        def sweep(carry: tuple) -> tuple:
            messages, steps, _, _ = carry
            sent, changes = self.network.sweep(messages, gather(messages)), []
            for new, old in zip(sent, messages, strict=True):
                change = separation(
                    new, new._replace(gradient=old.gradient, precision=old.precision), jnp.abs(new.gradient)
                )
                changes.append(jnp.where(new.rounding.scale < 1e-9 * jnp.finfo(zero.dtype).max, change, jnp.inf))
            failed = _largest([new.fault for new in sent]) != 0
            return self._damped(_bare(sent), messages), steps + 1, _largest(changes), failed

        def running(carry: tuple) -> Array:
            return (carry[1] < max_steps) & (carry[2] > tolerance) & (carry[2] < jnp.inf)

        if not messages:
            return messages, jnp.int32(0), zero
        end, steps, change, failed = lax.while_loop(running, sweep, (messages, jnp.int32(0), zero + 1e30, zero > 0))
        limit = flag(change > tolerance, GraphFault.SWEEP_LIMIT, zero.dtype)
        return end, steps, jnp.where(~(change < jnp.inf) | (failed & (limit == 0)), int(GraphFault.DIVERGED), limit)

    def residual(self, precisions: list[Array]) -> list[Array]:
        messages = _level(precisions)
        sent = self.network.sweep(messages, self.network.gathering()(messages))
        return [old - new.precision for old, new in zip(precisions, sent, strict=True)]

    def solve(self, precisions: list[Array], change: list[Array]) -> list[Array]:
        """Solve the linearised equation by the same damped sweeps, in the beliefs' own units."""
        beliefs, units = lax.stop_gradient(self.network.gathering()(_level(precisions))), []
        for edges in edges_of(self.network.structure):
            size = jnp.abs(la.diagonal(at_edges(edges, beliefs).precision))
            root = jnp.sqrt(jnp.where(size > 0, size, 1))
            units.append(root[..., None] * root[..., None, :])
        _, linear = jax.linearize(self.residual, precisions)
        tolerance, limit = jnp.finfo(self.damping.dtype).eps ** 0.7, _long_enough(self.network.structure)

        def scaled(x: Any) -> Any:
            return jax.tree.map(jnp.divide, linear(jax.tree.map(jnp.multiply, x, units)), units)

        def solve(apply: Callable[[Any], Any], b: Any) -> Any:
            def sweep(carry: tuple) -> tuple:
                x, steps, _ = carry
                rest = jax.tree.map(jnp.subtract, b, apply(x))
                x = self._damped(jax.tree.map(jnp.add, x, rest), x)
                return x, steps + 1, _largest(rest) > tolerance * _largest(x)

            x, _, open_ = lax.while_loop(lambda c: c[2] & (c[1] < limit), sweep, (b, jnp.int32(0), jnp.array(True)))
            return jax.tree.map(lambda x: jnp.where(open_, jnp.nan, x), x)

        found = lax.custom_linear_solve(scaled, jax.tree.map(jnp.divide, change, units), solve, solve)
        return jax.tree.map(jnp.multiply, found, units)


@jax.custom_jvp
def _bethe_volume(network: Network, precisions: list[Array], step: Array) -> Array:
    """The rise over a step to the mode, and Bethe's estimate of the log volume there.

    That is the factors' log volumes, less each variable's for every factor beyond its first. Unary ones do not count.
    """

    def volumes(part: Message | Form) -> Array:
        return readout.log_volume(la.invert(part.precision), part.gradient.shape[-1])

    messages = _level(precisions)
    beliefs = network.gathering()(messages)
    own = {dim: volumes(belief) for dim, belief in beliefs.items()}
    shared = [-at_edges(edges, own) for edges in edges_of(network.structure)]
    parts = zip(network.forms, spread(network.structure, step), strict=True)
    rises = [la.dot(form.gradient - 0.5 * la.matvec(form.precision, x), x) for form, x in parts]
    return joint.total(
        [*rises, *own.values(), *shared, *map(volumes, network.with_cavities(messages, beliefs).values())]
    )


@_bethe_volume.defjvp
def _bethe_volume_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """It is stationary in the messages and in the step."""
    _, tangent = jax.jvp(lambda network: _bethe_volume.fun(network, *primals[1:]), primals[:1], tangents[:1])
    return _bethe_volume(*primals), tangent


@la.compiled_wide(0, 1)
def propagate(structure: Structure, lenient: bool, *args: Any) -> tuple[Propagation, Array, Array]:
    return la.wide(partial(_propagate, structure, lenient), *args)


def _propagate(
    structure: Structure,
    lenient: bool,
    forms: list,
    start: Messages | None,
    damping: Array,
    tolerance: Array,
    max_steps: Array,
) -> tuple[Propagation, Array, Array]:
    """The result, whether it converged, and the sweeps taken."""
    (anchor, size), all_edges = joint.first_guess(structure, forms), edges_of(structure)
    dtype, given = damping.dtype, joint.input_fault(forms)
    damping, tolerance = damping.astype(size.dtype), tolerance.astype(size.dtype)
    given = worst(given, flag(~((damping >= 0) & (damping < 1)), GraphFault.BAD_DAMPING, size.dtype))
    sound = [form._replace(fault=jnp.zeros_like(form.fault)) for form in forms]
    network = Network(joint.about(structure, sound, anchor), structure)
    first = [network.flat(edges.ids.shape, edges.dim) for edges in all_edges]
    if start is not None:
        start = jax.tree.map(lambda x: x.astype(size.dtype), start)
        steps = by_dimension(structure, anchor - start.anchor)  # pyright: ignore[reportOptionalMemberAccess]
        first = [old.moved(at_edges(edges, steps)) for old, edges in zip(start.values, all_edges, strict=True)]  # pyright: ignore[reportOptionalMemberAccess]
    problem, limit = FixedPoint(network, lax.stop_gradient(damping)), jnp.where(given == 0, max_steps, 0)
    last, steps, fault = FixedPoint.iterate(*lax.stop_gradient((problem, first, tolerance)), limit)
    last = jax.tree.map(lambda x: jnp.where(fault == int(GraphFault.DIVERGED), 0, x), last)
    precisions = with_implicit_derivative(problem, [message.precision for message in last]) if last else []
    beliefs = network.gathering()([old._replace(precision=new) for old, new in zip(last, precisions, strict=True)])

    # The sweeps can stall short of the means along a weak direction, and on loops their variances hide it.
    # So the joint itself has the last word on the means and their derivatives, and says whether it is proper.
    solved = {dim: la.invert(belief.precision, belief.gradient) for dim, belief in lax.stop_gradient(beliefs).items()}
    guess = la.settled(anchor + joined(structure, {dim: own.solution for dim, own in solved.items()}))
    improper = joined(structure, {dim: own.condition[:, None] + own.solution for dim, own in solved.items()}) == jnp.inf
    covs, settled = {dim: own.matrix for dim, own in solved.items()}, (fault == 0) & (given == 0)
    equations = Equations(
        [form.precision for form in forms], guess, covs, jnp.int32(_long_enough(structure)), structure
    )
    rounds = jnp.where(settled & ~improper.any(), equations.max_steps, 0)
    checking = lax.stop_gradient(replace(equations, max_steps=rounds))
    mode = joint.find_mode(structure, forms, guess, 2 * size, checking.roughly)  # clearing residues rounds again
    weak = worst(joint.weakness(mode), flag(improper.any(), GraphFault.UNDER_CONSTRAINED, size.dtype))
    converged = settled & (mode.solved | structure.is_forest | (weak != 0))
    fault = jnp.where(settled, jnp.where(converged, weak, int(GraphFault.SWEEP_LIMIT)), fault)
    fault = jnp.where(given != 0, given, jnp.where(lenient & (fault == int(GraphFault.SWEEP_LIMIT)), 0, fault))

    there = joint.about(structure, forms, mode.anchor)
    step = with_implicit_derivative(
        replace(equations, gradient=collect(structure, [form.gradient for form in there])), mode.step
    )
    evidence = joint.evidence(there, _bethe_volume(Network(there, structure), precisions, step), mode, fault, dtype)
    evidence = evidence._replace(fault=worst(evidence.fault, flag(improper.any(), Fault.INFINITE_SCALE, dtype)))

    def marginal(belief: Message, point: Array, shift: Array, step: Array, mean_error: Array) -> Form:
        gradient = la.patch(~settled, belief.moved(shift).gradient, la.matvec(belief.precision, step))
        return joint.marginal(point, gradient, belief.precision, mean_error, mode.variance_error, evidence)

    parts = [by_dimension(structure, x) for x in (mode.anchor, mode.anchor - anchor, step, mode.mean_error)]
    weakest = jnp.where(improper.any(), jnp.argmax(improper).astype(jnp.int32), mode.weakest)
    found = {dim: marginal(beliefs[dim], *(part[dim] for part in parts)) for dim in beliefs}
    return Propagation(found, evidence, Messages(anchor, last), weakest), converged & (weak == 0), steps
