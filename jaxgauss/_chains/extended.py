"""Turning a nonlinear chain into a linear one that varies in time, by linearising about the filter's beliefs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .. import _linalg as la
from .._beliefs import readout
from .._beliefs.affine import PreciseAffine
from .._beliefs.dirac import Point
from .._beliefs.form import Form
from .._beliefs.noise import Noise
from .._beliefs.refusal import Fault, flag, worst
from .._laplace.functions import Function
from .._laplace.linearize import regress, tangent
from .chain import Link, variances
from .gains import advance, observe


class Curve(eqx.Module):
    """A nonlinear link. If it is `varying`, the function's arguments and the noise start with the time axis."""

    function: Function
    noise: Noise
    method: str = eqx.field(static=True)
    varying: bool = eqx.field(static=True)

    def rows(self) -> Any:
        return (self.function.arguments, self.noise) if self.varying else None

    def near(self, row: Any, mean: Array, cov: Array, needed: Array | bool) -> tuple[Link, Array]:
        """Where it is not `needed` the function need not be defined, so no derivative passes through it."""
        function, noise = self.function, self.noise
        if row is not None:
            function, noise = Function(function.closed_over, row[0], function.program), row[1]
        fault, spread = noise.fault(), variances(noise)
        if needed is not True:
            function, mean, cov = _held(needed, (function, mean, cov))
        if self.method == "sigma":  # the root is upper triangular, as in `linearize`
            root, whitener = (x[::-1, ::-1] for x in la.triangle(la.symmetrise(cov)[::-1, ::-1]).roots())
            line, missed, coarse = regress(function, mean, root, whitener, la.diagonal(noise.covariance()))
            spread, fault = noise.covariance() + missed, worst(fault, coarse)
        else:
            line = tangent(function, mean)
        line, spread = (line, spread) if needed is True else _held(needed, (line, spread))
        affine, bad = PreciseAffine(line, jax.tree.map(jnp.zeros_like, line)).usable(mean.dtype)
        bad = flag((bad != 0) | ~jnp.isfinite(spread).all(), Fault.NOT_LINEARISED, mean.dtype)
        return Link(affine, la.patch(~jnp.isfinite(spread), 0.0, spread), True), worst(fault, bad)


def _held(needed: Any, tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(needed, x, lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x, tree)


def linearised(
    prior: Form | Point, move: Link | Curve, sensor: Link | Curve, ys: Array, observed: Array
) -> tuple[Link, Link, Array]:
    """Linear links, and a fault. The answers then come from the linear passes, with their guards."""
    dtype = ys.dtype
    if isinstance(prior, Point):
        start, fault = (prior.value, la.diagonal_matrix(0 * prior.value)), jnp.zeros((), dtype)
    else:
        solved = readout.solve(prior)
        start = prior.anchor + solved.inverse.solution, solved.inverse.matrix
        fault = flag(solved.fault != 0, Fault.NO_LINEARISATION_POINT, dtype)

    def near(link: Link | Curve, row: Any, *at: Any) -> tuple[Link, Array, Any]:
        now, fault = link.near(row, *at) if isinstance(link, Curve) else (link if row is None else row, None)
        matrix, offset, about = now.map.parts
        return now, la.matvec(matrix, at[0] - about) + offset, None if fault is None else (now, fault)

    def step(carry: tuple[Array, Array], row: tuple) -> tuple[tuple[Array, Array], tuple]:
        (mean, cov), ((of_move, of_sensor), y, observed) = carry, row
        now, expected, read = near(sensor, of_sensor, mean, cov, observed.any())
        cov, gain = observe(cov, now, observed)
        mean = mean + la.matvec(gain.gain, jnp.where(observed, y - expected, 0))
        now, mean, moved = near(move, of_move, mean, cov, True)
        return (mean, advance(cov, now)), (moved, read)

    rows = [link.rows() if isinstance(link, Curve) else link if link.varying else None for link in (move, sensor)]
    _, (moved, read) = lax.scan(step, (start[0].astype(dtype), start[1].astype(dtype)), (rows, ys, observed))
    if read is not None:  # a function need not be defined where nothing was read
        sensor, fault = read[0], worst(fault, jnp.where(observed.any(-1), read[1], 0).max())
    if moved is not None:
        move, fault = moved[0], worst(fault, moved[1].max())
    return move, sensor, fault  # pyright: ignore[reportReturnType]
