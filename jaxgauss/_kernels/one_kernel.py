"""Making XLA compile a scalar function with many results as one kernel over a batch.

Left to itself, XLA's CPU compiler makes a loop for each result and each division, and repeats in each the terms that
they share. Its GPU compiler fuses well, but cuts a long function into pieces that pass their values through memory.
Both compile the step of a reduction as one scalar function, so here the work is the step of a reduction over two
elements. A reduction has one result for each operand, so the function's inputs and outputs share slots of one dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Scalar = Callable[[Sequence[Array]], list[Array]]

_EMPTY, _GIVEN, _DONE = np.arange(3, dtype=np.int8)


def _slot_dtype(inputs: Sequence[Array], dtypes: Sequence[Any]) -> np.dtype:
    return np.result_type(np.float32, *(x.dtype for x in inputs), *dtypes)


def _through_slots(f: Scalar, dtypes: Sequence[Any], slots: Sequence[Array], rest: Sequence[Array]) -> list[Array]:
    """`f` of the first slots, as slots, filled up from `rest`."""
    results = f([slot.astype(dtype) for slot, dtype in zip(slots, dtypes, strict=False)])
    return [x.astype(rest[0].dtype) for x in results] + list(rest[len(results) :])


def reduce_whole(slots: list[Array], start: Sequence[Any], step: Callable[..., Any], axis: int) -> list[Array]:
    """`lax.reduce`, with every result used. If some are not, a StableHLO pass searches the step in exponential time."""
    return lax.optimization_barrier(list(lax.reduce(slots, list(start), step, (axis,))))


def on_cpu(f: Scalar, inputs: Sequence[Array], dtypes: Sequence[Any], shape: tuple[int, ...]) -> list[Array]:
    """Both elements hold the inputs, and the step ignores the running value, so LLVM keeps only its last turn.

    That relies on the CPU's reducing in order from the start value. It lets the loop over the batch be vectorised.
    """
    dtype, given_dtypes = _slot_dtype(inputs, dtypes), [x.dtype for x in inputs]
    slots = [jnp.broadcast_to(x.astype(dtype), (2, *shape)) for x in inputs]
    slots += [jnp.zeros((2, *shape), dtype)] * (len(dtypes) - len(slots))
    start = [np.zeros((), dtype)] * len(slots)
    results = reduce_whole(slots, start, lambda held, element: _through_slots(f, given_dtypes, element, held), 0)
    return [x.astype(own) for x, own in zip(results, dtypes, strict=False)]


def in_any_order(
    f: Scalar, inputs: Sequence[Array], dtypes: Sequence[Any], shape: tuple[int, ...], checked: bool = True
) -> list[Array]:
    """The step is commutative and associative, so this is right however a device orders the reduction.

    One element holds a member's own inputs. The other, like the start value, is empty but for the inputs that all
    members share. Where the two kinds meet, `f` is applied, and its results then outrank anything else. In a
    loop it is not `checked`, which would copy every result, and the caller checks once, by `reduces_in_full`.
    """
    dtype, given_dtypes = _slot_dtype(inputs, dtypes), [x.dtype for x in inputs]
    own, shared = ([i for i, x in enumerate(inputs) if (x.size == 1) == one] for one in (False, True))
    count = max(len(own), len(shared), len(dtypes))
    places = np.argsort(own + shared)

    def step(a: list[Array], b: list[Array]) -> list[Array]:
        stage, *high = (lax.select(a[0] >= b[0], x, y) for x, y in zip(a, b, strict=True))
        low = [lax.select(a[0] >= b[0], y, x) for x, y in zip(a[1:], b[1:], strict=True)]
        given = high[: len(own)] + low[: len(shared)]
        found = _through_slots(f, given_dtypes, [given[i] for i in places], high)
        return [lax.select(stage == _GIVEN, x, y) for x, y in zip((_DONE, *found), (stage, *high), strict=True)]

    def filled(parts: list[Array], shape: tuple[int, ...]) -> list[Array]:
        return [jnp.broadcast_to(x, shape).astype(dtype) for x in parts] + [jnp.zeros(shape, dtype)] * (
            count - len(parts)
        )

    start = [_EMPTY, *filled([inputs[i].reshape(()) for i in shared], ())]
    slots = [jnp.full(shape, _GIVEN), *filled([inputs[i] for i in own], shape)]
    padding = [(0, 0, 0)] * len(shape) + [(0, 1, 0)]
    slots = [lax.pad(x[..., None], empty, padding) for x, empty in zip(slots, start, strict=True)]
    stage, *results = reduce_whole(slots, start, step, len(shape))
    # A compiler that skipped the step, taking the padding to change nothing, must not pass off inputs as results.
    results = [jnp.where(stage == _DONE, x, np.nan) for x in results] if checked else results
    return [x.astype(own) for x, own in zip(results, dtypes, strict=False)]


def reduces_in_full() -> Array:
    """Whether `in_any_order` works on this device."""
    ones = lax.optimization_barrier(jnp.ones(2, np.float32))
    return in_any_order(lambda x: [x[0] + x[0]], [ones], [np.float32], (2,))[0][0] == 2
