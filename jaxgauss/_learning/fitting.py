"""Minimising a loss over a pytree of parameters."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import PyTree

from .. import _kernels as la
from .._core import BeliefError, Function, blurs, is_traced, require_digits, without_overflow
from .._optimize import MOST_SURVEYED, Search, Status
from .derivatives import differentiable
from .driving import Ending, Task, from_the_host, in_one_loop
from .fit_result import Errors, FitResult
from .parameters import Coordinates, Packing, as_data, packing_of

_PATIENCE = 100  # steps in which a user's optimiser gains nothing, before the search is judged
_PATIENCE_OF_LBFGS = 10

_lbfgs = cache(optax.lbfgs)  # always the same one, so that it compiles once


def fit(
    loss: Callable[..., Any],
    params: PyTree,
    *args: Any,
    optimizer: Any = None,
    max_steps: int = 5000,
    rtol: float | None = None,
    progress: bool = True,
) -> FitResult:
    """Minimise the scalar `loss(params, *args)`, by a quasi-Newton search or by any optax `optimizer`.

    `params` is any pytree. Its numbers and arrays are learned, and so are the float arrays of equinox modules
    in it; `Positive` and `PositiveDefinite` leaves stay so, and reach the loss as plain arrays. The loss needs
    only what `jax.grad` does, and is compiled once. A trial step that gives NaN is shortened.

    The search stops when the loss no longer falls by `rtol` of itself, which defaults to its rounding; no
    scale of the loss or of the parameters is assumed. The result has the best `.params`, their `.loss`,
    `.converged` and `.steps`, and for minus a log-likelihood `.std`, `.belief` and `.summary()`. An eager call
    warns if it has not converged, and shows a progress bar after two seconds. Derivatives of the result follow
    from the implicit function theorem, and are NaN if it has not converged.

    >>> z = jnp.array([[1.0, 2.0], [4.0, 7.0]])[..., None]  # two items, each read twice
    >>> def loss(var):
    ...     return -jg.fuse(jg.measurement(z, var=var), axis=1).log_evidence.sum()
    >>> result = jg.fit(loss, jg.Positive(1.0))
    >>> bool(result.converged), round(float(result.params), 3), round(float(result.std), 2)
    (True, 2.5, 2.5)
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of (params, *args), got {type(loss).__name__}.")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.1), got {optimizer!r}.")
    if operator.index(max_steps) < 1 or not (rtol is None or 0 <= rtol < 1):
        raise ValueError(f"max_steps must be at least 1 and rtol in [0, 1), got {max_steps} and {rtol}.")
    params = as_data(params, True)
    packing, function = packing_of(params), _traced(loss, params, as_data(args, False))
    patience = None if optimizer is None else _PATIENCE
    if optimizer is None and packing.size > MOST_SURVEYED:
        optimizer, patience = _lbfgs(), _PATIENCE_OF_LBFGS
    search = Search(function.dtype, operator.index(max_steps), float(rtol or 0), patience)

    learned, settings = eqx.partition(params, eqx.is_inexact_array)
    task = Task(function, learned, optimizer, search)
    if la.tracing():
        result = _result(packing, function, learned, in_one_loop(lax.stop_gradient(task)))
    else:
        result = _result(packing, None, learned, from_the_host(task, progress))
    result = replace(result, params=eqx.combine(result.params, settings))
    if not is_traced(result.converged):
        try:
            result._check(False)
        except BeliefError as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=2)
    return result


def _traced(loss: Callable[..., Any], params: PyTree, args: tuple) -> Function:
    """The loss as a function of the free coordinates. Tracing it at every call shows today's closed-over values."""
    start = jax.eval_shape(lambda: Coordinates(params).start)

    def trace(args: tuple, keep_floats: bool) -> Function:
        def convert(x: Any) -> Any:
            if not isinstance(x, np.ndarray) or x.dtype.kind not in "fiub":
                return x
            if (
                keep_floats
                and x.dtype != jax.dtypes.canonicalize_dtype(x.dtype)
                and (x.dtype.kind == "f" or blurs(x, np.int32))
            ):
                return x.copy()
            require_digits("args", x, jax.dtypes.canonicalize_dtype(x.dtype))
            return jnp.asarray(x)

        return Function.trace(lambda x: loss(Coordinates(params).params(x), *jax.tree.map(convert, args)), start, ())

    def whole_if_it_can_be(args: tuple) -> Function:
        """float64 arrays stay on the host, so that beliefs get all their digits, unless the loss needs JAX's arrays."""
        try:
            return trace(args, True)
        except (
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
            AttributeError,
            IndexError,
        ):
            return trace(args, False)

    function = whole_if_it_can_be(without_overflow(lambda args: whole_if_it_can_be(args).program.jaxpr, args))
    if function.shape:
        raise ValueError(f"loss must return a scalar, got shape {function.shape}. Sum or average it.")
    return function


@la.compiled(0)
def _result(packing: Packing, loss: Function | None, learned: PyTree, ending: Ending) -> FitResult:
    """Given the `loss`, the result can be differentiated."""
    (x, value, curvature, steps, status), coordinates, zero = ending, Coordinates(learned), jnp.zeros_like(ending.value)
    converged = status == int(Status.CONVERGED)
    if loss is not None:
        x, value, zero = differentiable(loss, x, value, curvature, converged)
    errors = Errors.of(coordinates, ending.x, curvature, converged, zero) if packing.size <= MOST_SURVEYED else None
    return FitResult(coordinates.params(x), value, converged, steps, status, errors, packing)
