"""A scan whose step is written out entry by entry.

On one CPU device it runs member by member, in a loop that is small enough for XLA to compile as one function. Elsewhere
each step is one kernel over the batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from . import emit, lanes
from .emit import Written
from .entries import Entry
from .one_kernel import reduces_in_full
from .schedules import Program, Shape, Target, batches_of, mapped, small_matrices

_LARGE = 4096  # members


@dataclass(frozen=True)
class Scan:
    """A scan as a schedule. The step's operands are `shared` constants, `carried` arrays and rows, in that order."""

    step: Program
    shared: int
    carried: int
    length: int
    reverse: bool

    @staticmethod
    def of(equation: JaxprEqn) -> "Scan":
        params = equation.params
        return Scan(params["jaxpr"], *lanes.scan_counts(equation), params["length"], params["reverse"])

    def written(self, batches: Sequence[Shape] | None = None) -> Written | None:
        batches = batches or [()] * len(self.step.in_avals)
        return emit.write(self.step, tuple(batches), shortcuts=False)[0] if self.length else None

    def suits(self, longest: float) -> bool:
        """Whether it is better run by this schedule than as it is."""
        written = self.written()
        return len(written.entries) <= longest if written else not self.carried

    def __call__(self, target: Target, program: Program, *operands: Array) -> list[Array]:
        batches, fixed = batches_of(program, operands), self.shared + self.carried
        batch = np.broadcast_shapes(*batches)
        if target.one_cpu and math.prod(batch) and (written := self.written()):
            return self._member_by_member(written, operands, batches)
        if not self.carried:  # then time is one more batch axis
            timed = [jnp.expand_dims(x, len(batches[i])) if i < fixed else x for i, x in enumerate(operands)]
            results = zip(small_matrices(target, self.step, *timed), self.step.out_avals, strict=True)
            return [jnp.broadcast_to(x, (*batch, self.length, *t.shape)) for x, t in results]
        written = self.written([*batches[: self.shared], *[batch] * self.carried, *batches[fixed:]])
        return (
            self._step_by_step(written, operands, batches, target)
            if written and 0 not in batch
            else mapped(program, *operands)
        )

    def _slots(self, written: Written) -> tuple[list[tuple[int, int]], list[Entry]]:
        """Where each slot of the carry starts from, as an operand and a position, and the entry that follows it.

        An entry that the step does not read needs no slot if it is a copy, as in the upper half of a symmetric matrix.
        """
        following = {
            (self.shared + i, k): entry
            for i, result in enumerate(written.results[: self.carried])
            for k, entry in enumerate(result.flat)
        }
        slots = {x.value: following[x.value] for x in written.inputs if x.value in following}
        held = set(slots.values())
        slots |= {place: entry for place, entry in following.items() if entry not in held and not held.add(entry)}
        return list(slots), list(slots.values())

    def _member_by_member(self, written: Written, operands: Sequence[Array], batches: Sequence[Shape]) -> list[Array]:
        """For one CPU device. The carry is one vector, and all steps' outputs are one array."""
        batch, fixed, types = np.broadcast_shapes(*batches), self.shared + self.carried, self.step.in_avals
        (places, following), count = self._slots(written), math.prod(batch)
        rows = written.results[self.carried :]
        made = [entry for row in rows for entry in row.flat]
        dtype = np.result_type(np.float32, *(x.dtype for x in following + made))
        slots = {place: k for k, place in enumerate(places)}

        def flat(i: int) -> Array:
            """(members, steps, entries), with a length of 1 along what it does not vary."""
            x, tail = operands[i], operands[i].shape[len(batches[i]) :]
            x = x if math.prod(batches[i]) == 1 else jnp.broadcast_to(x, batch + tail)
            return x.reshape(-1, 1 if i < fixed else self.length, types[i].size)

        def entry_of(x: Array, k: int, member: Array, t: Array) -> Array:
            start = [index if size > 1 else 0 for index, size in zip((member, t), x.shape, strict=False)]
            return lax.dynamic_slice(x, (*start, k), (1, 1, 1), allow_negative_indices=False).reshape(())

        def put(x: Array, row: Array, member: Array, t: Any) -> Array:
            start = member, t, 0
            return lax.dynamic_update_slice(x, row.reshape(1, 1, -1), start, allow_negative_indices=False)

        def run(first: Array, *given: Array) -> tuple[Array, Array]:
            def step(carry: Array, member: Array, t: Array) -> tuple[Array, Array]:
                def read(x: Entry) -> Array:
                    if x.value in slots:
                        return carry[slots[x.value]].astype(x.dtype)
                    return entry_of(given[x.value[0]], x.value[1], member, t)

                values, positions = emit.packed(written, read, dtype)
                carry, row = (values[np.array([positions[x] for x in part] or [0])] for part in (following, made))
                return carry, row

            def one_member(member: Array, state: tuple) -> tuple:
                def one_step(t: Array, state: tuple) -> tuple:
                    t = self.length - 1 - t if self.reverse else t
                    carry, row = step(state[0], member, t)
                    return carry, put(state[1], row, member, t)

                start = first[member if len(first) > 1 else 0], state[1]
                end, outputs = lax.fori_loop(0, self.length, one_step, start)
                return put(state[0], end, member, 0), outputs

            start = (
                jnp.zeros((count, 1, len(places) or 1), dtype),
                jnp.zeros((count, self.length, len(made) or 1), dtype),
            )
            return lax.fori_loop(0, count, one_member, start)

        given = [flat(i) for i in range(len(operands))]
        first = jnp.broadcast_arrays(*[given[i][:, 0, k].astype(dtype) for i, k in places] or [np.zeros(1, dtype)])
        ends, outputs = run(jnp.stack(first, -1), *given)
        ends = dict(zip(following, jnp.unstack(ends.reshape(*batch, -1), axis=-1), strict=False))
        parts = jnp.split(outputs, np.cumsum([row.size for row in rows], dtype=int).tolist(), -1)
        results = [emit.assembled(x, ends, batch, True) for x in written.results[: self.carried]]
        results += [x.reshape(*batch, self.length, *row.shape) for x, row in zip(parts, rows, strict=False)]
        return [x.astype(own.flat[0].dtype) for x, own in zip(results, written.results, strict=True)]

    def _step_by_step(
        self, written: Written, operands: Sequence[Array], batches: Sequence[Shape], target: Target
    ) -> list[Array]:
        """For any other device: a scan over time whose steps work on the whole batch."""
        (places, following), batch, fixed = self._slots(written), written.batch, self.shared + self.carried
        rows = written.results[self.carried :]
        made = list(dict.fromkeys(entry for row in rows for entry in row.flat))
        dtype = np.result_type(np.float32, *(x.dtype for x in following + made + written.inputs))

        def padded(i: int) -> Shape:
            return (1,) * (len(batch) - len(batches[i])) + batches[i]

        def in_time(i: int, k: int) -> Array:
            return jnp.moveaxis(emit.column(operands[i], k, (*padded(i), self.length)), -1, 0)

        shared = {
            x: emit.column(operands[x.value[0]], x.value[1], x.batch)
            for x in written.inputs
            if x.value[0] < self.shared
        }
        read: dict[Shape, list[Entry]] = {}  # the rows' entries, by the shape over which they vary
        for x in (x for x in written.inputs if x.value[0] >= fixed):
            read.setdefault(x.batch, []).append(x)

        def stacked_on(axis: int, arrays: list[Array]) -> Array | None:
            return jnp.stack([x.astype(dtype) for x in jnp.broadcast_arrays(*arrays)], axis) if arrays else None

        # A kernel cannot write over its own input. For a large batch, two steps in each turn save copying the carry.
        # For a small one only launches count, so the carry is one array, as the rows and the outputs always are.
        large = math.prod(batch) >= _LARGE and not (target.cpu or self.length % 2)

        def one_step(carry: Any, rows: list[Any]) -> tuple[Any, Any]:
            slots = dict(zip(places, carry, strict=True))
            inputs = {x: slots[x.value] for x in written.inputs if x.value in slots}
            inputs |= {x: row[i] for group, row in zip(read.values(), rows, strict=True) for i, x in enumerate(group)}
            inputs = {x: value.astype(x.dtype) for x, value in inputs.items()}
            values = emit.evaluate(written, shared | inputs, target.cpu, looped=True)
            carry, row = ([jnp.broadcast_to(values[x], batch) for x in part] for part in (following, made))
            return carry if large else stacked_on(0, carry), stacked_on(0, row)

        start = [jnp.broadcast_to(emit.column(operands[i], k, padded(i)), batch) for i, k in places]
        times = [stacked_on(1, [in_time(*x.value) for x in group]) for group in read.values()]
        start = start if large else stacked_on(0, start)
        ends, stacked = lax.scan(one_step, start, times, self.length, self.reverse, unroll=1 + large)
        sound = True if target.cpu else reduces_in_full()

        def checked(x: Array, entry: Entry) -> Array:
            return jnp.where(sound, x.astype(dtype), np.nan).astype(entry.dtype)

        ends = {entry: checked(x, entry) for entry, x in zip(following, ends, strict=True)}
        outputs = {entry: checked(jnp.moveaxis(stacked[:, i], 0, -1), entry) for i, entry in enumerate(made)}
        return [emit.assembled(x, ends, batch, True) for x in written.results[: self.carried]] + [
            emit.assembled(row, outputs, (*batch, self.length), True) for row in rows
        ]
