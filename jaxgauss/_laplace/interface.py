"""The Laplace upgrades: a belief from a point, from a minimum, from a least-squares fit or from a root."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import _kernels as la
from .._beliefs import (
    Dirac,
    Form,
    Gaussian,
    Noise,
    Point,
    Stored,
    blocks,
    named_noise,
    opened,
    read,
    stored_of,
    wrap,
)
from .._core import Data, Function, Inputs, as_arguments, float_dtypes, is_data, is_traced, of_shape, refuse
from .layout import Layout, Start, leaves_of, start_at
from .losses import Loss, Observations, loss_threshold
from .problems import Dense, Energy, Field, LeastSquares
from .result import LaplaceResult
from .upgrade import expand, upgrade

MAX_STEPS = 2000


def laplace_at(energy: Callable[..., Array], x: Any, *, args: Any = (), free: Any = None) -> Gaussian:
    """exp(−E − gᵀu − ½ uᵀHu) for u the step from `x`: the second-order expansion of exp(−energy(x, *args)).

    `x` is a pytree of arrays or a `Dirac`, which may be a batch. It need not be a mode. The belief is over the
    `free` coordinates, and is improper if H has flat directions. Refused at a saddle, or if anything is not finite.

    >>> jg.laplace_at(lambda x: 2 * ((x - 3) ** 2).sum(), [0.0])
    Gaussian(mean=[3], std=[0.5], log_evidence=0.22579...)
    """
    args = as_arguments(args)

    def one(x: Any, fault: Array | None = None) -> Stored:
        start = start_at("x", x, Inputs(*float_dtypes(args), **leaves_of("x", x)), free)
        fault = jnp.asarray(0 if fault is None else of_shape(fault), start.free.dtype)
        return expand(_energy(start, energy, args), start.free, fault)

    points = isinstance(x, Dirac)
    stored = la.over_batch(one, x.batch_shape)(read(x, _point), x._stored.fault) if points else one(x)
    return wrap(refuse("laplace_at", stored, stored.fault))


def laplace(
    energy: Callable[..., Array],
    x0: Any,
    *,
    args: Any = (),
    free: Any = None,
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
) -> LaplaceResult:
    """Minimise `energy(x, *args)` from `x0` by Newton's method in a trust region, and expand it there.

    The belief's precision is the Hessian, and its evidence is Laplace's estimate of log ∫ exp(−energy). `x0` is a
    pytree of arrays; coordinates outside `free` are held at it. Use `vmap` for a batch. The belief is refused if
    the search fails, unless `allow_unconverged`.

    >>> result = jg.laplace(lambda x: (jnp.exp(x) - 4 * x).sum(), [0.0])
    >>> bool(result.converged), result.belief
    (True, Gaussian(mean=[1.38629], std=[0.5], log_evidence=1.77097))
    """
    args, start, _ = _open(x0, args, free, None)
    return _search(_energy(start, energy, args), *start, step_limit(max_steps), allow_unconverged)


def laplace_least_squares(
    f: Callable[..., Array],
    x0: Any,
    y: Data,
    *,
    cov: Data = None,
    var: Data = None,
    std: Data = None,
    chol: Data = None,
    prior: Gaussian | None = None,
    args: Any = (),
    free: Any = None,
    loss: Literal["huber", "cauchy"] | None = None,
    threshold: Data = None,
    hessian: Literal["gauss-newton", "full"] = "gauss-newton",
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
) -> LaplaceResult:
    """Fit y = f(x, *args) + noise by Levenberg-Marquardt. The precision is JᵀR⁻¹J plus the prior's.

    The scale holds the noise's normaliser, so the evidence estimates log p(y). `y` has the shape that `f` returns,
    and NaN is missing; `cov` or `chol` is over its last axis. A robust `loss` takes over from the square at `threshold`
    standard deviations. The rest is as for `laplace`.

    >>> t = jnp.arange(4.0)
    >>> result = jg.laplace_least_squares(lambda p: p["rate"] * t, {"rate": 0.0}, [0, 2, float("nan"), 6], var=0.1)
    >>> round(float(result.mean["rate"]), 4), round(float(result.std["rate"]), 4)
    (2.0, 0.1)
    """
    if hessian not in ("gauss-newton", "full"):
        raise ValueError(f'hessian must be "gauss-newton" or "full", got {hessian!r}.')
    noise = named_noise(cov, var, std, chol)
    threshold = loss_threshold(loss, threshold)
    args, start, inputs = _open(x0, args, free, prior, y=y, threshold=threshold, **noise)
    function, (kind,) = start.trace(f, args), noise
    if (function.shape or (1,)) != inputs.vector("y").shape:
        raise ValueError(
            f"y must have the shape that f returns, {function.shape}, got {inputs.rounded('y').shape}. Use vmap for a "
            "batch of fits."
        )
    data = Observations.of(inputs.vector("y"), Noise(inputs.exact(kind), kind), Loss(inputs.rounded("threshold"), loss))
    refuse("laplace_least_squares", data, data.fault)
    problem = LeastSquares(inputs.dtype, function, _free_prior(prior, start), data, hessian == "full")
    return _search(problem, *start, step_limit(max_steps), allow_unconverged)


def laplace_root(
    field: Callable[..., Any],
    x0: Any,
    *,
    prior: Gaussian | None = None,
    free: Any = None,
    args: Any = (),
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
) -> LaplaceResult:
    """Solve field(x, *args) + Λ (x − μ) = 0 on the free coordinates, where Λ and μ are the prior's.

    The field stands for an energy's gradient, and returns a pytree like `x0`. The precision is the symmetric part
    of the free block of that equation's Jacobian, and the belief is normalised. Divide it by the prior for a
    message that counts nothing twice. The rest is as for `laplace`.

    >>> jg.laplace_root(lambda x: 3 * (x - 4), [0.0], prior=jg.Gaussian.from_moments(0.0, var=1.0)).mean.tolist()
    [3.0]
    """
    args, start, _ = _open(x0, args, free, prior)

    def on_free(x: Any, *args: Any) -> Array:
        value = field(x, *args)
        wanted, got = (
            [jnp.asarray(leaf).shape or (1,) for leaf in jax.tree.leaves(tree, is_leaf=is_data)] for tree in (x, value)
        )
        whole, renamed = (
            start.layout.flatten(value),
            isinstance(x, dict) and isinstance(value, dict) and x.keys() != value.keys(),
        )
        if whole.size != start.layout.size or renamed or (len(wanted) == len(got) and wanted != got):
            shapes = jax.tree.map(jnp.shape, (x, value))
            raise ValueError(f"the field must return the shapes of x0, {shapes[0]}, got {shapes[1]}.")
        return start.layout.split(whole)[0]

    problem = Field(
        start.free.dtype, start.trace(on_free if callable(field) else field, args), _free_prior(prior, start)
    )
    return _search(problem, *start, step_limit(max_steps), allow_unconverged)


def _open(x0: Any, args: Any, free: Any, prior: Gaussian | None, **data: Data) -> tuple[tuple, Start, Inputs]:
    if prior is not None:
        stored_of("prior", prior, Gaussian)
    x0, args = x0.value if isinstance(x0, Dirac) else x0, as_arguments(args)
    dtypes = float_dtypes((args, prior))
    inputs = Inputs(*dtypes, **leaves_of("x0", x0), **data)
    return args, start_at("x0", x0, inputs, free), inputs


def step_limit(max_steps: int) -> Any:
    if is_traced(max_steps):
        raise TypeError("max_steps must be static, not traced. Pass a Python integer.")
    if operator.index(max_steps) < 0:
        raise ValueError(f"max_steps must not be negative, got {max_steps}.")
    return np.int32(min(max_steps, 2**31 - 2))


def _energy(start: Start, energy: Callable[..., Array], args: tuple) -> Energy:
    function: Function = start.trace(energy, args)
    if np.prod(function.shape) != 1:
        raise ValueError(f"the energy must return one number, got shape {function.shape}. Sum its terms.")
    return Energy(start.free.dtype, function, None)


def _free_prior(prior: Gaussian | None, start: Start) -> Form | None:
    """A prior over the free coordinates, from one over those or over all."""
    if prior is None:
        return None
    layout = start.layout
    if prior.batch_shape or prior.dim not in (len(layout.free), layout.size):
        raise ValueError(
            f"prior must be one belief over all {layout.size} coordinates or the {len(layout.free)} free ones, got "
            f"dimension {prior.dim} and batch shape {prior.batch_shape}. Use vmap for a batch."
        )
    return _conditioned(layout, prior._stored, start.held)


@la.compiled_wide(0)
def _conditioned(layout: Layout, prior: Stored, held: Array) -> Form:
    def free(*given: Any) -> Form:
        form, values = opened(given, held.dtype)
        if prior.dim < layout.size:
            return form
        form = blocks.condition(layout.held, form, values)[0] if layout.held else form
        return blocks.restrict(form, tuple(np.argsort(np.argsort(layout.free)).tolist()))

    return la.wide(free, prior, held)


def _point(point: Point) -> Array:
    return point.value


@la.compiled(1, 5)
def _search(
    problem: Dense, layout: Layout, start: Array, held: Array, max_steps: Array, lenient: bool
) -> LaplaceResult:
    stored, last, converged, steps = upgrade(problem, start, max_steps, lenient)
    return LaplaceResult(wrap(stored), converged, steps, last, held, layout)
