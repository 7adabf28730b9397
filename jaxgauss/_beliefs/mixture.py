"""Weighted sums of Gaussian beliefs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import _linalg as la
from . import readout
from .arrays import Data, Inputs, common_batch, static_shape
from .belief import Belief, form_of, require_model
from .dirac import Dirac, Point, scaled
from .form import Form, align, broadcast, map_leaves, multiply, rescale
from .gaussian import Gaussian, wrap
from .linear import LinearGaussian
from .readout import Answer, Logarithm
from .refusal import Fault, answer, flag, of_shape, poison, refuse, worst
from .weights import Moments, choose, chosen, log_sum, log_weights_of, pool, weighs

MAX_COMPONENTS = 2**20


class Blend(NamedTuple):
    components: Form  # of batch shape (*batch, k)
    log_weights: Float[Array, "*batch k"]
    fault: Float[Array, "*batch"]


class Mixture(Belief):
    """Σₖ exp(log_weights[k]) components[k](x), with each component's scale included.

    `components` is a Gaussian whose last batch axis counts them, or a list of Gaussians. `log_weights` (..., k)
    default to log(1/k); they need not be normalised, and may be −inf. Components may be improper, as in a
    likelihood, but then the mixture has no weights, moments or evidence. In a product, each component's weight
    follows its evidence. A mixture has at most 2²⁰ components.

    >>> either = jg.Mixture(jg.Gaussian.from_moments([[-5.0], [5.0]], var=1.0))
    >>> np.round((either * jg.measurement(4.0, var=1.0)).weights, 3).tolist()
    [0.0, 1.0]
    """

    _form: Blend

    def __init__(self, components: Gaussian | Sequence[Gaussian], log_weights: Data = None) -> None:
        if isinstance(components, Sequence) and components:
            form = _stack([form_of("each component", component, Gaussian) for component in components])
        else:
            form = form_of("components", components, Gaussian)
        inputs = None if log_weights is None else Inputs(form.scale.dtype, log_weights=log_weights)
        blend = _blend(form, *((inputs.array("log_weights"), inputs.lost("log_weights")) if inputs else (None,)))
        self._form = refuse("belief", blend, blend.fault)

    @property
    def dim(self) -> int:
        return self._form.components.anchor.shape[-1]

    @property
    def size(self) -> int:
        """The number of components."""
        return self._form.log_weights.shape[-1]

    @property
    def components(self) -> Gaussian:
        """The components, along a last batch axis, with their own scales but not their `log_weights`."""
        form = self._form.components
        return wrap(form._replace(fault=worst(form.fault, self._form.fault[..., None])))

    @property
    def log_weights(self) -> Float[Array, "*batch k"]:
        """The factors on `components`, as given. For the probability of each component, see `weights`."""
        logs = self._form.log_weights
        return refuse("log_weights", *answer(jnp.where(weighs(logs), logs, -jnp.inf), self._form.fault))

    @property
    def weights(self) -> Float[Array, "*batch k"]:
        """The probability of each component: its weight times its evidence, scaled to sum to 1."""
        return refuse("weights", *_read(self._form, "weights"))

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """log ∫ of the mixture."""
        return refuse("log_evidence", *_read(self._form, "log_evidence"))

    @property
    def mean(self) -> Float[Array, "*batch d"]:
        return refuse("mean", *_read(self._form, "mean"))

    @property
    def cov(self) -> Float[Array, "*batch d d"]:
        return refuse("cov", *_read(self._form, "cov"))

    def log_value(self, x: Data) -> Float[Array, "*batch"]:
        """The log of the mixture at `x` (..., d), scale included."""
        inputs = Inputs(self.dtype, x=x)
        return refuse("log_value", *_log_value(self._form, inputs.vector("x"), inputs.remainder("x"), False))

    def log_prob(self, x: Data) -> Float[Array, "*batch"]:
        """The log of the normalised density at `x` (..., d)."""
        inputs = Inputs(self.dtype, x=x)
        return refuse("log_prob", *_log_value(self._form, inputs.vector("x"), inputs.remainder("x"), True))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Float[Array, "..."]:
        """Draws of shape `shape` + batch + (d,). Gradients reach the chosen components, but not the weights."""
        return refuse("sample", *_sample(self._form, key, static_shape(shape)))

    def marginal(self, index: Any) -> "Mixture":
        return self._with(self.components.marginal(index))

    def predict(self, model: LinearGaussian) -> "Mixture":
        return self._with(self.components.predict(_for_each_component(model)))

    def update(self, model: LinearGaussian, y: Data) -> "Mixture":
        inputs = Inputs(self.dtype, *require_model(model)._dtypes, y=y)
        y, lost = (None if x is None else x[..., None, :] for x in (inputs.vector("y"), inputs.remainder("y")))
        return self._with(_for_each_component(model)._observed_by(self.components, y, lost))

    def _with(self, components: Gaussian) -> "Mixture":
        return self._of(_blend(components._form, self._form.log_weights.astype(components.dtype)))

    def __mul__(self, other: "Gaussian | Mixture | Dirac") -> Any:
        """Two mixtures give a component for each pair; `reduce_mixture` brings the count back down."""
        if isinstance(other, Dirac):
            return Dirac._of(_weigh(other._form, self._form))
        if isinstance(other, Gaussian):
            return self._with(self.components * other[..., None])
        return self._of(_multiply(self._form, other._form)) if isinstance(other, Mixture) else NotImplemented

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return self._describe("size", "dim")

    def _check(self, proper: bool) -> None:
        live = weighs(self._form.log_weights)
        refuse("belief", None, of_shape(jnp.where(live, self._form.components.fault, 0)).max(-1))
        super()._check(proper)


def _for_each_component(model: LinearGaussian) -> LinearGaussian:
    return jax.tree.map(partial(jnp.expand_dims, axis=len(require_model(model).batch_shape)), model)


def _require_count(count: int) -> None:
    if not 1 <= count <= MAX_COMPONENTS:
        raise ValueError(
            f"a mixture must have from 1 to {MAX_COMPONENTS} components, got {count}. Call reduce_mixture "
            "between products."
        )


@la.compiled()
def _stack(forms: list[Form]) -> Form:
    return map_leaves(lambda rank, *leaves: jnp.stack(leaves, -1 - rank), *align(*forms))


@la.compiled()
def _blend(form: Form, given: Array | None, lost: Array | None = None) -> Blend:
    if not form.scale.ndim:
        raise ValueError("components must have a last batch axis that counts them, or be a list; got one belief.")
    count, dtype = form.scale.shape[-1], form.scale.dtype if given is None else given.dtype
    _require_count(count)
    logs, fault = log_weights_of(given, count, dtype)
    fault = worst(fault, flag(~weighs(logs).any(-1), Fault.NO_WEIGHT, dtype))
    shape = common_batch(components=form.scale.shape, log_weights=logs.shape)
    blend = Blend(broadcast(form, shape, dtype), jnp.broadcast_to(logs, shape), jnp.broadcast_to(fault, shape[:-1]))
    return blend if lost is None else _keeping(blend, jnp.broadcast_to(lost, shape))


def _keeping(blend: Blend, lost: Array) -> Blend:
    """Put what rounding took from the log weights into the components' scales."""
    form = blend.components
    return blend._replace(components=rescale(form, jnp.where(weighs(blend.log_weights), lost, 0), form.fault))


