"""The backward pass (Durbin and Koopman's disturbance smoother), which inverts no covariance.

r is the slope of the later readings' log density in a predicted mean, and N is its curvature.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _linalg as la
from .chain import Chain, Link
from .gains import Gain
from .sweeps import Carry, sweep


class Back(NamedTuple):
    """One step of the pass, for k columns of white innovations."""

    move: Link
    sensor: Link
    whitener: Float[Array, "m m"]
    gain: Float[Array, "d m"]  # FK
    transport: Float[Array, "d d"]  # L
    white: Float[Array, "m k"]
    later: Carry  # r and N at the next step
    now: Carry

    @property
    def leak(self) -> Float[Array, "d m"]:
        """The dependence of r on this step's sensor noise."""
        seen = la.matmul(la.matmul(self.whitener, self.sensor.matrix).T, self.whitener)
        return seen - la.matmul(self.transport.T, la.matmul(self.later.square, self.gain))  # pyright: ignore[reportArgumentType]


def transposed(move: Link, sensor: Link, row: tuple) -> Array:
    return row[0].onward(move, sensor)[1].T


def backward(
    chain: Chain, gains: Gain, white: Array, emit: Callable[[Back, Any], Any], rows: Any, mix: Array | None = None
) -> tuple[Carry, Any]:
    """r and N at the first step, and `emit(step, row)` at every step. The columns are white (T, m, k) times `mix`."""

    def step(later: Carry, move: Link, sensor: Link, row: tuple[Gain, Array, Any]) -> tuple[Carry, Any]:
        own, white, extra = row
        white = white if mix is None else la.matmul(white, mix)
        (gain, transport), seen = own.onward(move, sensor), la.matmul(own.whitener, sensor.matrix)
        slope, curvature = (la.matmul(transport.T, x) for x in later)  # pyright: ignore[reportArgumentType]
        now = Carry(la.matmul(seen.T, white) + slope, la.matmul(seen.T, seen) + la.matmul(curvature, transport))
        return now, emit(Back(move, sensor, own.whitener, gain, transport, white, later, now), extra)

    dim, dtype = gains.gain.shape[1], white.dtype
    end = Carry(jnp.zeros((dim, white.shape[-1]), dtype), jnp.zeros((dim, dim), dtype))
    return sweep(chain, step, transposed, end, (gains, white, rows), reverse=True)
