"""The product of all potentials: its mode, how far rounding may have moved each answer, and beliefs from those.

Rounding is modelled as in one form, by a diagonal D that the precision is uncertain by. A sum over all variables
would refuse any large graph, so its effects are measured by a few extra solves.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import _kernels as la
from .._beliefs import (
    MEAN_TOLERANCE,
    SCALE_TOLERANCE,
    VARIANCE_TOLERANCE,
    Form,
    Logarithm,
    Rounding,
    error_at,
    move,
    readout,
    within,
)
from .._core import flag, of_shape, worst
from .faults import GraphFault
from .sparse import collect, opaque, spread
from .structure import Group, Structure

Vector = Float[Array, " N"]

_MOST_ROUNDS = 6


def about(structure: Structure, forms: list[Form], x: Vector) -> list[Form]:
    """The potentials with their anchors at x."""
    parts = zip(forms, spread(structure, x), strict=True)
    return [move(form, own) for form, own in parts]


def total(parts: list[Array]) -> Float[Array, ""]:
    return la.pairwise_sum(jnp.concatenate([part.ravel() for part in parts]), 0)


def input_fault(parts: list) -> Float[Array, ""]:
    """The worst fault of any factor that bears on more than its scale."""
    return lax.stop_gradient(worst(*(of_shape(part.fault).max() for part in parts)))


def first_guess(structure: Structure, forms: list[Form]) -> tuple[Vector, Vector]:
    """The anchors' average weighted by D, and D, with 1 for a coordinate that nothing sees."""
    parts = [jnp.stack([form.rounding.size, form.rounding.size * form.anchor], -1) for form in forms]
    size, moment = lax.stop_gradient(collect(structure, parts)).T
    size = jnp.where(size > 0, size, 1)
    return la.settled(moment / size), size


def _without_slide(group: Group, form: Form) -> Callable[[Array], Array]:
    """Removes the part common to all of a factor's variables, in the coordinates where it reads only differences.

    Its rows then cancel exactly, so the rounding of its precision exerts no net force, however far they slide.
    """
    arity, count = len(group.dims), len(form.anchor)
    if arity == 1 or len(set(group.dims)) > 1:
        return lambda x: x
    rows = la.fold(jnp.add, form.precision.reshape(count, arity, group.dims[0], -1), 1)
    untouched = la.fold(jnp.logical_and, form.rounding.size <= 1.1 * la.diagonal(form.precision))
    slides = la.fold(jnp.logical_and, rows == 0) & untouched[:, None]  # a product may have lost a weak prior

    def remove(x: Array) -> Array:
        x = x.reshape(count, arity, -1)
        return (x - jnp.where(slides, la.fold(jnp.add, x, 1) / arity, 0)[:, None]).reshape(count, -1)

    return remove


def _gradients(group: Group, form: Form, x: Array) -> tuple[Float[Array, "F D 3"], Array]:
    """The gradients at x, with the error that they may share and a random one; and the error of the log values."""
    step, remove = x - form.anchor, _without_slide(group, form)
    moved, size, eps = move(form, x), form.rounding.size, jnp.finfo(x.dtype).eps
    signs = opaque(np.random.default_rng(group.source).choice(np.array([-1, 1], np.int8), x.shape)).astype(x.dtype)
    local = remove(signs * jnp.sqrt(size * moved.rounding.scale[:, None] / eps))
    gradients = moved.gradient, size * remove(step), local + signs * moved.gradient
    # A slide leaves the value right. It still rounds the gradient, independently from one factor to the next.
    errors = 0.5 * (form.rounding.scale + error_at(form, remove(step)))
    return jnp.stack(gradients, -1), errors.sum() + 0.125 * moved.rounding.scale.max()


class Mode(NamedTuple):
    """None of it has a gradient."""

    anchor: Vector
    step: Vector  # from there to the mode
    mean_error: Vector  # how far rounding may have moved that
    variance_error: Float[Array, ""]  # relative, in the worst direction
    scale_error: Float[Array, ""]
    weakest: Int[Array, ""]  # the coordinate that moves most in that direction
    solved: Bool[Array, ""]  # whether the solver vouched for its last answer


