"""Pushing a form through a linear model.

A proper belief goes through in covariance form, which loses nothing however small the noise. Otherwise the
coordinates that are flat, very wide or indefinite are carried apart as unknowns u: given u the rest goes through
in covariance form, and u is then integrated out in canonical form.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from . import blocks
from .affine import PreciseAffine
from .arrays import common_batch, require_dim
from .form import Form, Rounding, broadcast, error_growth, map_leaves, memberwise, rescale
from .noise import LOG_2PI, Noise
from .readout import log_volume, variance_error, within
from .refusal import Fault, flag, of_shape, worst


class _Spread(NamedTuple):
    """The covariance of y."""

    cross: Float[Array, "*batch m d"]  # with x
    cov: Float[Array, "*batch m m"]
    size: Float[Array, "*batch m"]  # of the terms behind its diagonal


def _spread(matrix: Array, noise: Array, inverse: la.Inverse) -> _Spread:
    cross = la.matmul(matrix, inverse.matrix)
    cov = la.matmul(cross, matrix.mT) + la.broadcast_batch(noise, cross.shape[:-2], 2)
    size = jnp.maximum(la.diagonal(cov), la.matvec(matrix * matrix, inverse.diagonal))
    return _Spread(cross, cov, lax.stop_gradient(size))


def _through(
    form: Form, affine: PreciseAffine, inverse: la.Inverse, count: int | Array, spread: _Spread
) -> tuple[Form, Array]:
    """The form over y, with the coordinates outside `inverse` held at the anchor; and its variance error."""
    value, rest = affine.at(form.anchor)
    anchor, rest = la.two_sum(value, rest + la.matvec(affine.parts.matrix, inverse.solution))
    weight = la.invert(la.symmetrise(spread.cov), rest)
    rise = log_volume(inverse, count) - 0.5 * (weight.quadratic + weight.logdet + rest.shape[-1] * LOG_2PI)

    # The old rounding error is seen through the x that best explains each y, so noise makes it fade.
    gain, step, (level, error_slope, curvature) = lax.stop_gradient(
        (la.matmul(weight.matrix, spread.cross), inverse.solution, form.rounding)
    )
    cancelled = spread.size / jnp.maximum(la.diagonal(spread.cov), jnp.finfo(rest.dtype).tiny)
    rounding = Rounding(
        level + la.pairwise_sum(error_growth(form, step), -1) + weight.quadratic,
        la.matvec(gain, error_slope + curvature * step),
        la.matvec(gain * gain, curvature) + weight.diagonal * jnp.where(weight.diagonal > 0, cancelled, 0),
    )
    result = form._replace(
        anchor=anchor, slope=weight.solution, precision=weight.matrix, rounding=lax.stop_gradient(rounding)
    )
    return rescale(result, rise, form.fault), variance_error(spread.size, weight)


@la.compiled(3)
def predict(form: Form, affine: PreciseAffine, noise: Noise | None, dtype: np.dtype) -> tuple[Form, Array]:
    *batch, rows, _ = affine.parts.matrix.shape
    require_dim("the model's y", rows)
    return memberwise(
        lambda form, model: _predict(form, model[0], model[1], dtype),
        form,
        (affine, noise),
        batches=[tuple(batch)],
        dim=rows,
    )


def _predict(form: Form, affine: PreciseAffine, noise: Noise | None, dtype: np.dtype) -> tuple[Form, Array]:
    rows, dim = affine.parts.matrix.shape[-2:]
    affine, fault = affine.usable(dtype)
    form = broadcast(form, common_batch(belief=form.scale.shape, model=fault.shape), dtype)
    noise_cov = jnp.zeros((rows, rows), dtype) if noise is None else noise.covariance().astype(dtype)
    form = form._replace(fault=worst(form.fault, fault, *([] if noise is None else [noise.fault().astype(dtype)])))

    inverse = la.invert(form.precision, form.slope)
    direct, error = _through(form, affine, inverse, dim, _spread(affine.parts.matrix, noise_cov, inverse))
    proper = within(variance_error(form.rounding.curvature, inverse))
    done = (proper & within(error, 10 * float(jnp.finfo(dtype).eps) ** 0.5)) | (of_shape(form.fault) != 0)

    def mixed() -> tuple[Form, Array]:
        result, fault = _carrying_unknowns(form, affine, noise_cov)
        stay = done | (proper & within(error) & (fault != 0))
        chosen = map_leaves(lambda rank, a, b: jnp.where(stay.reshape(stay.shape + (1,) * rank), a, b), direct, result)
        return chosen, jnp.where(stay, 0, fault)

    return lax.cond(la.everywhere(done), lambda: (direct, jnp.zeros_like(form.fault)), jax.checkpoint(mixed))


def _too_wide(form: Form, matrix: Array, noise: Array) -> Array:
    """The coordinates whose variance would drown, in some entry of y, the noise and the sharpest coordinate."""
    shares = matrix * matrix / jnp.abs(la.diagonal(form.precision))[..., None, :]
    sharpest = la.fold(jnp.minimum, jnp.where(shares > 0, shares, jnp.inf))
    limit = (la.diagonal(noise) + sharpest) / jnp.finfo(shares.dtype).eps ** 0.5
    return la.fold(jnp.logical_or, shares > limit[..., None], -2)


def _carrying_unknowns(form: Form, affine: PreciseAffine, noise: Array) -> tuple[Form, Array]:
    batch, dtype, eps = form.scale.shape, form.scale.dtype, jnp.finfo(form.scale.dtype).eps
    matrix, noise = la.broadcast_batch(affine.parts.matrix, batch, 2), la.broadcast_batch(noise, batch, 2)
    rows, dim = matrix.shape[-2:]
    keep, _ = blocks.pinned(form, ~_too_wide(form, matrix, noise))
    inverse, kept = la.invert(form.precision, form.slope, keep), keep.astype(dtype)
    count, spread = la.fold(jnp.add, kept), _spread(matrix, noise, inverse)

    # x moves by `follow` u, and y by `reach` u. Kept coordinates have zero columns.
    follow = (la.diagonal_matrix(1 - kept) - la.matmul(inverse.matrix, form.precision)) * (1 - kept)[..., None, :]
    own, own_slope = (
        la.symmetrise(la.matmul(follow.mT, la.matmul(form.precision, follow))),
        la.matvec(follow.mT, form.slope),
    )
    own_curvature = la.matvec(lax.stop_gradient(follow * follow).mT, form.rounding.curvature)
    reach, error = la.matmul(matrix, follow), variance_error(form.rounding.curvature, inverse)
    blur = (
        (eps * error)[..., None, None]
        * la.matvec(matrix * matrix, inverse.diagonal)[..., None]
        * own_curvature[..., None, :]
    )
    reach = jnp.where(reach * reach > 16 * blur, reach, 0)  # a residue is not a dependence

    # The covariance of y may be singular along `reach`. Any variance D can be moved from u into it, by undoing a
    # convolution of u's own potential; the one chosen is the largest that dominates at most one entry of y.
    squares = lax.stop_gradient(reach * reach)
    unit = jnp.where(spread.size > 0, spread.size, la.fold(jnp.add, squares))
    ratios = squares / jnp.where(unit > 0, unit, 1)[..., None]
    top = la.fold(jnp.maximum, ratios, -2)
    is_top = lax.broadcasted_iota(jnp.int32, ratios.shape, ratios.ndim - 2) == ratios.argmax(-2, keepdims=True).astype(
        jnp.int32
    )
    stiffness = la.fold(jnp.add, jnp.where(is_top, 0, ratios), -2)
    stiffness = jnp.where(stiffness > eps**2 * top, stiffness, top)
    stiffness = lax.stop_gradient(
        jnp.maximum(stiffness, 2 * la.fold(jnp.add, 1 - kept)[..., None] * jnp.abs(la.diagonal(own)))
    )
    stiffness = jnp.where(stiffness > 0, stiffness, 1)
    undo = la.invert(la.diagonal_matrix(stiffness) - own, own_slope)
    own_slope, own = own_slope + la.matvec(own, undo.solution), own + la.matmul(own, la.matmul(undo.matrix, own))
    rise = -0.5 * (undo.quadratic + undo.logdet - la.fold(jnp.add, jnp.log(stiffness)) + count * LOG_2PI)
    moved = la.matmul(reach / stiffness[..., None, :], reach.mT)
    spread = _Spread(spread.cross, spread.cov + moved, spread.size + lax.stop_gradient(la.diagonal(moved)))
    given, error = _through(form, affine, inverse, count, spread)

    # The joint form over (y, u). Kept coordinates stand in it as standard normals, which `rise` allows for.
    join = partial(jnp.concatenate, axis=-1)
    coupling = -la.matmul(given.precision, reach)
    corner = la.symmetrise(own - la.matmul(reach.mT, coupling)) + la.diagonal_matrix(kept)
    level, error_slope, curvature = given.rounding
    joint = given._replace(
        anchor=join([given.anchor, jnp.zeros_like(kept)]),
        slope=join([given.slope, own_slope - la.matvec(reach.mT, given.slope)]),
        precision=jnp.concatenate([join([given.precision, coupling]), join([coupling.mT, corner])], -2),
        rounding=Rounding(
            level,
            join([error_slope, jnp.zeros_like(kept)]),
            join([curvature, own_curvature + la.matvec(squares.mT, curvature) + kept]),
        ),
    )
    found, found_count, fault = blocks.invert_pinned(joint, tuple(range(rows, rows + dim)), jnp.zeros(batch, bool))
    unusable = ~(jnp.isfinite(undo.condition) & jnp.isfinite(inverse.condition))
    fault = worst(fault, flag(unusable, Fault.DIVERGENT, dtype), flag(~within(error), Fault.INFINITE_PRECISION, dtype))
    result = blocks.integrate(joint, tuple(range(rows)), found, found_count, fault)
    return rescale(result, rise, fault), of_shape(fault)
