"""Ways to run one member's program on a batch. One is chosen at lowering, when the batch and the platform are known.

The operands' leading axes, beyond those that the program expects, are batch axes and broadcast.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from .emit import written_out
from .lanes import SHORT
from .primitive import uses
from .tiles import FEWEST_LANES, across_tiles

Shape = tuple[int, ...]
Program = Any  # a ClosedJaxpr, whose annotations do not say that its inputs and results have shapes

_LEAST_TILED = 25  # entries


class Target(NamedTuple):
    cpu: bool
    devices: int

    @property
    def one_cpu(self) -> bool:
        """Only then may a batch be cut into tiles, which would serialise a GPU and gather a sharded batch."""
        return self.cpu and self.devices == 1


Schedule = Callable[..., list[Array]]  # of the target, the program and the operands


def batches_of(program: Program, operands: Sequence[Any]) -> list[Shape]:
    return [x.shape[: x.ndim - own.ndim] for x, own in zip(operands, program.in_avals, strict=True)]


def mapped(program: Program, *operands: Array) -> list[Array]:
    """The program under one `vmap` for each batch axis, which leaves unmapped what is shared along it."""
    batches, run = batches_of(program, operands), jaxpr_as_fun(program)
    batch = np.broadcast_shapes(*batches)
    padded = [(1,) * (len(batch) - len(own)) + own for own in batches]
    for axis in reversed(range(len(batch))):
        run = jax.vmap(run, [None if own[axis] == 1 else 0 for own in padded], axis_size=batch[axis])
    shapes = (tuple(n for n in own if n != 1) + t.shape for own, t in zip(batches, program.in_avals, strict=True))
    return run(*map(jnp.reshape, operands, shapes))


def as_arrays(target: Target, program: Program, *operands: Array) -> list[Array]:
    return mapped(program, *operands)


def in_lanes(dim: int, entries: int, program: Program, *operands: Array) -> list[Array]:
    """In cache-sized tiles with the batch last, for matrices up to size `dim` and arrays of so many `entries`."""
    batches = batches_of(program, operands)
    batch, own = np.broadcast_shapes(*batches), [math.prod(own) != 1 for own in batches]
    crossed = any(varies and shape != batch for shape, varies in zip(batches, own, strict=True))
    if dim > SHORT or math.prod(batch) < FEWEST_LANES or crossed:  # tiles would repeat the work that members share
        return mapped(program, *operands)
    flat = [x.reshape((-1,) * varies + t.shape) for x, varies, t in zip(operands, own, program.in_avals, strict=True)]
    return [x.reshape(batch + x.shape[1:]) for x in across_tiles(program, flat, own, entries)]


def small_matrices(target: Target, program: Program, *operands: Array, looped: bool = False) -> list[Array]:
    """Written out entry by entry if it is small. Otherwise a CPU runs it in tiles, if members invert their own."""
    batches, otherwise = batches_of(program, operands), partial(mapped, program)
    own = [t.size for t, batch in zip(program.in_avals, batches, strict=True) if math.prod(batch) != 1]
    inverts = any(uses(name, program.jaxpr) for name in ("jaxgauss_invert", "jaxgauss_invert_with_root"))
    large = max(own + [t.size for t in program.out_avals]) >= _LEAST_TILED
    if target.one_cpu and inverts and (large or uses("while", program)):
        largest = max(t.size for t in (*program.in_avals, *program.out_avals))
        otherwise = partial(in_lanes, math.isqrt(largest), 2 * largest, program)
    sizes = [t.size for t in (*program.in_avals, *program.out_avals)]
    if target.cpu and math.prod(np.broadcast_shapes(*batches)) < FEWEST_LANES and 5 * sizes.count(1) < sum(sizes):
        return otherwise(*operands)  # a few members compile sooner as arrays, unless they come entry by entry
    return written_out(program, operands, batches, target.cpu, target.one_cpu, otherwise, looped)


small_matrices_in_a_loop = partial(small_matrices, looped=True)