def find_mode(
    structure: Structure, forms: list[Form], start: Vector, size: Vector, solver: Callable[[Array], tuple]
) -> Mode:
    """Iterative refinement, with a power iteration on D^½ Λ⁻¹ D^½ in the same solves. `size` is D."""
    forms, start, root = lax.stop_gradient((forms, start, jnp.sqrt(size)))
    eps, zero = float(jnp.finfo(start.dtype).eps), jnp.zeros_like(start[0])

    def refine(carry: tuple) -> tuple:
        rounds, mode, probe, trace, _ = carry
        x = la.settled(mode.anchor + mode.step)
        gradients, errors = zip(*map(_gradients, structure.groups, forms, spread(structure, x)), strict=True)
        gradients = collect(structure, gradients)
        columns, solved = solver(jnp.concatenate([gradients, (root * probe)[:, None]], 1))
        step, shared, local, answer = jnp.where(jnp.isfinite(columns).all(), columns, 0).T
        answer, gain = root * answer, jnp.abs((gradients[:, 0] * step).sum())
        trace = jnp.where(rounds == 0, (probe * answer).sum(), trace)  # Hutchinson's estimate
        length = jnp.sqrt((answer * answer).sum())
        error = eps * length / jnp.sqrt((probe * probe).sum())
        mean_error = 0.7 * eps * jnp.maximum(jnp.abs(shared), jnp.abs(local)) + error * jnp.abs(step)
        scale_error = sum(errors) + 0.15 * jnp.maximum(eps * trace, error) + error * gain
        mode = Mode(x, step, mean_error, error, scale_error, jnp.argmax(jnp.abs(answer)).astype(jnp.int32), solved)
        return rounds + 1, mode, answer / length, trace, (error * error * gain > eps) & (error <= VARIANCE_TOLERANCE)

    probe = opaque(np.random.default_rng(0).normal(size=structure.size).astype(start.dtype))
    first, yes = Mode(start, 0 * root, root, zero, zero, jnp.int32(0), jnp.array(True)), jnp.array(True)
    state = jnp.int32(0), first, probe, zero, yes
    mode = lax.while_loop(lambda carry: (carry[0] < 2) | (carry[-1] & (carry[0] < _MOST_ROUNDS)), refine, state)[1]
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.zeros_like(x)), mode)


def weakness(mode: Mode) -> Float[Array, ""]:
    return flag(~within(mode.variance_error), GraphFault.UNDER_CONSTRAINED, mode.step.dtype)


def evidence(forms: list[Form], log_volume: Array, mode: Mode, fault: Array, dtype: np.dtype) -> Logarithm:
    """The potentials' values at their anchors, times a volume. `fault` outranks those of their scales.

    The fault is in the `dtype` of the answers.
    """
    value = total([form.scale for form in forms]) + log_volume
    found = Logarithm(value, mode.scale_error, jnp.zeros_like(value))
    lost = flag(found.judged(dtype)[1] != 0, GraphFault.LOST_SCALE, value.dtype)
    given = lax.stop_gradient(worst(*(form.fault.max() for form in forms)))
    return found._replace(fault=jnp.where(fault != 0, fault, worst(given, lost)).astype(dtype))


def marginal(
    anchor: Array, gradient: Array, precision: Array, mean_error: Array, error: Array, scale: Logarithm
) -> Form:
    """Beliefs (n,) whose evidence is `scale`, and whose variances may be off by `error`, relatively."""
    inverse, dtype, eps = la.invert(precision, gradient), anchor.dtype, float(jnp.finfo(anchor.dtype).eps)
    proper, size = inverse.condition < jnp.inf, jnp.abs(la.diagonal(precision))
    volume = jnp.where(proper, readout.log_volume(inverse, anchor.shape[-1]), 0)
    value = scale.value - volume
    curvature = size * jnp.maximum(1, jnp.minimum(error, VARIANCE_TOLERANCE) / (eps * inverse.condition))[:, None]
    error, zero = jnp.broadcast_to(jnp.minimum(scale.error, 0.4 * SCALE_TOLERANCE), value.shape), jnp.zeros_like(value)
    close = mean_error <= MEAN_TOLERANCE * jnp.sqrt(inverse.diagonal) + 2 * eps * jnp.abs(anchor)
    moved = flag(proper & ~la.fold(jnp.logical_and, close), GraphFault.ROUNDED_GRAPH, dtype)
    rounding = lax.stop_gradient(Rounding(curvature, zero, error, zero))
    return Form(
        anchor,
        value,
        gradient,
        precision,
        rounding,
        jnp.where(of_shape(scale.fault) != 0, scale.fault.astype(dtype), worst(scale.fault, moved)),
    )
