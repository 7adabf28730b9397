"""The stored form of a belief, and the algebra on it.

    log b(x) = c + gᵀ(x − a) − ½ (x − a)ᵀ Λ (x − a)

The anchor a is any point, and is kept near the data so that c and g stay small. A newly chosen anchor has no
gradient, since the function does not depend on it.

Every rounding of Λ made while the anchor stood at aₖ bends log b by up to ½ Σᵢ wᵢ (x − aₖ)ᵢ², for weights w
about the size of the rounded entries. The sum of those terms is again a diagonal quadratic, so a belief carries
it along exactly, as `Rounding`, and each answer is judged by its value where it matters.

A member built from bad input holds finite stand-ins and a fault code, so that `where` can drop it cleanly.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .. import _linalg as la
from .arrays import common_batch
from .refusal import of_shape, worst

T = TypeVar("T")


class Rounding(NamedTuple):
    """The estimated error of log b(x), in units of eps: level + slopeᵀ(x − a) + ½ Σ curvature (x − a)²."""

    level: Float[Array, "*batch"]
    slope: Float[Array, "*batch d"]
    curvature: Float[Array, "*batch d"]


class Form(NamedTuple):
    """Every leaf has the whole batch shape, so a form can be mapped over and indexed."""

    anchor: Float[Array, "*batch d"]
    scale: Float[Array, "*batch"]  # c is scale + scale_tail, so that a long run of products loses nothing
    scale_tail: Float[Array, "*batch"]
    slope: Float[Array, "*batch d"]
    precision: Float[Array, "*batch d d"]
    rounding: Rounding
    fault: Float[Array, "*batch"]


_RANKS = Form(1, 0, 0, 1, 2, Rounding(0, 1, 1), 0)  # pyright: ignore[reportArgumentType]


def map_leaves(f: Callable[..., Array], *forms: Form) -> Form:
    """Call `f(rank, *leaves)` for each leaf, where rank counts the axes that follow the batch."""
    return jax.tree.map(f, _RANKS, *forms)


def memberwise(f: Callable[..., T], *args: Any, batches: Sequence[tuple[int, ...]] = (), dim: int = 0) -> T:
    """`f(*args)` in tiles. The arguments are forms, then others with these `batches` and matrices up to `dim`."""
    forms = args[: len(args) - len(batches)]
    shapes = [form.scale.shape for form in forms]
    if () in shapes and any([*shapes, *batches]):  # one form for the whole batch leaves no small matrices to tile
        return f(*args)
    return la.memberwise(f, max(dim, *(form.anchor.shape[-1] for form in forms)), *args, batches=[*shapes, *batches])


def broadcast(form: Form, batch_shape: tuple[int, ...], dtype: Any) -> Form:
    cast = map_leaves(lambda rank, x: la.broadcast_batch(x, batch_shape, rank).astype(dtype), form)
    widened = float(jnp.finfo(form.scale.dtype).eps / jnp.finfo(dtype).eps)
    if widened <= 1:
        return cast
    # A wider dtype does not undo the rounding that the narrow one did.
    return cast._replace(rounding=jax.tree.map(lambda x: widened * x, cast.rounding))


def fresh(
    anchor: Array,
    scale: Array,
    slope: Array,
    precision: Array,
    fault: Array,
    size: Array | None = None,
    misfit: Array | float = 0.0,
) -> Form:
    """A form from parts that broadcast. `size` and `misfit` are the sizes of the terms behind diag Λ and c."""
    size = jnp.abs(la.diagonal(precision)) if size is None else size
    rounding = lax.stop_gradient(Rounding(0.5 * jnp.abs(scale) + misfit, jnp.zeros_like(size), size))
    batch = jnp.broadcast_shapes(anchor.shape[:-1], scale.shape, slope.shape[:-1], precision.shape[:-2], fault.shape)
    return broadcast(Form(anchor, scale, jnp.zeros_like(scale), slope, precision, rounding, fault), batch, scale.dtype)


def error_growth(form: Form, step: Array) -> Float[Array, "*batch d"]:
    """Terms that sum to the rise in `rounding.level` over a step, the step's own rounding included."""
    (_, slope, curvature), g, step = lax.stop_gradient((form.rounding, form.slope, step))
    return (slope + 0.5 * curvature * step) * step + 0.5 * jnp.abs(g * step)


def _travel(form: Form, step: Array) -> tuple[Array, Array]:
    """Terms that sum to the rise in log b over a step, and the slope at its end."""
    pull = la.matvec(form.precision, step)
    return (form.slope - 0.5 * pull) * step, form.slope - pull


def move(form: Form, step: Array) -> Form:
    """The same function about anchor + step, with the change in c left in `scale_tail`."""
    rise, slope = _travel(form, step)
    level, error_slope, curvature = form.rounding
    level = level + la.pairwise_sum(error_growth(form, step), -1)
    rounding = Rounding(level, error_slope + curvature * lax.stop_gradient(step), curvature)
    return form._replace(scale_tail=form.scale_tail + la.pairwise_sum(rise, -1), slope=slope, rounding=rounding)


