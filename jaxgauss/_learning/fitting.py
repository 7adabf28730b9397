"""Minimising a loss over a pytree of parameters."""

import operator
import time
import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree
from tqdm import tqdm

from .. import _kernels as la
from .._core import BeliefError, Checkable, Function, blurs, bypassed, is_traced, require_digits, without_overflow
from .curvature import implicit_minimum
from .parameters import Coordinates, as_data
from .search import Search, State, Status

_SECONDS_BEFORE_BAR = 2.0
_SECONDS_PER_UPDATE = 0.2

_EXPLANATIONS = {
    Status.STEP_LIMIT: (
        "it reached the step limit. Raise max_steps or rtol, or check that the loss has a minimum; with your "
        "own optimizer, try another learning rate or the default."
    ),
    Status.STALLED: (
        "no step lowers the loss, though its gradient is not zero. The loss may have a kink, be NaN just "
        "beyond these parameters, or have no minimum. Wrap variances in Positive, or use float64."
    ),
    Status.BAD_START: (
        "the loss or its gradient is not finite at the starting parameters. Call the loss on them outside "
        "fit to see what is refused; leave improper members out with where(belief.is_proper(), ...)."
    ),
}


class FitResult(Checkable):
    """The best parameters that `fit` saw, the loss there, and how the search ended."""

    params: PyTree
    loss: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    _status: Int[Array, ""] = eqx.field(repr=False)

    def __repr__(self) -> str:
        return f"FitResult(params={self.params}, loss={self.loss}, converged={self.converged}, steps={self.steps})"

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.converged.shape

    def _check(self, proper: bool) -> None:
        for index in jnp.argwhere(~jnp.atleast_1d(self.converged))[:1].tolist():
            place = f" at batch index {index}" if self.converged.ndim else ""
            status = Status(int(jnp.atleast_1d(self._status)[tuple(index)]))
            raise BeliefError(f"fit did not converge{place}: {_EXPLANATIONS[status]}")


def fit(
    loss: Callable[..., Any],
    params: PyTree,
    *args: Any,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 5000,
    rtol: float | None = None,
    progress: bool = True,
) -> FitResult:
    """Minimise the scalar `loss(params, *args)`, by L-BFGS or by any optax `optimizer`.

    `params` is any pytree. Its numbers and arrays are learned, and so are the float arrays of equinox modules
    in it; `Positive` and `PositiveDefinite` leaves stay so, and reach the loss as plain arrays. The loss must
    be deterministic and twice differentiable by JAX. A trial step that gives NaN is shortened.

    The search stops when the loss no longer falls by `rtol` of itself, which defaults to its rounding; no
    scale of the loss or of the parameters is assumed. The result has the best `.params`, their `.loss`,
    `.converged` and `.steps`. An eager call warns if it has not converged, and shows a progress bar after
    two seconds. Derivatives of the result follow from the implicit function theorem, and are NaN if it has
    not converged.

    >>> z = jnp.array([[1.0, 2.0], [4.0, 7.0]])[..., None]  # two items, each read twice
    >>> def loss(var):
    ...     return -jg.fuse(jg.measurement(z, var=var), axis=1).log_evidence.sum()
    >>> result = jg.fit(loss, jg.Positive(1.0))
    >>> bool(result.converged), round(float(result.params), 3)
    (True, 2.5)
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of (params, *args), got {type(loss).__name__}.")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.1), got {optimizer!r}.")
    if operator.index(max_steps) < 1 or not (rtol is None or 0 <= rtol < 1):
        raise ValueError(f"max_steps must be at least 1 and rtol in [0, 1), got {max_steps} and {rtol}.")
    params = as_data(params, True)
    problem = _Problem(_traced(loss, params, as_data(args, False)), params, optimizer, max_steps, rtol)

    state = _advance(problem, _start(problem), jnp.int32(1))
    if is_traced(state):
        state = _advance(problem, state, jnp.int32(max_steps + 1))
    else:
        state = _advance_with_bar(problem, state, progress)
    result = _result(problem, state)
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


class _Problem(eqx.Module):
    loss: Function
    params: PyTree
    optimizer: Any
    max_steps: int
    rtol: float | None

    def search(self) -> Search:
        """The search itself is never differentiated, so it gets a loss that closes over no tangents."""
        return Search(lax.stop_gradient(self.loss), Coordinates(self.params), self.optimizer, self.max_steps, self.rtol)


@eqx.filter_jit
def _start(problem: _Problem) -> State:
    return problem.search().start()


@eqx.filter_jit
def _advance(problem: _Problem, state: State, until: Array) -> State:
    return lax.stop_gradient(problem.search().advance(lax.stop_gradient(state), until))


def _advance_with_bar(problem: _Problem, state: State, progress: bool) -> State:
    steps = 8
    with tqdm(desc="fit", unit=" steps", delay=_SECONDS_BEFORE_BAR, disable=not progress, leave=False) as bar:
        while int(state.status) == Status.RUNNING:
            began = time.perf_counter()
            state = _advance(problem, state, jnp.int32(min(int(state.steps) + steps, problem.max_steps + 1)))
            bar.set_postfix(loss=float(state.best.value), refresh=False)
            bar.update(int(state.steps) - bar.n)
            steps = 2 * steps if time.perf_counter() - began < _SECONDS_PER_UPDATE else max(steps // 2, 1)
    return state


@eqx.filter_jit
def _result(problem: _Problem, state: State) -> FitResult:
    coordinates, converged = Coordinates(problem.params), state.status == Status.CONVERGED
    held, (loss, bypass) = state.best.x, bypassed(problem.loss, (~converged).astype(state.scale.dtype))
    x = la.held_where(~converged, implicit_minimum(lambda x: loss(jnp.where(state.active, x, held)), held, state.scale))

    # A failed fit has no derivative. This zero makes any cotangent NaN, but for the zero of a dropped member.
    def spoil(_: Any, b: Array) -> Array:
        return jnp.where(converged | (b == 0), jnp.zeros_like(b), jnp.nan)

    zero = lax.custom_linear_solve(lambda b: b, bypass, spoil, symmetric=True)
    return FitResult(coordinates.params(x + zero), loss(x) + zero, converged, state.steps, state.status)
