"""Whole operations on cache-sized tiles of a batch, which is how a CPU is fast on many small matrices."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from . import lanes

Body = Callable[..., list[Array]]

FEWEST_LANES = 40  # LLVM unrolls a shorter inner loop and then does not vectorise it
_MOST_LANES = 1000
_TILE_BYTES = 100_000


def tile_size(count: int, member_bytes: int) -> int:
    """Even tiles that fit the cache. An odd multiple of 8 spreads a transposed tile over the cache sets."""
    tiles = -(-count // max(_TILE_BYTES // member_bytes, FEWEST_LANES))
    return max(8 * (-(-count // (8 * tiles)) | 1), FEWEST_LANES)


def lanes_last(body: Body, *operands: Array) -> list[Array]:
    """Call `body` with the batch axis last. Barriers keep the transposes, which do not vectorise, apart from it."""
    count = len(operands[0])
    inner = [lanes.settled(x.reshape(count, math.prod(x.shape[1:])).T).reshape(*x.shape[1:], count) for x in operands]
    results = [lanes.settled(x) for x in body(*inner)]
    return [x.reshape(math.prod(x.shape[:-1]), count).T.reshape(count, *x.shape[:-1]) for x in results]


def in_tiles(kernel: Body, size: int, *operands: Array) -> list[Array]:
    """Apply a kernel to `size` members at a time. The last tile overlaps its neighbour, so none is padded."""
    count, kernel = len(operands[0]), jax.jit(kernel)
    if count <= size:
        return kernel(*operands)

    def tile(k: Array, results: list[Array]) -> list[Array]:
        start = jnp.minimum(k * size, count - size)
        parts = kernel(*(lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False) for x in operands))
        put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0, allow_negative_indices=False)
        return [put(result, part) for result, part in zip(results, parts, strict=True)]

    types = jax.eval_shape(kernel, *(x[:size] for x in operands))
    return lax.fori_loop(0, -(-count // size), tile, [jnp.zeros((count, *x.shape[1:]), x.dtype) for x in types])


def across_tiles(program: Any, operands: Sequence[Array], own: Sequence[bool], entries: int) -> list[Array]:
    """One member's program, on tiles of the operands that are members' `own`. Its largest array has `entries`."""
    varying = list(compress(operands, own))

    def body(*tile: Array) -> list[Array]:
        parts, size = iter(tile), tile[0].shape[-1]
        given = (next(parts) if varies else x for x, varies in zip(operands, own, strict=True))
        return lanes.widen(lanes.run(program, size, *given), program.jaxpr.outvars, size)

    width = max(x.dtype.itemsize for x in varying)
    size = tile_size(len(varying[0]), max(entries * width, _TILE_BYTES // _MOST_LANES))
    return in_tiles(partial(lanes_last, body), size, *varying)
