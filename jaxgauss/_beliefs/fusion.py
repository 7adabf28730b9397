"""Readings of the state, and products of many beliefs."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .. import _linalg as la
from . import construct
from .arrays import Data, common_batch
from .belief import Belief, form_of
from .form import Form, align, map_leaves, multiply_many
from .gaussian import Gaussian, accept, wrap
from .refusal import BeliefError, Fault, flag, is_traced, worst

B = TypeVar("B", bound=Belief)

_STACKED_AT_ONCE = 16


def measurement(z: Data, *, cov: Data = None, var: Data = None, std: Data = None) -> Gaussian:
    """The likelihood N(z; x, noise) of reading the state itself, as a belief over x.

    `z` is (..., d), and a NaN entry is missing. Give one of `cov` (..., d, d), `var` or `std` (a scalar,
    (..., 1) or (..., d)). Refused if `z` is infinite, or the noise is not symmetric positive definite.

    >>> jg.measurement([2.0, float("nan")], var=0.5).precision.tolist()
    [[2.0, 0.0], [0.0, 0.0]]
    """
    return accept(construct.centred("z", z, cov, var, std, gaps=True))


def fuse(beliefs: Gaussian | Sequence[Gaussian], axis: int | Sequence[int] | None = 0) -> Gaussian:
    """The product of beliefs along a batch axis, or of a list of beliefs, whose batch shapes broadcast.

    `axis` counts batch axes only, so −1 is the last of those; it may be a tuple, or None for all. A list is
    a new first axis. Sums are pairwise, so rounding does not grow with the count. No value is refused.

    >>> jg.fuse(jg.measurement([[1.0], [2.0], [6.0]], var=3.0))
    Gaussian(mean=[3], std=[1], log_evidence=-5.81913)
    """
    if (
        axis == 0
        and isinstance(beliefs, Sequence)
        and any(type(b) is not Gaussian and isinstance(b, Belief) for b in beliefs)
    ):
        return reduce(operator.mul, beliefs)  # point masses, samples or mixtures among them
    form = _batch(beliefs)
    rank = form.scale.ndim
    given = range(rank) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    axes = tuple(sorted({operator.index(i) % rank for i in given if -rank <= i < rank}))
    if len(axes) != len(given):
        raise ValueError(
            f"axis must name distinct batch axes of the batch shape {form.scale.shape}, got {axis}. The last "
            "axis of the data is the state: write N separate scalars as z[..., None]."
        )
    return wrap(_fuse(form, axes) if axes else form)


@la.compiled(1)
def _fuse(form: Form, axes: tuple[int, ...]) -> Form:
    axis, count = axes[0], math.prod(form.scale.shape[i] for i in axes)

    def merge(_: int, x: Array) -> Array:
        x = jnp.moveaxis(x, axes, range(axis, axis + len(axes)))
        return x.reshape(*x.shape[:axis], count, *x.shape[axis + len(axes) :])

    return multiply_many(
        map_leaves(merge, form),
        total=lambda x: la.batch_sum(x, axis),
        spread=lambda x: jnp.expand_dims(x, axis),
        largest=lambda x: la.batch_max(x, axis),
    )


def fuse_by(beliefs: Gaussian | Sequence[Gaussian], ids: Data, num_groups: int) -> Gaussian:
    """The product within ragged groups: member g of the result fuses the beliefs whose id is g.

    `ids` holds integers in any order, has the shape of the leading batch axes, and may be traced. Those axes
    become one of length `num_groups`. A group with no member is flat. An id outside [0, num_groups) is
    refused; when it is traced, that spoils every group, since any of them may have lost a reading.

    >>> jg.fuse_by(jg.measurement([[1.0], [5.0], [3.0]], var=1.0), [0, 1, 0], 2).mean.tolist()
    [[2.0], [5.0]]
    """
    form, groups = _batch(beliefs), operator.index(num_groups)
    ids = jnp.asarray(ids) if is_traced(ids) else np.asarray(ids)
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(
            f"ids must be integers, got dtype {ids.dtype}. Number other labels with "
            "names, ids = np.unique(labels, return_inverse=True)."
        )
    if not ids.ndim or ids.shape != form.scale.shape[: ids.ndim]:
        raise ValueError(f"ids must match the leading axes of the batch shape {form.scale.shape}, got {ids.shape}.")
    if groups < 1:
        raise ValueError(f"num_groups must be at least 1, got {groups}.")
    if isinstance(ids, np.ndarray):
        for index in np.argwhere((ids < 0) | (ids >= groups))[:1]:
            raise BeliefError(
                f"fuse_by refused at batch index {index.tolist()}: id {ids[tuple(index)]} is out of range. "
                f"Ids must lie in [0, num_groups), and num_groups is {groups}."
            )
        ids = ids.astype(np.int32)
    return wrap(_fuse_by(form, ids, groups))


@la.compiled(2)
def _fuse_by(form: Form, ids: Array, groups: int) -> Form:
    form = map_leaves(lambda _, x: x.reshape(ids.size, *x.shape[ids.ndim :]), form)
    ids = ids.ravel().astype(jnp.int32 if ids.dtype.itemsize < 4 else ids.dtype)
    stray = flag(((ids < 0) | (ids >= groups)).any(), Fault.BAD_INDEX, form.scale.dtype)
    ids = jnp.clip(ids, 0, groups - 1).astype(jnp.int32)
    return multiply_many(
        form,
        total=la.segment_sum(ids, groups),
        spread=lambda x: x[ids],
        largest=lambda x: worst(jax.ops.segment_max(x, ids, groups), stray),
    )


def where(mask: Data, a: B, b: B) -> B:
    """Member by member, `a` where the boolean `mask` holds and `b` elsewhere. Batch shapes broadcast.

    Nothing leaks from the side that is not chosen, into the value or the gradient, even if it was refused.

    >>> readings = jg.measurement([[1.0], [99.0], [3.0]], var=1.0)
    >>> jg.fuse(jg.where([True, False, True], readings, jg.Gaussian.flat(1))).mean.tolist()
    [2.0]
    """
    mask = mask if isinstance(mask, jax.Array) else jnp.asarray(mask) if is_traced(mask) else np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got dtype {mask.dtype}. Compare it first, as in mask != 0.")
    kind = type(a) if isinstance(a, Belief) else Gaussian
    return kind._of(_where(mask, form_of("a", a, kind), form_of("b", b, kind)))  # pyright: ignore[reportReturnType]


@la.compiled()
def _where(mask: Array, a: Any, b: Any) -> Any:
    if isinstance(a, Form):
        a, b = align(a, b)
    batch = common_batch(mask=mask.shape, a=a.fault.shape, b=b.fault.shape)

    def choose(x: Array, y: Array) -> Array:
        rest, dtype = x.shape[a.fault.ndim :], np.result_type(x.dtype, y.dtype)
        if rest != y.shape[b.fault.ndim :]:
            raise ValueError("a and b must have the same dimension, and as many points or components.")
        parts = mask.reshape(mask.shape + (1,) * len(rest)), x.astype(dtype), y.astype(dtype)
        return lax.select(*(jnp.broadcast_to(part, batch + rest) for part in parts))

    return jax.tree.map(choose, a, b)


def _batch(beliefs: Gaussian | Sequence[Gaussian]) -> Form:
    if not isinstance(beliefs, Sequence):
        return form_of("beliefs", beliefs, Gaussian)
    if not beliefs:
        raise ValueError("cannot fuse an empty list, which has no dimension. Start it with Gaussian.flat(dim).")
    forms = [form_of("each belief", belief, Gaussian) for belief in beliefs]
    if len(forms) <= _STACKED_AT_ONCE:
        return _stack(forms)
    # Pieces of one length share a compilation, where one call for a long list would compile for minutes.
    shapes = {form.scale.shape: form for form in forms}
    widest = align(*shapes.values(), max(forms, key=lambda form: form.scale.dtype.itemsize))[0]
    pieces = [_stack(forms[i : i + _STACKED_AT_ONCE], widest) for i in range(0, len(forms), _STACKED_AT_ONCE)]
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *pieces)


@la.compiled()
def _stack(forms: list[Form], *like: Form) -> Form:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *align(*forms, *like)[: len(forms)])
