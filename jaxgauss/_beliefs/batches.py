"""Choosing, indexing and joining along batch axes. These move members about, and change none."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

from .. import _kernels as la
from .._core import Checkable, Data, common_batch, is_traced, static_shape
from .coordinates import concrete
from .faults import Fault
from .stored import Stored, load, store

Shape = tuple[int, ...]

_JOINED_AT_ONCE = 16


def _combine(f: Callable[..., Array], trees: Sequence[Any], batches: Sequence[Shape], targets: Sequence[Shape]) -> Any:
    """`f` of the trees' matching leaves, in one dtype, with their batch axes broadcast to `targets`."""

    def is_stored(node: Any) -> bool:
        return isinstance(node, Stored)

    def widest(*nodes: Any) -> list:
        """A belief with float32 leaves must keep its larger rounding error among float64 ones."""
        if not is_stored(nodes[0]) or len({node.scale.dtype for node in nodes}) == 1:
            return list(nodes)
        return [store(load(node, np.float64), node.fault.dtype) for node in nodes]

    def leaf(*leaves: Array) -> Array:
        shapes, dtype = {x.shape[len(own) :] for x, own in zip(leaves, batches, strict=True)}, np.result_type(*leaves)
        if len(shapes) > 1:
            raise ValueError(mismatch)
        return f(
            *(jnp.broadcast_to(x.astype(dtype), batch + min(shapes)) for x, batch in zip(leaves, targets, strict=True))
        )

    mismatch = "the operands must have the same dimension, as many points, components or steps, and the same options."
    if len({jax.tree.structure(tree) for tree in trees}) > 1:
        raise ValueError(mismatch)
    return jax.tree.map(lambda *nodes: jax.tree.map(leaf, *widest(*nodes)), *trees, is_leaf=is_stored)


def _batch_shapes(what: str, operands: Sequence[Any]) -> tuple[Shape, ...]:
    kinds = sorted({type(x).__name__ for x in operands})
    if len(kinds) != 1 or not isinstance(operands[0], Checkable):
        raise TypeError(
            f"{what} takes one or more beliefs, models or results, all of one kind, got {kinds}. Wrap readings in "
            "measurement, and turn other beliefs into a Gaussian with moment_match."
        )
    return tuple(x._batch_shape for x in operands)


def where[C: Checkable](mask: Data, a: C, b: C) -> C:
    """Member by member, `a` where the boolean `mask` holds and `b` elsewhere. Batch shapes broadcast.

    `a` and `b` are beliefs, linear models or result objects, of one kind. Nothing leaks from the side that is not
    chosen, into the value or the gradient, even if it was refused.

    >>> readings = jg.measurement([[1.0], [99.0], [3.0]], var=1.0)
    >>> jg.fuse(jg.where([True, False, True], readings, jg.Gaussian.flat(1))).mean.tolist()
    [2.0]
    """
    if np.ma.isMaskedArray(mask) and np.ma.is_masked(mask):
        raise ValueError("mask has masked entries, which choose neither side. Fill them, as in mask.filled(False).")
    mask = mask if isinstance(mask, jax.Array) else jnp.asarray(mask) if is_traced(mask) else np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got dtype {mask.dtype}. Compare it first, as in mask != 0.")
    return _where(_batch_shapes("where", (a, b)), mask, *type(a)._alike([a, b]))


@la.compiled_wide(0)
def _where(batches: tuple[Shape, ...], mask: Array, a: Any, b: Any) -> Any:
    batch = common_batch(mask=mask.shape, a=batches[0], b=batches[1])

    def choose(mask: Array, *trees: Any) -> Any:
        def leaf(x: Array, y: Array) -> Array:
            return jnp.where(jnp.broadcast_to(mask, batch).reshape(batch + (1,) * (x.ndim - len(batch))), x, y)

        return _combine(leaf, trees, batches, (batch, batch))

    return la.wide(choose, mask, a, b)


def stack[C: Checkable](beliefs: Sequence[C], axis: int = 0) -> C:
    """One batch from a list of beliefs, along a new batch axis. Their batch shapes broadcast.

    `axis` counts batch axes only, so −1 is the last of those. Linear models and result objects stack too.

    >>> jg.stack([jg.measurement(1.0, std=1.0), jg.measurement(5.0, std=2.0)]).std.tolist()
    [[1.0], [2.0]]
    """
    batches = _batch_shapes("stack", beliefs := list(beliefs))
    batch = common_batch(**{f"belief {batches.index(shape)}": shape for shape in set(batches)})
    return _join(beliefs, [batch] * len(beliefs), _axis(axis, len(batch) + 1), jnp.stack)


def concatenate[C: Checkable](beliefs: Sequence[C], axis: int = 0) -> C:
    """Batches of beliefs, end to end along a batch axis. Their other batch axes must match.

    >>> len(jg.concatenate([jg.Gaussian.flat(2, 3), jg.Gaussian.flat(2, 4)]))
    7
    """
    batches = _batch_shapes("concatenate", beliefs := list(beliefs))
    axis = _axis(axis, len(batches[0]))
    if len({(len(batch), batch[:axis], batch[axis + 1 :]) for batch in batches}) > 1:
        raise ValueError(f"batch shapes must match except along axis {axis}, got {sorted(set(batches))}.")
    return _join(beliefs, batches, axis, jnp.concatenate)


