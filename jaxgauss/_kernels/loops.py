"""Running the scans of a program on small matrices, with their steps written out entry by entry.

A program is written with plain `lax.scan`, so JAX prunes and differentiates it as usual. Its scans are replaced only
at lowering. On a CPU the loops over members and steps then become one compiled function. Elsewhere each step is one
kernel over the batch, and every entry of the carry is an array of its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from . import emit, lanes
from .emit import Written
from .entries import Entry
from .one_kernel import one_function, reduces_in_full
from .primitive import uses
from .schedules import Program, Shape, Target, batches_of, in_lanes, mapped, small_matrices
from .tiles import in_tiles
from .widening import call, pruned, record_wide

T = TypeVar("T")

_FEW_MEMBERS = 64  # which leave most of an accelerator idle
_WRITTEN_DIM = 5  # above this, some steps are too long to write out, and a CPU runs a batch in lanes
_TILE_ENTRIES = 2**14  # of a program's largest arrays in one tile


def looping(
    f: Callable[..., T], args: Sequence[Any], batch: Shape, dim: int, parallel: Callable[..., T] | None = None
) -> T:
    """As `memberwise`, for an `f` that scans over matrices up to size `dim`. Results that nothing reads are pruned.

    `parallel` gives the same results in fewer steps. An accelerator runs it in place of `f` when the batch is small.
    """
    structure = jax.tree.structure(tuple(args))
    flat = parallel and (lambda *operands: jax.tree.leaves(parallel(*structure.unflatten(operands))))
    return call(f, args, [len(batch)] * structure.num_leaves, _Looping(dim, flat))


def once(f: Callable[..., T], *args: Any) -> T:
    """`f(*args)` as a scan of one step, so that inside `looping` it is written out as one kernel too."""
    return jax.tree.map(lambda x: x[0], lax.map(lambda _: f(*args), jnp.zeros(1)))


@dataclass(frozen=True)
class _Looping:
    dim: int
    parallel: Callable[..., list[Array]] | None

    def keeping(self, wanted: Sequence[bool]) -> "_Looping":
        """The schedule for some of the program's results."""
        whole = self.parallel
        return replace(self, parallel=whole and (lambda *operands: list(compress(whole(*operands), wanted))))

    @property
    def of_derivatives(self) -> "_Looping":
        return replace(self, parallel=None)

    def __call__(self, target: Target, program: Program, *operands: Array) -> list[Array]:
        batches = batches_of(program, operands)
        batch = np.broadcast_shapes(*batches)
        if self.parallel and not target.cpu and math.prod(batch) <= _FEW_MEMBERS:
            program = record_wide(self.parallel, program.in_avals)[0]
        if target.one_cpu and self.dim > _WRITTEN_DIM and math.prod(batch) > 1:
            return in_lanes(self.dim, 4 * self.dim**2, program, *operands)
        program = pruned(jax.make_jaxpr(jax.jit(partial(_with_loops, program)))(*program.in_avals))
        own = [i for i, shape in enumerate(batches) if len(shape) == len(batch) > 0 and shape[0] > 1]
        if not (target.one_cpu and own):
            return mapped(program, *operands)

        def tile(*parts: Array) -> list[Array]:
            given = dict(zip(own, parts, strict=True))
            return mapped(program, *(given.get(i, x) for i, x in enumerate(operands)))

        # What one loop stores for the next should stay in the cache.
        size = max(t.size for t in program.in_avals) * self.dim * math.prod(batch[1:])
        tiles = math.ceil(batch[0] * size / _TILE_ENTRIES)
        return in_tiles(tile, math.ceil(batch[0] / tiles), *(operands[i] for i in own))


