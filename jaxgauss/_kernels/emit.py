"""Running a program that was written out: each entry becomes an elementwise operation over the batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.interpreters import mlir
from jaxtyping import Array

from . import one_kernel
from .entries import MOST_ENTRIES, Entry, Graph, NotSmall
from .primitive import on_its_own
from .tiles import FEWEST_LANES, in_tiles

Shape = tuple[int, ...]

_MOST_OPERATIONS = 4000  # beyond which compiling takes seconds
_WORTH_A_BRANCH = 8  # operations that a shortcut must save for each result, all of which a branch has to store
_ONE_KERNEL = 1000  # operations that XLA will fuse on an accelerator, where a branch costs more than they do
_LOOPED_KERNEL = 100  # the same in a loop, where XLA makes a kernel of each result that is stored
# Every operation in a CPU kernel costs about half a microsecond at each call of the program, whether it runs or not.
_FEWEST_MEMBERS = 512
_LONGEST = 1800  # operations in one CPU kernel, beyond which its compile time soars
_DEEPEST = 32  # operations in a row that a CPU may fuse into a concatenation
_MOST_SCRATCH = 3_000_000  # entries; the allocator maps a larger buffer afresh at every call, page by page
_SLAB_ENTRIES = 2**18
_MOST_SLOTS = 96  # XLA fuses nothing into a reduction that has more operands


class Written(NamedTuple):
    results: list[np.ndarray]  # of entries
    entries: list[Entry]  # all that they need, in order
    batch: Shape

    @property
    def cost(self) -> int:
        """The operations that each member does for itself."""
        return sum(entry.batch == self.batch for entry in self.entries)

    @property
    def inputs(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.name == "input"]

    @property
    def slots(self) -> int:
        """How many arrays go into one kernel for it, or come out."""
        return max(len(self.inputs), len({entry for result in self.results for entry in result.flat}))


def written_out(
    program: Any,
    operands: Sequence[Array],
    batches: Sequence[Shape],
    cpu: bool,
    tiles: bool,
    as_arrays: Callable[..., list[Array]],
    looped: bool,
) -> list[Array]:
    """One member's program on a whole batch. What is too large to write out goes to `as_arrays(*operands)`.

    A program with shortcuts is written twice. If they save enough, it first runs as if all of them held, and runs again
    the general way only if one did not. `looped` is as for `evaluate`.
    """

    def run(written: Written | None, operands: Sequence[Array] = operands) -> list[Array]:
        if written is None:
            return as_arrays(*operands)
        return _in_slabs(written, operands, batches, looped) if tiles else _run(written, operands, cpu, looped and cpu)

    def fusable(shortcuts: bool) -> tuple[Written | None, bool]:
        written, hopeful = write(program, tuple(batches), shortcuts)
        return written if written and written.slots <= _MOST_SLOTS else None, hopeful

    quick, hopeful = fusable(shortcuts=True)
    if quick is None or not hopeful:
        return run(quick)
    general, _ = fusable(shortcuts=False)
    if cpu and general is not None and general.cost > _LONGEST and math.prod(general.batch) < _FEWEST_MEMBERS:
        general = None  # outside a kernel, so many operations would compile more slowly than arrays do
    if general is not None and not (
        cpu and general.cost - quick.cost > _WORTH_A_BRANCH * sum(x.size for x in quick.results)
    ):
        return run(general)
    *results, held = run(quick)
    # Without the barrier, XLA would turn a branch of elementwise operations into a select, and always run it.
    return lax.cond(held.all(), lambda: results, lambda: run(general, lax.optimization_barrier(operands)))


def reduce_by[T](f: Callable[[T, T], T], members: T, axis: int, on_cpu: Callable[[T], T]) -> T:
    """Reduce a short axis in one kernel, by a commutative and associative `f` whose identity is all zeros.

    The leaves have one shape and dtype, and `f` takes them as scalars. It has no derivative. `on_cpu` gets the same
    result another way, since a CPU does not vectorise such a reduction.
    """
    leaves, structure = jax.tree.flatten(members)
    zeros = [np.zeros((), x.dtype) for x in leaves]
    program = jax.make_jaxpr(f)(*[structure.unflatten(zeros)] * 2)
    written, _ = write(program, ((),) * len(program.in_avals), shortcuts=False)
    assert written is not None

    def in_one_kernel(members: T) -> T:
        found = one_kernel.reduce_whole(
            jax.tree.leaves(members), zeros, lambda a, b: _run(written, [*a, *b], False), axis
        )
        return structure.unflatten(found)

    return lax.platform_dependent(members, cpu=on_cpu, default=in_one_kernel)


@lru_cache(maxsize=4)
def write(program: Any, batches: tuple[Shape, ...], shortcuts: bool) -> tuple[Written | None, bool]:
    """The program's entries, and whether it took a shortcut. If so, a last result says where all of those held."""
    batch = np.broadcast_shapes(*batches)
    if 0 in batch or any(not 0 < t.size <= MOST_ENTRIES for t in (*program.in_avals, *program.out_avals)):
        return None, False
    graph = Graph(len(batch), 3 * _MOST_OPERATIONS, shortcuts)
    try:
        inputs = [
            np.array([graph.input((i, k), t.dtype, own) for k in range(t.size)], object).reshape(t.shape)
            for i, (t, own) in enumerate(zip(program.in_avals, batches, strict=True))
        ]
        results = graph.run(program, *inputs)
    except NotSmall:
        return None, False
    results += [] if graph.assumed is None else [np.asarray(graph.assumed, object)]
    wanted = {entry for result in results for entry in result.flat}
    entries = _ancestors(graph.entries.values(), wanted)
    if len(entries) > _MOST_OPERATIONS:
        return None, False
    return Written(results, entries, batch), graph.assumed is not None


