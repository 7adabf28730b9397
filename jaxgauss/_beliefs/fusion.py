"""Readings of the state, and products of many beliefs."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._core import BeliefError, Data, is_traced
from .batches import stack
from .belief import Belief, stored_of
from .gaussian import Gaussian, centred, wrap
from .grouping import along_axes, within_groups
from .noise import named_noise
from .robust import weights
from .stored import Stored


def measurement(z: Data, *, cov: Data = None, var: Data = None, std: Data = None, chol: Data = None) -> Gaussian:
    """The likelihood N(z; x, noise) of reading the state itself, as a belief over x.

    `z` is (..., d), and a NaN entry is missing. Give one of `cov` (..., d, d), its lower factor `chol` (..., d, d),
    `var` or `std` (a scalar, (..., 1) or (..., d)). Refused if `z` is infinite, or the noise is not positive definite.

    >>> jg.measurement([2.0, float("nan")], var=0.5).precision.tolist()
    [[2.0, 0.0], [0.0, 0.0]]
    """
    return centred("z", z, named_noise(cov, var, std, chol), gaps=True)


def fuse(
    beliefs: Gaussian | Sequence[Gaussian], axis: int | Sequence[int] | None = 0, *, robust: bool = False
) -> Gaussian:
    """The product of beliefs along a batch axis, or of a list of beliefs, whose batch shapes broadcast.

    `axis` counts batch axes only, so −1 is the last of those; it may be a tuple, or None for all. A list is
    a new first axis. Sums are pairwise, so rounding does not grow with the count. No value is refused.
    With `robust`, the `outliers` lose their weight.

    >>> jg.fuse(jg.measurement([[1.0], [2.0], [6.0]], var=3.0))
    Gaussian(mean=[3], std=[1], log_evidence=-5.81913)
    """
    if (
        axis == 0
        and not robust
        and isinstance(beliefs, Sequence)
        and any(type(b) is not Gaussian and isinstance(b, Belief) for b in beliefs)
    ):
        return reduce(operator.mul, beliefs)  # point masses, samples or mixtures among them
    stored = _batch(beliefs)
    axes = _axes(stored, axis)
    if robust and stored.fault.size:
        stored = (wrap(stored) ** weights(stored, *_groups_along(stored, axes)))._stored
    return wrap(along_axes(axes, stored) if axes else stored)


def _axes(stored: Stored, axis: int | Sequence[int] | None) -> tuple[int, ...]:
    rank = stored.fault.ndim
    given = range(rank) if axis is None else axis if isinstance(axis, Sequence) else (axis,)
    axes = tuple(sorted({operator.index(i) % rank for i in given if -rank <= i < rank}))
    if len(axes) != len(given):
        raise ValueError(
            f"axis must name distinct batch axes of the batch shape {stored.fault.shape}, got {axis}. The last "
            "axis of the data is the state: write N separate scalars as z[..., None]."
        )
    return axes


def _groups_along(stored: Stored, axes: tuple[int, ...]) -> tuple[np.ndarray, int]:
    shape = [1 if i in axes else n for i, n in enumerate(stored.fault.shape)]
    return np.broadcast_to(np.arange(math.prod(shape), dtype=np.int32).reshape(shape), stored.fault.shape), math.prod(
        shape
    )


def fuse_by(beliefs: Gaussian | Sequence[Gaussian], ids: Data, num_groups: int, *, robust: bool = False) -> Gaussian:
    """The product within ragged groups: member g of the result fuses the beliefs whose id is g.

    `ids` holds integers in any order, has the shape of the leading batch axes, and may be traced. Those axes become one
    of length `num_groups`. A belief whose id is −1, masked or NA is left out, even if it was refused, and a group with
    no member is flat. Any other id outside [0, num_groups) is refused; when it is traced, that spoils every group,
    since any of them may have lost a reading. With `robust`, the `outliers` lose their weight.

    >>> jg.fuse_by(jg.measurement([[1.0], [5.0], [3.0], [99.0]], var=1.0), [0, 1, 0, -1], 2).mean.tolist()
    [[2.0], [5.0]]
    """
    stored = _batch(beliefs)
    ids, groups = _groups_by(stored, ids, num_groups)
    if robust and stored.fault.size:
        stored = (wrap(stored) ** weights(stored, ids, groups))._stored
    return wrap(within_groups(groups, stored, ids))


def outliers(
    beliefs: Gaussian | Sequence[Gaussian],
    axis: int | Sequence[int] | None = 0,
    *,
    ids: Data = None,
    num_groups: int = 0,
) -> Bool[Array, "*batch"]:
    """Which readings lose their weight in a robust `fuse` along `axis`, or in a robust `fuse_by` with these `ids`.

    In each product, the reading that disagrees most with the others is dropped while it fails their `gate` at 0.9999.
    If two are left and disagree, either may be wrong: both count as outliers, and are widened until their product
    covers them both. Gradients treat these choices as fixed.

    >>> readings = jg.measurement([[1.0], [2.0], [40.0], [3.0]], var=1.0)
    >>> jg.outliers(readings).tolist(), jg.fuse(readings, robust=True).mean.tolist()
    ([False, False, True, False], [2.0])
    """
    stored = _batch(beliefs)
    groups = _groups_along(stored, _axes(stored, axis)) if ids is None else _groups_by(stored, ids, num_groups)
    return weights(stored, *groups) < 1 if stored.fault.size else jnp.zeros(stored.fault.shape, bool)


def _groups_by(stored: Stored, ids: Data, num_groups: int) -> tuple[Any, int]:
    groups = operator.index(num_groups)
    if np.ma.isMaskedArray(ids) and ids.dtype.kind in "iu":
        ids = ids.astype(np.int64).filled(-1)
    elif hasattr(ids, "fillna") and getattr(getattr(ids, "dtype", None), "kind", "") in ("i", "u"):
        ids = ids.astype("Int64").fillna(-1)  # pyright: ignore[reportAttributeAccessIssue]
    ids = jnp.asarray(ids) if is_traced(ids) else np.asarray(ids)
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(
            f"ids must be integers, got dtype {ids.dtype}. Number other labels with ids, names = pd.factorize(labels) "
            "or names, ids = np.unique(labels, return_inverse=True)."
        )
    if not ids.ndim or ids.shape != stored.fault.shape[: ids.ndim]:
        raise ValueError(f"ids must match the leading axes of the batch shape {stored.fault.shape}, got {ids.shape}.")
    if groups < 1:
        raise ValueError(f"num_groups must be at least 1, got {groups}.")
    if isinstance(ids, np.ndarray):
        for index in np.argwhere((ids < -1) | (ids >= groups))[:1]:
            raise BeliefError(
                f"fuse_by refused at batch index {index.tolist()}: id {ids[tuple(index)]} is out of range. "
                f"Ids must lie in [0, num_groups) or be −1 for no group, and num_groups is {groups}."
            )
        ids = ids.astype(np.int32)
    return ids, groups


def _batch(beliefs: Gaussian | Sequence[Gaussian]) -> Stored:
    if isinstance(beliefs, Sequence) and not beliefs:
        raise ValueError("cannot fuse an empty list, which has no dimension. Start it with Gaussian.flat(dim).")
    return stored_of("beliefs", stack(beliefs) if isinstance(beliefs, Sequence) else beliefs, Gaussian)