def _axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ValueError(
            f"axis must name one of the {rank} batch axes of the result, got {axis}. Single beliefs need stack."
        )
    return axis % rank


def _join(trees: list, targets: Sequence[Shape], axis: int, how: Callable[..., Array]) -> Any:
    """Pieces of one length share a compilation, where one call for a long list would compile for minutes."""
    if len(trees) <= _JOINED_AT_ONCE:
        trees = type(trees[0])._alike(trees)
        return _join_few(tuple(x._batch_shape for x in trees), tuple(targets), axis, how, trees)
    cuts = [slice(i, i + _JOINED_AT_ONCE) for i in range(0, len(trees), _JOINED_AT_ONCE)]
    return concatenate([_join(trees[cut], targets[cut], axis, how) for cut in cuts], axis)


@la.compiled_wide(0, 1, 2, 3)
def _join_few(batches: tuple, targets: tuple, axis: int, how: Callable[..., Array], trees: list) -> Any:
    return la.wide(lambda trees: _combine(lambda *leaves: how(leaves, axis), trees, batches, targets), trees)


def reshape(stored: Any, given: tuple) -> Any:
    wanted = static_shape(given[0] if len(given) == 1 else given)
    try:
        return _reshape(np.empty(stored.fault.shape, np.dtype([])).reshape(wanted).shape, stored)
    except ValueError:
        raise ValueError(f"cannot reshape the batch shape {stored.fault.shape} into {wanted}.") from None


@la.compiled_wide(0)
def _reshape(shape: Shape, stored: Any) -> Any:
    return la.wide(lambda s: jax.tree.map(lambda x: x.reshape(shape + x.shape[s.fault.ndim :]), s), stored)


def _parsed(shape: Shape, index: Any) -> tuple[tuple, Shape, list]:
    """An index as a static pattern, the shape that it picks, and positions, which are data so as not to recompile."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = [p if isinstance(p, Tracer | slice) or p is None or p is ... else concrete(p) for p in parts]
    # JAX clamps a position that is out of range, so NumPy judges the index first, on an array with no data.
    try:
        picked = np.empty(shape, np.dtype([]))[
            (*(np.zeros(p.shape, p.dtype) if isinstance(p, Tracer) else p for p in parts),)
        ]
    except IndexError as error:
        raise IndexError(f"indexing applies to the batch shape {shape}: {error}") from None
    pattern, positions = [], []
    for part in parts:
        if isinstance(part, np.ndarray | Tracer):
            arrays = np.nonzero(part) if part.dtype == bool else (part,)
            pattern += ["position"] * len(arrays)
            positions += arrays
        else:
            pattern.append((part.start, part.stop, part.step) if isinstance(part, slice) else part)
    return tuple(pattern), picked.shape, positions


def _index(pattern: tuple, positions: list[Array], trailing: int) -> tuple:
    """The index for a leaf that has `trailing` axes after the batch's."""
    given = iter(positions)
    index = tuple(next(given) if p == "position" else slice(*p) if isinstance(p, tuple) else p for p in pattern)
    return index + (slice(None),) * (trailing if ... in pattern else 0)


def take(stored: Any, index: Any) -> Any:
    pattern, _, positions = _parsed(stored.fault.shape, index)
    return _take(pattern, stored, positions)


@la.compiled_wide(0)
def _take(pattern: tuple, stored: Any, positions: list[Array]) -> Any:
    def gather(stored: Any, positions: list[Array]) -> Any:
        def leaf(x: Array, fill: int = 0) -> Array:
            index = _index(pattern, positions, x.ndim - stored.fault.ndim)
            return x.at[index].get(mode="fill", fill_value=fill) if positions else x[index]

        return jax.tree.map(leaf, stored)._replace(fault=leaf(stored.fault, int(Fault.BAD_INDEX)))

    return la.wide(gather, stored, positions)


def put(stored: Any, index: Any, members: Any) -> Any:
    pattern, picked, positions = _parsed(stored.fault.shape, index)
    if common_batch(index=picked, members=members.fault.shape) != picked:
        raise ValueError(f"the index picks the batch shape {picked}, which {members.fault.shape} members do not fit.")
    return _put(pattern, picked, stored, members, positions)


@la.compiled_wide(0, 1)
def _put(pattern: tuple, picked: Shape, stored: Any, members: Any, positions: list[Array]) -> Any:
    batch = stored.fault.shape

    def scatter(trees: tuple, positions: list[Array]) -> Any:
        def leaf(x: Array, new: Array) -> Array:
            return x.at[_index(pattern, positions, x.ndim - len(batch))].set(new, mode="drop")

        return _combine(leaf, trees, (batch, members.fault.shape), (batch, picked))

    return la.wide(scatter, (stored, members), positions)