def _in_slabs(written: Written, operands: Sequence[Array], batches: Sequence[Shape], looped: bool) -> list[Array]:
    """On one CPU, a kernel writes a slot for each input. If most are not results, it does so in a cache-sized slab."""
    inputs = len(written.inputs)
    outputs, batch = len({entry for result in written.results for entry in result.flat}), written.batch
    rows = max(_SLAB_ENTRIES // (inputs * math.prod(batch[1:])), 1)
    if not batch or inputs * math.prod(batch) < _MOST_SCRATCH or 3 * outputs > inputs or not _costly(written.entries):
        return _run(written, operands, True, looped)
    sliced = [i for i, own in enumerate(batches) if len(own) == len(batch) and own[0] > 1]

    def slab(*parts: Array) -> list[Array]:
        given = dict(zip(sliced, parts, strict=True))
        return _run(written, [given.get(i, x) for i, x in enumerate(operands)], True, rows=rows)

    return in_tiles(slab, rows, *(operands[i] for i in sliced))


def _costly(entries: list[Entry]) -> bool:
    return any(entry.name in ("div", "log", "sqrt") for entry in entries)


def _ancestors(entries: Iterable[Entry], wanted: Iterable[Entry]) -> list[Entry]:
    """Those of `entries` that are wanted or that the wanted ones need, in order."""
    entries, needed = list(entries), set(wanted)
    for entry in reversed(entries):
        needed.update(entry.args if entry in needed else ())
    return [entry for entry in entries if entry in needed]


def _run(
    written: Written, operands: Sequence[Array], cpu: bool, looped: bool = False, rows: int | None = None
) -> list[Array]:
    """The operands may be a slab of the batch, with only so many `rows` along its first axis."""

    def cut(shape: Shape) -> Shape:
        return shape if rows is None else (min(shape[0], rows), *shape[1:])

    inputs = {x: column(operands[x.value[0]], x.value[1], cut(x.batch)) for x in written.inputs}
    values = evaluate(written, inputs, cpu, looped)
    return [assembled(result, values, cut(written.batch), cpu) for result in written.results]


def evaluate(written: Written, inputs: dict[Entry, Array], cpu: bool, looped: bool = False) -> dict[Entry, Any]:
    """The values of the results' entries. `looped` says that this runs many times in each call of the program.

    Operations are grouped by the shape over which they vary, so that what members share is computed once.
    """
    values: dict[Entry, Any] = {x: x.value for x in written.entries if x.name == "constant"} | inputs
    groups: dict[Shape, list[Entry]] = {}
    for entry in written.entries:
        if entry.args:
            groups.setdefault(entry.batch, []).append(entry)
    pieces, wanted = [], {entry for result in written.results for entry in result.flat}
    for shape in sorted(groups, key=lambda shape: -shape.count(1)):
        pieces += _pieces(groups[shape], wanted) if cpu else [groups[shape]]
    home = {entry: i for i, piece in enumerate(pieces) for entry in piece}
    leaving = {x for entry in written.entries for x in entry.args if home.get(x) != home[entry]}
    leaving |= wanted
    for piece in pieces:
        outputs = [entry for entry in piece if entry in leaving]
        shared = [entry for entry in written.entries if entry.args and entry.batch != piece[0].batch]
        values.update(zip(outputs, _run_piece(piece, shared, outputs, values, cpu, looped), strict=True))
    return values


def packed(written: Written, read: Callable[[Entry], Array], dtype: np.dtype) -> tuple[Array, dict[Entry, int]]:
    """One member's results in one vector, and the position of each entry, for a step of a loop on a CPU.

    XLA compiles a loop as one function only if no part of it has over eight kernels. So each piece is a branch of its
    own, which reads its inputs afresh and makes one vector.
    """
    wanted = dict.fromkeys(entry for result in written.results for entry in result.flat)
    pieces = _pieces([entry for entry in written.entries if entry.args], set(wanted)) or [[]]
    vector, positions = jnp.zeros(0, dtype), {}
    for i, piece in enumerate(pieces):
        later = {x for rest in pieces[i + 1 :] for entry in rest for x in entry.args}
        outputs = [entry for entry in piece if entry in wanted or entry in later]
        outputs += [entry for entry in wanted if not (entry.args or i)]
        inputs = _inputs_of(piece, outputs)

        def run(piece: list = piece, inputs: list = inputs, outputs: list = outputs, vector: Array = vector) -> Array:
            given = [vector[positions[x]].astype(x.dtype) if x.args else read(x) for x in inputs]
            operations = partial(_straight, piece, inputs, outputs)
            return jnp.stack(one_kernel.on_cpu(operations, given or [vector.sum()], [dtype] * len(outputs), ()))

        made = on_its_own(run) if len(pieces) > 1 else run()
        positions.update({entry: len(vector) + k for k, entry in enumerate(outputs)})
        vector = jnp.concatenate([vector, made])
    return vector, positions


def _inputs_of(group: list[Entry], outputs: Sequence[Entry] = ()) -> list[Entry]:
    own, needed = set(group), [*(x for entry in group for x in entry.args), *outputs]
    return list(dict.fromkeys(x for x in needed if x not in own and x.name != "constant"))


def _pieces(group: list[Entry], wanted: set[Entry]) -> list[list[Entry]]:
    """Cut operations, in order, into runs that are short enough for a CPU kernel and have few enough slots."""
    last_use = {x: i for i, entry in enumerate(group) for x in entry.args} | dict.fromkeys(wanted, len(group))
    longest, pieces, start = math.ceil(len(group) / (math.ceil(len(group) / _LONGEST) or 1)), [], 0
    while start < len(group):
        made, inputs, outputs, end = set(), set(), set(), start + 1
        for i, entry in enumerate(group[start : start + longest + longest // 4], start):
            inputs.update(x for x in entry.args if x not in made and x.name != "constant")
            outputs.difference_update(x for x in entry.args if last_use[x] == i)
            made.add(entry)
            outputs.add(entry)
            if max(len(inputs), len(outputs)) <= _MOST_SLOTS and (i < start + longest or i + 1 == len(group)):
                end = i + 1
        pieces.append(group[start:end])
        start = end
    return pieces


def _run_piece(
    group: list[Entry], shared: list[Entry], outputs: list[Entry], values: dict[Entry, Any], cpu: bool, looped: bool
) -> list[Array]:
    """The `outputs` of operations that all vary over one shape. `shared` are those that vary over other shapes."""

    inputs = _inputs_of(group)
    shape = np.broadcast_shapes(*(values[x].shape for x in inputs))
    costly = (
        _costly(group) and math.prod(shape) >= (FEWEST_LANES if looped else _FEWEST_MEMBERS)
        if cpu
        else len(group) > _ONE_KERNEL
    )
    if not (costly or looped and not cpu and len(group) > _LOOPED_KERNEL) or len(outputs) == 1:
        return _straight(group, inputs, outputs, [jnp.broadcast_to(values[x], shape) for x in inputs])
    # Each input costs the kernel a slot, so it repeats shared work if that takes fewer.
    whole = _ancestors(shared, inputs) + group
    if max(len(_inputs_of(whole)), len(outputs)) < len(inputs):
        group, inputs = whole, _inputs_of(whole)
    kernel = one_kernel.on_cpu if cpu else partial(one_kernel.in_any_order, checked=not looped)
    return kernel(
        partial(_straight, group, inputs, outputs), [values[x] for x in inputs], [x.dtype for x in outputs], shape
    )


def column(operand: Array, position: int, batch: Shape) -> Array:
    if operand.size == math.prod(batch):
        return operand.reshape(batch)
    return lax.index_in_dim(operand.reshape(*batch, -1), position, len(batch), False)


def assembled(result: np.ndarray, values: dict[Entry, Any], batch: Shape, cpu: bool) -> Array:
    parts = {entry: jnp.broadcast_to(values[entry], batch) for entry in result.flat}
    if result.size == 1:
        return parts[result.item()].reshape(batch + result.shape)
    # XLA would finish the work inside the concatenation. A GPU then reads float64 intermediates, and a CPU computes a
    # shared term again for each use, which takes time exponential in the depth.
    stored = [entry for entry in parts if not cpu or entry.depth > _DEEPEST]
    parts.update(zip(stored, lax.optimization_barrier([parts[entry] for entry in stored]), strict=True))
    columns = {entry: lax.reshape(part, (*batch, 1)) for entry, part in parts.items()}
    return lax.concatenate([columns[entry] for entry in result.flat], len(batch)).reshape(batch + result.shape)


def _straight(group: list[Entry], inputs: list[Entry], outputs: list[Entry], given: Sequence[Array]) -> list[Array]:
    """The operations as they are, on arrays of one shape."""
    return _operations.bind(*given, group=tuple(group), inputs=tuple(inputs), outputs=tuple(outputs))


def _lower_operations(context: Any, *given: Any, group: tuple, inputs: tuple, outputs: tuple) -> list[Any]:
    """Tracing thousands of `lax` calls would take as long as compiling them, so they go straight to StableHLO."""
    values, shape = dict(zip(inputs, given, strict=False)), context.avals_in[0].shape

    def array_of(dtype: np.dtype) -> Any:
        return ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(dtype))

    for x in dict.fromkeys([*(x for entry in group for x in entry.args), *outputs]):
        if x.name == "constant":
            values[x] = hlo.broadcast_in_dim(array_of(x.dtype), mlir.ir_constant(np.asarray(x.value)), [])
    for entry in group:
        args = [values[x] for x in entry.args]
        if entry.name == "convert":
            values[entry] = hlo.convert(array_of(entry.dtype), *args)
        elif entry.name in ("eq", "ne", "lt", "le", "gt", "ge"):
            values[entry] = hlo.compare(args[0], args[1], hlo.ComparisonDirectionAttr.get(entry.name.upper()))
        else:
            values[entry] = getattr(hlo, _STABLEHLO.get(entry.name) or entry.name)(*args)
    return [values[entry] for entry in outputs]


_STABLEHLO = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negate", "exp": "exponential"},
    **{"max": "maximum", "min": "minimum", "bitwise_and": "and_", "bitwise_or": "or_", "bitwise_not": "not_"},
}
_operations = Primitive("jaxgauss_operations")
_operations.multiple_results = True
_operations.def_abstract_eval(lambda x, *_, outputs, **__: [ShapedArray(x.shape, entry.dtype) for entry in outputs])
mlir.register_lowering(_operations, _lower_operations)
