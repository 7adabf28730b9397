"""Compiling the library's functions so that they take batches that are sharded over devices."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import jax
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .precision import call_whole, needs_x64


def compiled[F: Callable[..., Any]](*static: int) -> Callable[[F], F]:
    """`jax.jit` with these static arguments. On a mesh with explicit axes, XLA partitions the inside by itself."""

    def decorate(f: F) -> F:
        @wraps(f)
        def traced(*args: Any) -> Any:
            data = {i: arg for i, arg in enumerate(args) if i not in static}
            return _on_auto_axes(lambda data: f(*(data.get(i, arg) for i, arg in enumerate(args))), data)

        return cast(F, jax.jit(traced, static_argnums=static))

    return decorate


def compiled_wide[F: Callable[..., Any]](*static: int) -> Callable[[F], F]:
    """As `compiled`, for a function whose float64 arguments must arrive whole. It does its arithmetic inside `wide`."""

    def decorate(f: F) -> F:
        def traced(fixed: tuple, structure: Any, leaves: list) -> Any:
            args = list(structure.unflatten(leaves))
            for i, value in zip(static, fixed, strict=True):
                args.insert(i, value)
            with jax.enable_x64(needs_x64(leaves)):
                return f(*args)

        traced.__name__ = f.__name__
        jitted = compiled(0, 1)(traced)

        @wraps(f)
        def call(*args: Any) -> Any:
            leaves, structure = jax.tree.flatten([arg for i, arg in enumerate(args) if i not in static])
            return call_whole(partial(jitted, tuple(args[i] for i in static), structure), leaves)

        return cast(F, call)

    return decorate


def _mesh_of(data: Any) -> Any:
    arrays = [x for x in jax.tree.leaves(data) if isinstance(x, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _automatic(mesh: Any) -> Any:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


def _on_auto_axes(f: Callable[[Any], Any], data: Any) -> Any:
    if not (mesh := _mesh_of(data)).explicit_axes:
        return f(data)
    auto, types = _automatic(mesh), [jax.typeof(x) for x in jax.tree.leaves(data)]
    with jax.sharding.use_abstract_mesh(auto):
        results = f(jax.sharding.reshard(data, NamedSharding(auto, PartitionSpec())))
    split = {(i, t.shape[i], axes) for t in types for i, axes in enumerate(t.sharding.spec) if axes is not None}

    def like_the_batch(x: Any) -> Any:
        """A batch axis is known by its length. A wrong guess would move data, and change no value."""
        spec, used = cast(list[Any], [None] * np.ndim(x)), set()
        for position, length, axes in sorted(split, key=str):
            names = set(axes if isinstance(axes, tuple) else [axes])
            places = [i for i, size in enumerate(np.shape(x)) if size == length and spec[i] is None]
            if places and not names & used:
                spec[position if position in places else places[0]], used = axes, used | names
        return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.map(like_the_batch, results)


def record(f: Callable[..., Any], *args: Any) -> Any:
    """The jaxpr of `f`, on the mesh that `compiled` will run it on, unless it closes over values on another."""
    closed, mesh = jax.make_jaxpr(f)(*args), _mesh_of(args)
    if not mesh.explicit_axes or any(jax.typeof(x).sharding.mesh.explicit_axes for x in closed.consts):
        return closed
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), args)
    with jax.sharding.use_abstract_mesh(_automatic(mesh)):
        return jax.make_jaxpr(f)(*types)


def replay(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """Run a user's recorded function. If it closed over values on an explicit mesh, it goes back there."""
    here, given = jax.sharding.get_abstract_mesh(), list(args)
    types: list[Any] = [variable.aval for variable in jaxpr.invars]
    mesh = next((t.sharding.mesh for t in types if t.sharding.mesh.explicit_axes), here)
    if mesh == here or here.empty:
        return eval_jaxpr(jaxpr, [], *args)
    with jax.sharding.use_abstract_mesh(mesh):
        given = [
            jax.sharding.reshard(x, NamedSharding(mesh, t.sharding.spec)) for x, t in zip(given, types, strict=True)
        ]
        results = eval_jaxpr(jaxpr, [], *given)
    return jax.sharding.reshard(results, NamedSharding(here, PartitionSpec()))