@la.compiled()
def _multiply(a: Blend, b: Blend) -> Blend:
    count = a.log_weights.shape[-1] * b.log_weights.shape[-1]
    _require_count(count)
    batch = common_batch(a=a.fault.shape, b=b.fault.shape)
    rows = map_leaves(lambda rank, x: jnp.expand_dims(x, -1 - rank), a.components)
    columns = map_leaves(lambda rank, x: jnp.expand_dims(x, -2 - rank), b.components)
    pairs = multiply(*align(rows, columns))
    dtype = pairs.scale.dtype
    logs, lost = la.two_sum(
        *jnp.broadcast_arrays(a.log_weights[..., None].astype(dtype), b.log_weights[..., None, :].astype(dtype))
    )
    pairs, logs, lost = jax.tree.map(
        lambda x: x.reshape(*batch, count, *x.shape[len(batch) + 2 :]), (pairs, logs, lost)
    )
    return _keeping(Blend(pairs, logs, worst(a.fault.astype(dtype), b.fault.astype(dtype))), lost)


class Parts(NamedTuple):
    """A mixture as probabilities and moments."""

    total: Logarithm
    shares: Float[Array, "*batch k"]
    moments: Moments  # of each component
    inverse: la.Inverse
    fault: Float[Array, "*batch"]  # of anything normalised

    def pooled(self) -> Moments:
        return pool(jnp.exp(self.shares), *self.moments)