def _weights(form: Form) -> Array:
    return lax.stop_gradient(jnp.abs(la.diagonal(form.precision)))


def _ratio(top: Array, bottom: Array) -> Array:
    return top / jnp.where(bottom > 0, bottom, 1)


def add_at(anchor: Array, a: Form, b: Form) -> Form:
    """The product of two forms of one batch shape, about a given anchor."""
    a, b = move(a, anchor - a.anchor), move(b, anchor - b.anchor)
    scale, lost = la.two_sum(a.scale, b.scale)
    scale, tail = la.two_sum(scale, lost + a.scale_tail + b.scale_tail)
    rounding = jax.tree.map(jnp.add, a.rounding, b.rounding)
    # An addition errs by up to half a spacing of its result, unless one term is zero.
    wa, wb = _weights(a), _weights(b)
    added = jnp.where((wa > 0) & (wb > 0), 0.25 * (wa + wb), 0)
    rounding = rounding._replace(curvature=rounding.curvature + added)
    return Form(anchor, scale, tail, a.slope + b.slope, a.precision + b.precision, rounding, worst(a.fault, b.fault))


def multiply(a: Form, b: Form) -> Form:
    """The product of two forms of one batch shape, about their anchors' average weighted by diag Λ."""
    wa, wb = _weights(a), _weights(b)
    # Stepping from the sharper side leaves its anchor exactly in place when the other is vague. Dividing
    # last leaves no multiply-add, which XLA might round differently in each kernel that needs the anchor.
    from_a = a.anchor + _ratio(wb * (b.anchor - a.anchor), wa + wb)
    from_b = b.anchor + _ratio(wa * (a.anchor - b.anchor), wa + wb)
    return add_at(lax.stop_gradient(jnp.where(wa >= wb, from_a, from_b)), a, b)


def power(form: Form, exponent: Float[Array, "*batch"]) -> Form:
    """b(x) to a power, which has the form's batch shape."""
    size = lax.stop_gradient(jnp.abs(exponent))
    level, error_slope, curvature = form.rounding
    # Negating is exact. Any other factor rounds every entry once more.
    inexact = jnp.where(size == 1, 0, 0.5 * size)
    rounding = Rounding(
        size * level + inexact * lax.stop_gradient(jnp.abs(form.scale)),
        size[..., None] * error_slope,
        size[..., None] * curvature + inexact[..., None] * _weights(form),
    )
    scale, tail, slope = exponent * form.scale, exponent * form.scale_tail, exponent[..., None] * form.slope
    fault = jnp.where(exponent == 0, of_shape(form.fault), form.fault)
    return Form(form.anchor, scale, tail, slope, exponent[..., None, None] * form.precision, rounding, fault)


def rescale(form: Form, log_factor: Array, fault: Array) -> Form:
    """b(x) times a constant, which may bring a fault. Both have the form's batch shape."""
    scale, tail = la.two_sum(form.scale, form.scale_tail + log_factor)
    return form._replace(scale=scale, scale_tail=tail, fault=worst(form.fault, fault))


def align(*forms: Form, **batch_shapes: tuple[int, ...]) -> list[Form]:
    """Give forms over one state a common batch shape and dtype."""
    dims = [form.anchor.shape[-1] for form in forms]
    if len(set(dims)) > 1:
        raise ValueError(f"beliefs must have the same dimension, got {sorted(set(dims))}.")
    shapes = {form.scale.shape: i for i, form in enumerate(forms)}
    batch = common_batch(**{f"belief {i}": shape for shape, i in shapes.items()}, **batch_shapes)
    dtype = max((form.scale.dtype for form in forms), key=lambda dtype: dtype.itemsize)
    return [broadcast(form, batch, dtype) for form in forms]


def multiply_many(
    form: Form,
    total: Callable[[Any], Any],
    spread: Callable[[Array], Array],
    largest: Callable[[Array], Array],
) -> Form:
    """Products within groups of members.

    `total` and `largest` reduce members to groups, and `spread` hands a group's value back to its members.
    """
    level, error_slope, curvature = lax.stop_gradient(form.rounding)
    # Curvature is about diag Λ, and its weighted average is the anchor that adds the least error and no slope.
    weight, moment = total((curvature, curvature * lax.stop_gradient(form.anchor)))
    anchor = lax.stop_gradient(_ratio(moment, weight))
    step = spread(anchor) - form.anchor
    rise, slope, growth = total((*_travel(form, step), error_growth(form, step)))
    scale, level = total((form.scale + form.scale_tail, level))
    scale, level = scale + la.pairwise_sum(rise, -1), level + la.pairwise_sum(growth, -1)
    rounding = lax.stop_gradient(Rounding(level, total(error_slope), 1.5 * weight))
    fault = largest(lax.stop_gradient(form.fault))
    return Form(anchor, scale, jnp.zeros_like(scale), slope, total(form.precision), rounding, fault)
