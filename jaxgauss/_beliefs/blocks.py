"""Slicing and integrating a form along some of its coordinates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from .. import _linalg as la
from .form import Form, Rounding, broadcast, error_growth, map_leaves, memberwise, rescale
from .indexing import others, pick
from .noise import VARIANCE_TOLERANCE
from .readout import log_volume, step_to, variance_error, within
from .refusal import Fault, flag, of_shape, worst

Index = tuple[int, ...]


def restrict(form: Form, index: Index) -> Form:
    """The form over x[index], with the other coordinates held at the anchor."""
    level, error_slope, curvature = form.rounding
    return form._replace(
        anchor=pick(form.anchor, index),
        slope=pick(form.slope, index),
        precision=pick(form.precision, index, index),
        rounding=Rounding(level, pick(error_slope, index), pick(curvature, index)),
    )


def extend(form: Form, index: Index, dim: int) -> Form:
    """A form over x[index] as one over all of x, flat along the rest."""
    padded = map_leaves(
        lambda rank, x: jnp.pad(x, [(0, 0)] * (x.ndim - rank) + [(0, dim - len(index))] * rank) if rank else x, form
    )
    return restrict(padded, tuple(np.argsort(index + others(index, dim)).tolist()))


def pinned(form: Form, allowed: Bool[Array, "*batch d"] | None = None) -> tuple[Array, Array]:
    """Which `allowed` coordinates the belief pins down, and whether it is flat along the rest of them."""
    noise = jnp.finfo(form.scale.dtype).eps / VARIANCE_TOLERANCE * form.rounding.curvature
    return la.independent(form.precision, noise, jnp.ones(noise.shape, bool) if allowed is None else allowed)


def _with_level(form: Form, growth: Array) -> Form:
    return form._replace(rounding=form.rounding._replace(level=form.rounding.level + la.pairwise_sum(growth, -1)))


@la.compiled(1)
def condition(form: Form, index: Index, value: Array, remainder: Array | None) -> tuple[Form, Array]:
    step, fault = step_to(pick(form.anchor, index), value, remainder, "value")
    form, free = broadcast(form, step.shape[:-1], step.dtype), others(index, form.anchor.shape[-1])
    held, kept = restrict(form, index), restrict(form, free)
    rise = la.dot(held.slope - 0.5 * la.matvec(held.precision, step), step)
    kept = kept._replace(slope=kept.slope - la.matvec(pick(form.precision, free, index), step))
    return rescale(_with_level(kept, error_growth(held, step)), rise, fault), fault


@la.compiled(1)
def marginal(form: Form, index: Index) -> tuple[Form, Array]:
    return memberwise(partial(_marginal, index), form)


def _marginal(index: Index, form: Form) -> tuple[Form, Array]:
    rest = others(index, form.anchor.shape[-1])
    if not rest:
        return restrict(form, index), jnp.zeros_like(form.fault)
    block = restrict(form, rest)
    whole = la.invert(block.precision, block.slope)
    proper = within(variance_error(block.rounding.curvature, whole))
    inverse, count, fault = lax.cond(
        la.everywhere(proper | (of_shape(form.fault) != 0)),
        lambda: (whole, jnp.full_like(form.fault, len(rest)), jnp.zeros_like(form.fault)),
        jax.checkpoint(lambda: invert_pinned(form, rest, proper)),
    )
    return integrate(form, index, inverse, count, fault), of_shape(fault)


def invert_pinned(form: Form, rest: Index, proper: Array) -> tuple[la.Inverse, Array, Array]:
    """Invert as much of the block `rest` as is pinned down; also say how much that is, and at what cost."""
    allowed = jnp.broadcast_to(np.isin(np.arange(form.anchor.shape[-1]), rest), form.anchor.shape)
    keep, flat = pinned(form, allowed)
    keep, block, dtype = pick(keep, rest) | proper[..., None], restrict(form, rest), form.scale.dtype
    count = la.fold(jnp.add, keep.astype(dtype))
    fault = worst(flag(count < len(rest), Fault.INFINITE_SCALE, dtype), flag(~flat & ~proper, Fault.DIVERGENT, dtype))
    return la.invert(block.precision, block.slope, keep), count, fault


def integrate(form: Form, index: Index, inverse: la.Inverse, count: Array, fault: Array) -> Form:
    """Integrate out all but `index`, given the inverse of their block.

    They follow the kept coordinates u as solution − B u. Substituting that, and not just subtracting a Schur
    term, leaves the result right to second order in the error of B.
    """
    rest = others(index, form.anchor.shape[-1])
    kept, block = restrict(form, index), restrict(form, rest)
    down, across = pick(form.precision, rest, index), pick(form.precision, index, rest)
    follow = la.matmul(inverse.matrix, down)  # B
    back = la.matmul(across, inverse.matrix)  # Bᵀ, without a transpose
    unmet = down - la.matmul(block.precision, follow)
    precision = la.symmetrise(kept.precision - la.matmul(across, follow) - la.matmul(back, unmet))
    unmet_slope = block.slope - la.matvec(block.precision, inverse.solution)
    slope = kept.slope - la.matvec(across, inverse.solution) - la.matvec(back, unmet_slope)

    # The result is judged against the size of what was subtracted, so that a residue never looks like knowledge.
    back, step, (_, error_slope, curvature) = lax.stop_gradient((back, inverse.solution, block.rounding))
    error = jnp.minimum(variance_error(curvature, inverse), 1)
    second_order = error * error / jnp.finfo(error.dtype).eps
    rounding = Rounding(
        kept.rounding.level,
        kept.rounding.slope - la.matvec(back, error_slope + curvature * step),
        kept.rounding.curvature
        + second_order[..., None] * lax.stop_gradient(jnp.abs(la.diagonal(kept.precision)))
        + la.matvec(back * back, curvature),
    )
    kept = _with_level(kept._replace(slope=slope, precision=precision, rounding=rounding), error_growth(block, step))
    return rescale(kept, log_volume(inverse, count), fault)
