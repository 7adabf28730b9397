"""Running the search of `fit`: from the host when it is eager, and as one loop when it is traced."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PyTree

from .. import _kernels as la
from .._core import Function, progress_bar
from .._optimize import Curvature, Point, Search, Space, State, Status, when
from .parameters import Coordinates


class Task(eqx.Module):
    """Nothing in it is differentiated."""

    loss: Function  # of the free coordinates
    params: PyTree  # the arrays of the start
    optimizer: Any = eqx.field(static=True)
    search: Search = eqx.field(static=True)


class Ending(NamedTuple):
    """In the parameters' dtype."""

    x: Array
    value: Array
    curvature: Curvature
    steps: Array
    status: Array


class _Walk(NamedTuple):
    """Where an optax optimiser stands."""

    point: Point
    memory: Any
    trust: Array  # the share of a proposed step that is taken, which a NaN lowers
    pushed: Array  # whether a parameter has had a gradient
    moved: Array  # and whether it has had an update


@jax.jit
def _evaluate(loss: Function, x: Array) -> tuple[Array, Array]:
    with jax.default_matmul_precision("highest"):
        return jax.value_and_grad(loss)(x)


@jax.jit
def _space(params: PyTree) -> Space:
    coordinates = Coordinates(params)
    return Space(coordinates.start, coordinates.unitless, coordinates.logarithmic, jnp.ones_like(coordinates.unitless))


def _inside(f: Any, *args: Any) -> Any:
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        return la.wide(f, *args)


def _ending(dtype: np.dtype, s: State) -> Ending:
    ending = Ending(s.here.x, s.here.value, s.survey.found, s.steps, s.status)
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, ending)


@jax.jit
def _start(task: Task) -> tuple[State, _Walk | None]:
    space, working = _space(task.params), la.working_dtype(task.search.dtype)
    state = _inside(lambda space: task.search.start(space._replace(start=space.start.astype(working))), space)
    if task.optimizer is None:
        return state, None
    x, none = space.start, ~space.free
    memory = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)), task.optimizer.init(Coordinates(task.params).unravel(x))
    )
    return state, _Walk(Point(x, x[0], x), memory, jnp.ones_like(x[0]), none, none)


def _proposed(task: Task, walk: _Walk) -> tuple[_Walk, Array, Any]:
    """The optimiser sees the parameters' own pytree, so that masks and labels work."""
    coordinates, (x, value, gradient) = Coordinates(task.params), walk.point
    gradients, given = coordinates.unravel(gradient), {"value_fn": lambda tree: task.loss(coordinates.ravel(tree))}
    with jax.numpy_dtype_promotion("standard"):  # optax mixes dtypes
        update, memory = optax.with_extra_args_support(task.optimizer).update(
            gradients, walk.memory, coordinates.unravel(x), value=value, grad=gradients, **given
        )
    update = coordinates.ravel(update).astype(x.dtype)
    walk = walk._replace(pushed=walk.pushed | (gradient != 0), moved=walk.moved | (update != 0))
    return walk, x + walk.trust * update, memory


@jax.jit
def _step(task: Task, carry: tuple[State, _Walk | None]) -> tuple[State, _Walk | None]:
    (state, walk), walked = carry, (carry[0].status == int(Status.WALKING)) | (carry[0].status == int(Status.STARTING))
    new = Point(state.trial, *_evaluate(task.loss, state.trial))
    state = _inside(task.search.turn, state, new.value, new.gradient)
    if walk is None:
        return state, None
    usable = new.finite
    walk = when(walked & usable, lambda w: w._replace(point=new, trust=jnp.minimum(1.25 * w.trust, 1)), walk)
    walk = when(walked & ~usable, lambda w: w._replace(trust=0.25 * w.trust), walk)

    def propose(given: tuple[_Walk, Array]) -> tuple[_Walk, Array]:
        walk, trial, memory = _proposed(task, given[0])
        return walk._replace(memory=memory), trial

    walk, trial = when(state.status == int(Status.WALKING), propose, (walk, state.trial))
    free = walk.moved | ~walk.pushed | ~walk.moved.any()
    return state._replace(trial=trial, space=state.space._replace(free=free)), walk


@la.compiled()
def in_one_loop(task: Task) -> Ending:
    def going(carry: tuple[State, Any]) -> Array:
        return carry[0].running

    if task.optimizer is None:
        state, _ = la.pooled_loop(going, _step, task, _start(task))
    else:  # an optimiser may close over a batch of its own, such as learning rates
        state, _ = lax.while_loop(going, partial(_step, task), _start(task))
    return lax.stop_gradient(la.wide(partial(_ending, task.search.dtype), state))


def from_the_host(task: Task, progress: bool) -> Ending:
    """With no optimiser, the search itself runs in NumPy."""
    search, loss = task.search, jax.tree.map(la.on_device, task.loss)
    task = Task(loss, task.params, task.optimizer, search)
    if task.optimizer is None:
        space = jax.tree.map(np.asarray, _space(task.params))
        state, walk = search.start(space._replace(start=space.start.astype(float))), None
    else:
        state, walk = _start(task)

    with progress_bar("fit", progress) as bar:
        while int(state.status) < Status.CONVERGED:
            if walk is None:
                value, gradient = map(np.asarray, _evaluate(loss, state.trial))
                with np.errstate(all="ignore"):
                    state = search.turn(state, value, gradient)
            else:
                state, walk = _step(task, (state, walk))
            bar.postfix = f"loss={float(state.here.value):.8g}"
            bar.update(int(state.steps) - bar.n)
    with np.errstate(all="ignore"):
        return _ending(search.dtype, jax.tree.map(np.asarray, state))
