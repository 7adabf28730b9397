"""How a form is held between operations, and how it passes from one precision to another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .. import _kernels as la
from .form import Form, move
from .rounding import Rounding, spacing

# Up to this dimension every entry is a leaf of its own, so that no stack or transpose is left between two operations.
SPLIT_DIM = 6

Entries = Any  # one array, or a tuple with an array for each entry of a vector or of a matrix's lower triangle


class Stored(NamedTuple):
    """The fields of a `Form`, in the working precision. `fault` alone has the dtype in which the belief answers."""

    anchor: Entries
    scale: Array
    gradient: Entries
    precision: Entries
    rounding: Rounding
    fault: Array

    @property
    def dim(self) -> int:
        return len(self.anchor) if isinstance(self.anchor, tuple) else self.anchor.shape[-1]


def split(vector: Array) -> Entries:
    return vector if vector.shape[-1] > SPLIT_DIM else tuple(jnp.unstack(vector, axis=-1))


def join(entries: Entries) -> Array:
    return jnp.stack(entries, -1) if isinstance(entries, tuple) else entries


def store(form: Form, dtype: Any) -> Stored:
    """A form as the leaves of a belief that answers in `dtype`."""
    precision, dim = form.precision, form.anchor.shape[-1]
    if dim <= SPLIT_DIM:
        flat = jnp.unstack(precision.reshape(*precision.shape[:-2], dim * dim), axis=-1)
        precision = tuple(flat[i * dim + j] for i in range(dim) for j in range(i + 1))
    rounding = lax.stop_gradient(form.rounding._replace(size=split(form.rounding.size)))
    fault = lax.stop_gradient(form.fault).astype(dtype)
    return Stored(split(form.anchor), form.scale, split(form.gradient), precision, rounding, fault)


def unpack(stored: Stored) -> Form:
    """The form, in the dtype of the leaves."""
    anchor, scale, gradient, precision, rounding, fault = stored
    if isinstance(precision, tuple):
        span = range(stored.dim)
        precision = join(tuple(precision[max(i, j) * (max(i, j) + 1) // 2 + min(i, j)] for i in span for j in span))
        precision = precision.reshape(*scale.shape, len(span), len(span))
    rounding = lax.stop_gradient(rounding._replace(size=join(rounding.size)))
    return Form(join(anchor), scale, join(gradient), precision, rounding, lax.stop_gradient(fault).astype(scale.dtype))


def convert(form: Form, dtype: Any) -> Form:
    """The form in another precision, with the error that it had and the error that this adds."""
    if narrower := np.dtype(dtype).itemsize < form.scale.dtype.itemsize:
        form = move(form, lax.stop_gradient(lax.reduce_precision(form.anchor, 8, 23)))
    coarser, form = spacing(form.scale) / float(jnp.finfo(dtype).eps), jax.tree.map(lambda x: x.astype(dtype), form)
    rounding = form.rounding._replace(size=coarser * form.rounding.size)
    return form._replace(
        rounding=rounding.adding(size=form.weights, scale=0.5 * spacing(form.scale) * jnp.abs(form.scale))
        if narrower
        else rounding
    )


def load(stored: Stored, working: Any) -> Form:
    """The form in the working precision.

    Leaves are float32 when that is the working precision, or after JAX has narrowed them, as it does to NumPy arrays
    while x64 is off. Either way the anchor and the scale may have been rounded, and that is counted.
    """
    form = unpack(stored)
    narrow, form = form.scale.dtype == np.float32, convert(form, working)
    if not narrow:
        return form
    eps = float(np.finfo(np.float32).eps)
    slip = 0.5 * eps * form.anchor
    rounding = form.rounding.shifted(la.dot(form.weights * slip, slip)).adding(scale=0.5 * eps * jnp.abs(form.scale))
    return form._replace(rounding=rounding)
