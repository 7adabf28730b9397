"""Taking the weight from readings that disagree with the rest of their product."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .. import _kernels as la
from .compare import Gate, gate
from .gaussian import wrap
from .grouping import within_groups
from .stored import Stored

OUTLIER_GATE = 0.9999  # the probability that a sound reading passes


def weights(stored: Stored, ids: Int[Array | np.ndarray, "..."], groups: int) -> Float[Array, "*batch"]:
    """The power to which each reading counts in its group. `ids` is as for `fuse_by`."""
    return _weights(groups, lax.stop_gradient(stored), ids)


@la.compiled_wide(0)
def _weights(groups: int, stored: Stored, ids: Array | np.ndarray) -> Array:
    shape, dtype = stored.fault.shape, stored.fault.dtype
    inner = math.prod(shape[ids.ndim :])  # each further batch member has groups of its own
    ids = jnp.broadcast_to(ids.reshape(-1, 1).astype(jnp.int32), (ids.size, inner))
    ids = jnp.where(ids < 0, -1, ids * inner + jnp.arange(inner, dtype=jnp.int32)[None]).ravel()
    readings, count, place = wrap(stored).reshape(-1), groups * inner, jnp.arange(len(ids), dtype=jnp.int32)

    def turn(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        weight, live = carry
        own = readings**weight
        rest = wrap(within_groups(count, own._stored, ids))[jnp.maximum(ids, 0)] / own
        found = gate(readings, rest, OUTLIER_GATE, details=True)
        assert isinstance(found, Gate)
        tested = live & (found.degrees > 0)
        excess = jnp.where(tested & ~found.passed & (found.statistic > 0), found.statistic - found.degrees, 0)
        most, others = (
            jax.ops.segment_max(excess, ids, count)[ids],
            jax.ops.segment_sum(tested.astype(dtype), ids, count)[ids],
        )
        worst = jax.ops.segment_max(jnp.where(excess == most, place, -1), ids, count)[ids] == place
        # The product of two that are widened so has the variance of the two possibilities together.
        weight = jnp.where(tested & (most > 0) & (others <= 2), 1 / (2 + found.statistic), weight)
        going = live & (most > 0) & (others > 2)
        return jnp.where(going & worst, 0, weight), going & ~worst

    return lax.while_loop(lambda carry: carry[1].any(), turn, (jnp.ones(len(ids), dtype), ids >= 0))[0].reshape(shape)