def parts_of(blend: Blend, root: bool = False) -> Parts:
    form = blend.components
    solved = readout.solve(form, root)
    total, shares, fault = log_sum(blend.log_weights, readout.integral(form, solved))
    total = total._replace(fault=worst(total.fault, blend.fault))
    matters = jnp.exp(shares) > jnp.finfo(shares.dtype).eps
    fault = worst(fault, blend.fault, jnp.where(matters, readout.mean_fault(form, solved), 0).max(-1))
    return Parts(
        total, shares, Moments(form.anchor, solved.inverse.solution, solved.inverse.matrix), solved.inverse, fault
    )


@la.compiled(1)
def _read(blend: Blend, what: str) -> Answer:
    parts = parts_of(blend)
    if what == "log_evidence":
        return parts.total.judged()
    anchor, offset, cov = parts.pooled()
    return answer({"weights": jnp.exp(parts.shares), "mean": anchor + offset, "cov": cov}[what], parts.fault)


def mixture_value(blend: Blend, x: Array, remainder: Array | None) -> Logarithm:
    common_batch(belief=blend.fault.shape, x=x.shape[:-1])
    terms = readout.value_at(blend.components, x[..., None, :], None if remainder is None else remainder[..., None, :])
    total, *_ = log_sum(blend.log_weights.astype(x.dtype), terms)
    return total._replace(fault=worst(total.fault, blend.fault.astype(x.dtype)))


@la.compiled(3)
def _log_value(blend: Blend, x: Array, remainder: Array | None, normalised: bool) -> Answer:
    if not normalised:
        return mixture_value(blend, x, remainder).judged()
    common_batch(belief=blend.fault.shape, x=x.shape[:-1])
    point = x[..., None, :], None if remainder is None else remainder[..., None, :]
    parts, (logs, faults) = parts_of(blend), readout.raw_score(True, blend.components, point)
    total, *_ = log_sum(parts.shares.astype(x.dtype), Logarithm(logs, jnp.zeros_like(logs), faults))
    return answer(total.value, total.fault, parts.fault.astype(x.dtype))


@la.compiled()
def _weigh(point: Point, blend: Blend) -> Point:
    dtype = np.result_type(point.scale.dtype, blend.fault.dtype)
    return scaled(point, mixture_value(blend, point.value.astype(dtype), point.remainder.astype(dtype)))


@la.compiled(2)
def _sample(blend: Blend, key: Array, shape: tuple[int, ...]) -> Answer:
    parts, (which, noise) = parts_of(blend, root=True), jax.random.split(key)
    positions = choose(which, parts.shares, shape)
    means = poison(parts.moments.anchor + parts.moments.offset, parts.fault)
    mean, root = (chosen(x, positions, blend.fault.ndim) for x in (means, parts.inverse.root))  # pyright: ignore[reportArgumentType]
    return mean + la.matvec(root, jax.random.normal(noise, mean.shape, mean.dtype)), parts.fault
