"""Writing a program on small arrays out as a graph of scalar operations, one for each entry.

An array becomes a NumPy array of `Entry` objects, so slicing, stacking and transposing cost nothing at run time. Equal
expressions are made once, and known zeros and ones are folded away, so diagonal and symmetric matrices cost what they
should. Only the library's own arithmetic comes through here.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from jax.extend.core import Literal

MOST_ENTRIES = 256  # of one array

Rule = Callable[..., Any]  # of the graph, the operands and the primitive's parameters
RULES: dict[str, Rule] = {}

# The scalar operations by their names in `lax`, with what computes them on constants.
_SCALAR: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: getattr(np, name) for name in ("log", "exp", "sqrt", "sign", "bitwise_and", "bitwise_or", "bitwise_not")},
    **{"div": np.divide, "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite, "rsqrt": lambda x: x**-0.5},
}
_COMMUTING = {"add", "mul", "max", "min", "eq", "ne", "bitwise_and", "bitwise_or"}
_TESTS = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}


class NotSmall(Exception):
    """The program has a large array, too many operations, or a primitive with no rule here."""


class Entry:
    """An input, a constant, or an operation on earlier entries. `batch` is the shape over which it varies."""

    __slots__ = ("args", "batch", "depth", "dtype", "graph", "name", "number", "value")

    def __init__(self, graph: "Graph", name: str, args: tuple, dtype: Any, batch: tuple, value: Any = None) -> None:
        self.graph, self.name, self.args, self.dtype, self.batch, self.value = graph, name, args, dtype, batch, value
        self.number, self.depth = len(graph.entries), max((x.depth + 1 for x in args), default=0)

    def apply(self, name: str, *others: Any) -> "Entry":
        return self.graph.apply(name, self, *(x if type(x) is Entry else self.like(x) for x in others))

    def like(self, number: float) -> "Entry":
        return self.graph.constant(number, self.dtype)

    def equals(self, number: float) -> bool:
        return self.name == "constant" and self.value == number

    def __add__(self, other: Any) -> "Entry":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Entry":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Entry":
        return self.apply("mul", other)


class Graph:
    """Entries in the order in which they were made, which is one in which they can be computed."""

    def __init__(self, rank: int, limit: int, shortcuts: bool) -> None:
        self.entries: dict[Any, Entry] = {}
        self.assumed: Entry | None = None  # whether all the shortcuts that were taken hold
        self._shared, self._limit, self._shortcuts = (1,) * rank, limit, shortcuts

    def shortcut(self, conditions: np.ndarray) -> Entry:
        """Decide a branch while writing: for the shortcut, and then remember its conditions, or for the general way."""
        for condition in conditions.flat if self._shortcuts else ():
            self.assumed = condition if self.assumed is None else self.assumed.apply("bitwise_and", condition)
        return self.constant(self._shortcuts, bool)

    def _entry(self, key: Any, *fields: Any) -> Entry:
        if key not in self.entries:
            if len(self.entries) > self._limit:
                raise NotSmall
            self.entries[key] = Entry(self, *fields)
        return self.entries[key]

    def input(self, place: tuple[int, int], dtype: Any, batch: tuple[int, ...]) -> Entry:
        return self._entry(place, "input", (), dtype, self._shared[len(batch) :] + batch, place)

    def constant(self, number: Any, dtype: Any) -> Entry:
        value = np.dtype(dtype).type(number)
        return self._entry((value.dtype, value.tobytes()), "constant", (), value.dtype, self._shared, value)

    def apply(self, name: str, *args: Entry, dtype: Any = None) -> Entry:
        dtype = np.dtype(bool) if name in _TESTS else args[-1].dtype if dtype is None else dtype
        if name != "select" and all(x.name == "constant" for x in args):
            with np.errstate(all="ignore"):
                return self.constant(_SCALAR.get(name, lambda x: x)(*(x.value for x in args)), dtype)
        if name in _COMMUTING:  # in one order, with a constant last
            args = tuple(sorted(args, key=lambda x: (x.name == "constant", x.number)))
        batch = args[0].batch
        for other in (x.batch for x in args if x.batch != batch):
            batch = tuple(n if m == 1 else m for n, m in zip(batch, other, strict=True))
        return _simpler(name, *args) or self._entry((name, dtype, *args), name, args, dtype, batch)

    def array(self, x: Any, dtype: Any) -> np.ndarray:
        return _each(lambda number: self.constant(number, dtype), np.asarray(x))

    def run(self, program: Any, *operands: np.ndarray) -> list[np.ndarray]:
        """Evaluate a jaxpr, closed or not, on arrays of entries."""
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known |= {v: self.array(x, v.aval.dtype) for v, x in zip(jaxpr.constvars, consts, strict=True)}

        def read(variables: Sequence[Any]) -> list[np.ndarray]:
            return [self.array(v.val, v.aval.dtype) if isinstance(v, Literal) else known[v] for v in variables]  # pyright: ignore[reportAttributeAccessIssue]

        for equation in jaxpr.eqns:
            if equation.primitive.name not in RULES or any(v.aval.size > MOST_ENTRIES for v in equation.outvars):
                raise NotSmall
            results = RULES[equation.primitive.name](self, *read(equation.invars), **equation.params)
            results = results if equation.primitive.multiple_results else [results]
            known.update(zip(equation.outvars, (np.asarray(x, object) for x in results), strict=True))
        return read(jaxpr.outvars)


def _simpler(name: str, first: Entry, *rest: Entry) -> Entry | None:
    """An entry that the operation is known to equal. A zero that is known while writing stays zero beside a NaN."""
    last = rest[-1] if rest else first
    if name == "select":
        return rest[0] if first.equals(True) or rest[0] is last else last if first.equals(False) else None
    if (
        name in ("add", "sub", "bitwise_or")
        and last.equals(0)
        or name in ("mul", "div", "bitwise_and")
        and last.equals(1)
    ):
        return first
    if name in ("mul", "bitwise_and") and last.equals(0) or name == "bitwise_or" and last.equals(1):
        return last
    if name in ("max", "min", "bitwise_and", "bitwise_or") and first is last or name == "div" and first.equals(0):
        return first
    if name == "mul" and last.equals(0.5) and first.name == "add" and first.args[0] is first.args[1]:
        return first.args[0]  # the symmetric part of a symmetric matrix
    return first.like(0) if name == "sub" and first is last else None


def _each(f: Callable[..., Entry], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(f, len(arrays), 1)(*arrays), object)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _elementwise(name: str, graph: Graph, *operands: np.ndarray, **_: Any) -> np.ndarray:
    return _each(partial(graph.apply, name), *operands)


def _reduction(name: str, graph: Graph, x: np.ndarray, axes: tuple[int, ...], **_: Any) -> np.ndarray:
    if not x.size:
        raise NotSmall
    terms = np.moveaxis(x, axes, range(len(axes)))
    return reduce(partial(_elementwise, name, graph), terms.reshape(-1, *terms.shape[len(axes) :]))


RULES |= {name.removeprefix("bitwise_"): partial(_elementwise, name) for name in _SCALAR}
RULES |= {f"reduce_{name.removeprefix('bitwise_')}": partial(_reduction, name) for name in _COMMUTING}
RULES |= {
    "add_any": RULES["add"],
    "reduce_sum": RULES["reduce_add"],
    "select_n": lambda graph, which, no, yes: _elementwise("select", graph, which, yes, no),
    "square": lambda graph, x: x * x,
    "stop_gradient": lambda graph, x: x,
    "optimization_barrier": lambda graph, *x: x,
    "reshape": lambda graph, x, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "squeeze": lambda graph, x, dimensions: x.squeeze(dimensions),
    "transpose": lambda graph, x, permutation: x.transpose(permutation),
    "rev": lambda graph, x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda graph, *x, dimension: np.concatenate(x, dimension),
    "stack": lambda graph, *x, axis: np.stack(x, axis),
    "unstack": lambda graph, x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda graph, x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "iota": lambda graph, dtype, shape, dimension, **_: graph.array(np.indices(shape)[dimension], dtype),
}


@rule("convert_element_type")
def _convert(graph: Graph, x: np.ndarray, new_dtype: Any, **_: Any) -> np.ndarray:
    return _each(lambda entry: entry if entry.dtype == new_dtype else graph.apply("convert", entry, dtype=new_dtype), x)


@rule("integer_pow")
def _power(graph: Graph, x: np.ndarray, y: int) -> np.ndarray:
    one = _each(lambda entry: entry.like(1), x)
    power = reduce(partial(_elementwise, "mul", graph), [x] * abs(y), one)
    return power if y >= 0 else _elementwise("div", graph, one, power)


@rule("broadcast_in_dim")
def _broadcast(graph: Graph, x: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, [i for i in range(len(shape)) if i not in broadcast_dimensions]), shape)


@rule("slice")
def _slice(
    graph: Graph, x: np.ndarray, start_indices: tuple, limit_indices: tuple, strides: tuple | None
) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


@rule("pad")
def _pad(graph: Graph, x: np.ndarray, value: np.ndarray, padding_config: tuple) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        places = before + np.arange(x.shape[axis]) * (between + 1)
        size, rows = before + max(len(places) * (between + 1) - between, 0) + after, np.moveaxis(x, axis, 0)
        padded, inside = np.full((size, *rows.shape[1:]), value), (places >= 0) & (places < size)
        padded[places[inside]] = rows[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


@rule("jit", "closed_call", "custom_jvp_call", "remat2")
def _call(graph: Graph, *operands: np.ndarray, **params: Any) -> list[np.ndarray]:
    return graph.run(params.get("jaxpr") or params["call_jaxpr"], *operands)


@rule("cond")
def _cond(graph: Graph, index: np.ndarray, *operands: np.ndarray, branches: tuple, **_: Any) -> list[np.ndarray]:
    if index.item().name != "constant":
        raise NotSmall
    return graph.run(branches[index.item().value], *operands)
