"""A chain as the passes see it: finite arrays of one dtype, and the prior as unknowns beside a covariance.

The first state is anchor + δ + N(0, D). The unknowns δ keep the prior's canonical form, so they may be flat or
very wide. Given δ, everything runs in covariance form (de Jong's augmented filter). D is a modest part of the
prior's spread. It changes no answer, but lets a sensor be exact at once and keeps the recursion stable.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _linalg as la
from .._beliefs.affine import PreciseAffine
from .._beliefs.construct import normal
from .._beliefs.dirac import Point, spread_point
from .._beliefs.form import Form, broadcast, rescale
from .._beliefs.noise import Noise
from .._beliefs.refusal import Fault, flag, worst

_LOOK_AHEAD = 16  # steps, at most, over which a coordinate's natural size is judged


class Link(eqx.Module):
    """A transition or a sensor. If it is `varying`, its arrays start with the time axis."""

    map: PreciseAffine
    noise: Array  # variances, or a covariance
    varying: bool = eqx.field(static=True)

    @staticmethod
    def of(affine: PreciseAffine, noise: Noise | None, varying: bool, dtype: Any) -> tuple["Link", Array]:
        """The link with finite stand-ins, and its fault."""
        affine, fault = affine.usable(dtype)
        if noise is None:
            return Link(affine, jnp.zeros_like(affine.parts.offset), varying), fault.max()
        noise = Noise(noise.value.astype(dtype), noise.kind)
        return Link(affine, variances(noise), varying), worst(fault, noise.fault()).max()

    @property
    def matrix(self) -> Array:
        return self.map.parts.matrix

    @property
    def dense(self) -> bool:
        return self.noise.ndim == self.matrix.ndim

    @property
    def cov(self) -> Array:
        return self.noise if self.dense else la.diagonal_matrix(self.noise)

    @property
    def var(self) -> Array:
        return la.diagonal(self.noise) if self.dense else self.noise

    def noise_times(self, x: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return la.matmul(self.noise, x) if self.dense else self.noise[:, None] * x

    def typical(self) -> tuple[Array, Array]:
        """A matrix and variances that stand for all steps."""
        if not self.varying:
            return self.matrix, self.var
        return jnp.abs(self.matrix).mean(0), self.var.mean(0)


def variances(noise: Noise) -> Array:
    """The noise as a link holds it."""
    if noise.kind == "cov":
        return noise.covariance()
    value = la.patch(~jnp.isfinite(noise.value), 1.0, noise.value)
    return value * value if noise.kind == "std" else value


class Start(NamedTuple):
    form: Form  # of anchor + δ
    lost: Float[Array, " d"]  # what the dtype could not hold of a point mass
    spread: Float[Array, " d"]  # the diagonal of D
    reach: Float[Array, ""]  # 1, or 0 for a point mass, whose δ is a dummy


class Chain(eqx.Module):
    start: Start
    move: Link
    sensor: Link
    ys: Float[Array, "T m"]  # zero in the gaps
    ys_lost: Float[Array, "T m"] | None
    observed: Bool[Array, "T m"]
    parallel: bool = eqx.field(static=True)

    def run(self, f: Any) -> Any:
        """`f(self)`, in such a way that a batch of chains runs in tiles and shares what it can."""
        rows, dim = self.sensor.matrix.shape[-2:]

        def tiled(model: tuple[Start, Link, Link], data: tuple[Array, Any], observed: Array) -> Any:
            chain = Chain(*model, *data, observed, self.parallel)
            return (
                f(chain) if self.parallel else la.memberwise(f, max(rows, dim), chain, entries=4 * max(rows, dim) ** 2)
            )

        return la.sharing(tiled, (self.start, self.move, self.sensor), (self.ys, self.ys_lost), self.observed)


def _natural_precision(move: Link, sensor: Link) -> Float[Array, " d"]:
    """About what a few readings tell of each coordinate on its own. Only the rounding depends on it."""
    (matrix, own), (rows, noise) = lax.stop_gradient((move.typical(), sensor.typical()))
    growth = jnp.maximum(1, la.fold(jnp.maximum, jnp.abs(la.diagonal(matrix))))

    def look(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, seen = carry
        return la.matmul(rows, matrix) / growth, seen + rows * rows

    zeros = jnp.zeros_like(la.matmul(rows, matrix))
    _, seen = lax.fori_loop(0, min(len(matrix), _LOOK_AHEAD), look, (rows + zeros, zeros))
    noise = noise + la.matvec(seen, own)
    noise = jnp.where(noise > 0, noise, la.fold(jnp.add, seen))
    precision = la.fold(jnp.add, seen / jnp.where(noise > 0, noise, 1)[:, None], 0)
    return jnp.where((precision > 0) & (precision < jnp.inf), precision, jnp.where(own > 0, 1 / own, 0))


def start_of(prior: Form | Point, move: Link, sensor: Link) -> Start:
    dtype = move.matrix.dtype
    if isinstance(prior, Point):
        point = spread_point(prior, (), dtype)
        dummy = normal(point.value, None, jnp.ones((), dtype), "x", "var", False)
        level = dummy.rounding.level + lax.stop_gradient(point.error) / jnp.finfo(dtype).eps
        form = rescale(dummy._replace(rounding=dummy.rounding._replace(level=level)), point.scale, point.fault)
        return Start(form, point.remainder, jnp.zeros_like(point.value), jnp.zeros((), dtype))

    # Undo a convolution of the prior with N(0, D). That is possible while D⁻¹ exceeds its precision.
    form = broadcast(prior, (), dtype)
    own = lax.stop_gradient(jnp.abs(la.diagonal(form.precision)))
    stiffness = 2 * len(own) * own + _natural_precision(move, sensor)
    stiffness = jnp.where(stiffness > 0, stiffness, 1)
    undo = la.invert(la.diagonal_matrix(stiffness) - form.precision, form.slope)
    precision = form.precision + la.symmetrise(la.matmul(form.precision, la.matmul(undo.matrix, form.precision)))
    wider = form._replace(slope=form.slope + la.matvec(form.precision, undo.solution), precision=precision)
    rise = -0.5 * (undo.quadratic + undo.logdet - la.fold(jnp.add, jnp.log(stiffness)))
    wider = rescale(wider, rise, flag(undo.condition == jnp.inf, Fault.DIVERGENT, dtype))
    return Start(wider, jnp.zeros_like(own), 1 / stiffness, jnp.ones((), dtype))


def pick_rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)