def _with_loops(program: Program, *operands: Array) -> list[Array]:
    """Evaluate a program, with each scan as a call that gets its own schedule."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(program, "consts", ()), *operands), strict=True))

    def read(variables: Sequence[Any]) -> list[Array]:
        return [v.val if isinstance(v, Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        name, params, given = equation.primitive.name, equation.params, read(equation.invars)
        if name == "scan" and (not Scan.of(equation).carried or Scan.of(equation).written()):
            results = call(partial(lanes.bind, equation), given, [0] * len(given), Scan.of(equation))
        elif name in ("jit", "closed_call", "custom_jvp_call", "remat2") and uses(
            "scan", inner := params.get("jaxpr") or params["call_jaxpr"]
        ):
            results = _with_loops(inner, *given)
        elif name == "cond" and "branches_platforms" not in params:
            results = lax.switch(given[0], [partial(_with_loops, branch) for branch in params["branches"]], *given[1:])
        else:
            results = lanes.bind(equation, *given)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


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

    def __call__(self, target: Target, program: Program, *operands: Array) -> list[Array]:
        batches, fixed = batches_of(program, operands), self.shared + self.carried
        batch = np.broadcast_shapes(*batches)
        if target.one_cpu and math.prod(batch) and (written := self.written()):
            return self._member_by_member(written, operands, batches)
        if not self.carried:  # then time is one more batch axis
            timed = [jnp.expand_dims(x, len(batches[i])) if i < fixed else x for i, x in enumerate(operands)]
            return small_matrices(target, self.step, *timed)
        written = self.written([*batches[: self.shared], *[batch] * self.carried, *batches[fixed:]])
        return self._step_by_step(written, operands, batches, target) if written else mapped(program, *operands)

    def _slots(self, written: Written) -> tuple[list[tuple[int, int]], list[Entry]]:
        """Where each slot of the carry starts from, and its next entry. What the step neither reads nor makes anew,
        such as the upper triangle of a symmetric matrix, has no slot."""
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

        def put(x: Array, row: Array, member: Array, t: Array) -> Array:
            start = member, t, 0
            return lax.dynamic_update_slice(x, row.reshape(1, 1, -1), start, allow_negative_indices=False)

        def run(first: Array, *given: Array) -> tuple[Array, Array]:
            def step(carry: Array, member: Array, t: Array) -> tuple[Array, Array]:
                def read(x: Entry) -> Array:
                    if x.value in slots:
                        return carry[slots[x.value]].astype(x.dtype)
                    return entry_of(given[x.value[0]], x.value[1], member, t)

                values, positions = emit.packed(written, read, dtype)
                return tuple(values[np.array([positions[x] for x in part] or [0])] for part in (following, made))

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
        ends, outputs = one_function(run, jnp.stack(first, -1), *given)
        ends = dict(zip(following, jnp.unstack(ends.reshape(*batch, -1), axis=-1), strict=False))
        return [
            emit.assembled(x, ends, batch, True).astype(x.flat[0].dtype) for x in written.results[: self.carried]
        ] + [
            x.reshape(*batch, self.length, *row.shape).astype(row.flat[0].dtype)
            for x, row in zip(
                jnp.split(outputs, np.cumsum([row.size for row in rows], dtype=int).tolist(), -1), rows, strict=False
            )
        ]

    def _step_by_step(
        self, written: Written, operands: Sequence[Array], batches: Sequence[Shape], target: Target
    ) -> list[Array]:
        (places, following), batch, fixed = self._slots(written), written.batch, self.shared + self.carried
        rows = written.results[self.carried :]
        made = list(dict.fromkeys(entry for row in rows for entry in row.flat))
        dtype = np.result_type(np.float32, *(x.dtype for x in following + made))

        def padded(i: int) -> Shape:
            return (1,) * (len(batch) - len(batches[i])) + batches[i]

        def in_time(i: int, k: int) -> Array:
            return jnp.moveaxis(emit.column(operands[i], k, (*padded(i), self.length)), -1, 0)

        shared = {
            x: emit.column(operands[x.value[0]], x.value[1], x.batch)
            for x in written.inputs
            if x.value[0] < self.shared
        }
        read = [x for x in written.inputs if x.value[0] >= fixed]

        def one_step(carry: list[Array], row: list[Array]) -> tuple[list[Array], Any]:
            slots = dict(zip(places, carry, strict=True))
            inputs = {x: slots[x.value] for x in written.inputs if x.value in slots}
            values = emit.evaluate(
                written, shared | inputs | dict(zip(read, row, strict=True)), target.cpu, looped=True
            )
            carry, row = ([jnp.broadcast_to(values[x], batch) for x in part] for part in (following, made))
            return carry, jnp.stack([x.astype(dtype) for x in row]) if row else None  # one array is one launch

        # A kernel cannot write over its own input, so two steps in each turn save copying the carry.
        start = [jnp.broadcast_to(emit.column(operands[i], k, padded(i)), batch) for i, k in places]
        times, unroll = [in_time(*x.value) for x in read], 1 if target.cpu or self.length % 2 else 2
        ends, stacked = lax.scan(one_step, start, times, self.length, self.reverse, unroll)
        sound = True if target.cpu else reduces_in_full()

        def checked(x: Array, entry: Entry) -> Array:
            return jnp.where(sound, x.astype(dtype), np.nan).astype(entry.dtype)

        ends = {entry: checked(x, entry) for entry, x in zip(following, ends, strict=True)}
        outputs = {entry: checked(jnp.moveaxis(stacked[:, i], 0, -1), entry) for i, entry in enumerate(made)}
        return [emit.assembled(x, ends, batch, True) for x in written.results[: self.carried]] + [
            emit.assembled(row, outputs, (*batch, self.length), True) for row in rows
        ]
