"""Products of many stored beliefs, along axes or within ragged groups."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .. import _kernels as la
from .._core import flag, worst
from .faults import Fault
from .form import move, multiply, share
from .rounding import Rounding, spacing
from .stored import SPLIT_DIM, Entries, Stored, join, load, split, store, unpack

_FEW = 16  # beliefs that an accelerator multiplies one into the next


@la.compiled_wide(0)
def along_axes(axes: tuple[int, ...], stored: Stored) -> Stored:
    axis, count = axes[0], math.prod(stored.fault.shape[i] for i in axes)

    def merge(x: Array) -> Array:
        x = jnp.moveaxis(x, axes, range(axis, axis + len(axes)))
        return x.reshape(*x.shape[:axis], count, *x.shape[axis + len(axes) :])

    def along(stored: Stored) -> Stored:
        stored = _in_working_precision(jax.tree.map(merge, stored))
        total, spread = partial(la.sums_and_maxima, axis=axis), partial(jnp.expand_dims, axis=axis)
        add_up = partial(_add_up, total=total, spread=spread, additions=math.log2(max(count, 1)))
        if stored.dim > SPLIT_DIM or not 1 < count <= _FEW:
            return add_up(stored)
        return _in_one_pass(axis, add_up, stored)

    return la.wide(along, stored)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_one_pass(axis: int, add_up: Callable[..., Stored], stored: Stored) -> Stored:
    """A few small beliefs multiply one into the next, so that whatever makes them need never store them."""
    working = stored.scale.dtype

    def times(a: Stored, b: Stored) -> Stored:
        return store(multiply(unpack(a), unpack(b)), working)

    product = la.reduce_by(times, stored._replace(fault=stored.fault.astype(working)), axis, add_up)
    return product._replace(fault=product.fault.astype(stored.fault.dtype))


@partial(_in_one_pass.defjvp, symbolic_zeros=True)
def _in_one_pass_jvp(
    axis: int, add_up: Callable[..., Stored], primals: tuple, tangents: tuple
) -> tuple[Stored, Stored]:
    """The derivative is that of the sum about the same anchor."""
    product = _in_one_pass(axis, add_up, *primals)
    return product, la.jvp_of_moving(partial(add_up, anchor=lax.stop_gradient(product.anchor)), primals, tangents)[1]


@la.compiled_wide(0)
def within_groups(groups: int, stored: Stored, ids: Array) -> Stored:
    def within(stored: Stored, ids: Array) -> Stored:
        stored = _in_working_precision(jax.tree.map(lambda x: x.reshape(ids.size, *x.shape[ids.ndim :]), stored))
        ids = ids.ravel().astype(np.int32 if ids.dtype.itemsize < 4 else ids.dtype)
        stray = flag(((ids >= groups) | ((ids < 0) & (ids + 1 != 0))).any(), Fault.BAD_INDEX)
        ids = jnp.where(ids < 0, groups, jnp.minimum(ids, groups)).astype(
            np.int32
        )  # one more group takes those with none
        summed, additions = la.segment_sum(ids, groups + 1)

        def total(terms: Any, others: Any) -> tuple[Any, Any]:
            return _together(summed, terms), _together(
                lambda x: jnp.maximum(jax.ops.segment_max(x, ids, groups + 1), 0), others
            )

        additions = jnp.expand_dims(additions, range(1, stored.fault.ndim))
        product = _add_up(stored, total, lambda x: x[ids], additions)
        product = jax.tree.map(lambda x: x[:groups], product)
        return product._replace(fault=worst(product.fault, stray))

    return la.wide(within, stored, ids)


def _together(f: Callable[[Array], Array], tree: Any) -> Any:
    """`f` of every leaf, in one call for those that are alike, since a scatter has a large fixed cost."""
    leaves, structure = jax.tree.flatten(tree)
    results = {}
    for kind in dict.fromkeys((x.shape, x.dtype) for x in leaves):
        alike = {i: x for i, x in enumerate(leaves) if (x.shape, x.dtype) == kind}
        results |= zip(alike, jnp.unstack(f(jnp.stack(list(alike.values()), 1)), axis=1), strict=True)
    return structure.unflatten([results[i] for i in range(len(leaves))])


def _in_working_precision(stored: Stored) -> Stored:
    """Beliefs whose leaves can be added as they are. Those with float32 leaves now count their narrowing."""
    dtype = stored.fault.dtype
    return (
        stored
        if stored.scale.dtype == la.working_dtype(dtype) == np.float64
        else store(load(stored, la.working_dtype(dtype)), dtype)
    )


def _common_anchor(stored: Stored, total: Callable[..., Any]) -> Entries:
    """For each group, the average of its anchors weighted by `size`, as in `multiply`."""
    size, anchors = lax.stop_gradient((stored.rounding.size, stored.anchor))
    (size, moment), _ = total((size, jax.tree.map(jnp.multiply, size, anchors)), ())
    return jax.tree.map(share, moment, size)


def _add_up(
    stored: Stored, total: Callable[..., Any], spread: Callable[[Array], Array], additions: Any, anchor: Entries = None
) -> Stored:
    """Products within groups of members: each moves to its group's anchor, and there they add.

    `total(terms, others)` gives each group's sums of the first and maxima of the second, `spread` hands a group's value
    back to its members, and `additions` is about how many of those a term goes through.
    """

    def moved(member: Stored, anchor: Entries) -> tuple:
        form = move(unpack(member), join(anchor))
        error = form.rounding.scale + spacing(form.scale) * jnp.abs(lax.stop_gradient(form.scale))
        return form.scale, split(form.gradient), error

    anchor = _common_anchor(stored, total) if anchor is None else anchor
    shared, working, (size, relative, _, signed) = jax.tree.map(spread, anchor), stored.scale.dtype, stored.rounding
    batches = stored.fault.shape, jax.tree.leaves(shared)[0].shape[: stored.fault.ndim]
    terms = *la.memberwise(moved, (stored, shared), batches), stored.precision, lax.stop_gradient(size)
    others = lax.stop_gradient((relative, signed, stored.fault.astype(working)))
    (scale, gradient, error, precision, size), (relative, signed, fault) = total(terms, others)
    product = Stored(
        anchor, scale, gradient, precision, Rounding(size, relative, error, signed), fault.astype(stored.fault.dtype)
    )
    return product._replace(rounding=lax.stop_gradient(_after_sums(product, 0.25 * jnp.asarray(additions, working))))


def _after_sums(product: Stored, growth: Array) -> Rounding:
    """The rounding of a product, with that of its own sums."""
    size, _, error, _ = rounding = product.rounding
    if isinstance(size, tuple):
        size = tuple(x + growth * jnp.abs(product.precision[i * (i + 3) // 2]) for i, x in enumerate(size))
    else:
        size += jnp.broadcast_to(growth, error.shape)[..., None] * jnp.abs(la.diagonal(product.precision))
    return rounding._replace(size=size, scale=error + growth * spacing(error) * jnp.abs(product.scale))
