"""Constrained parameters, and the map between a user's pytree and one unconstrained vector."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from .. import _kernels as la
from .._beliefs import Noise, Vectors, apply, normal
from .._core import Checkable, Data, Inputs, flag, host_array, poison, printable, refuse
from .faults import LearningFault


class Constrained(Checkable):
    """A leaf of `fit`'s parameters. Its free coordinates are zero at `value`, and have no units."""

    value: Array

    def constrain(self, free: Array) -> Array:
        raise NotImplementedError

    def logarithmic(self) -> Array:
        """Which free coordinates are logarithms."""
        raise NotImplementedError

    def _fault(self) -> Array:
        raise NotImplementedError

    def _check(self, proper: bool) -> None:
        refuse(type(self).__name__, None, self._fault())


class Positive(Constrained):
    """A parameter of `fit` that stays above zero, entry by entry: `value` times exp(u), for a free u.

    `value` is the start, of any shape. The loss and the result see a plain array. Refused unless it is positive.

    >>> result = jg.fit(lambda v: v - 3 * jnp.log(v), jg.Positive(1.0))
    >>> round(float(result.params), 3)
    3.0
    """

    def __init__(self, value: Data) -> None:
        self.value = jnp.asarray(Inputs(value=value).rounded("value"))
        self._check(False)

    def constrain(self, free: Array) -> Array:
        return poison(self.value, self._fault()) * jnp.exp(free)

    def logarithmic(self) -> Array:
        return jnp.ones_like(self.value)

    def _fault(self) -> Array:
        return flag(~((self.value > 0) & (self.value < jnp.inf)), LearningFault.NOT_POSITIVE, self.value.dtype)


class PositiveDefinite(Constrained):
    """A parameter of `fit` that stays symmetric positive definite: (LM)(LM)ᵀ.

    L is the Cholesky factor of the start `matrix` (..., d, d). M is a free unit lower triangle times a positive
    diagonal, and starts as the identity. The loss and the result see a plain array. Refused unless the start
    is symmetric positive definite.

    >>> points = jnp.array([[2.0, 1.0], [-2.0, -1.0], [0.0, 1.0], [0.0, -1.0]])
    >>> def loss(cov):
    ...     return -jg.Gaussian.from_moments([0.0, 0.0], cov=cov).log_prob(points).sum()
    >>> np.round(jg.fit(loss, jg.PositiveDefinite(np.eye(2))).params, 2).tolist()
    [[2.0, 1.0], [1.0, 1.0]]
    """

    def __init__(self, matrix: Data) -> None:
        self.value = jnp.asarray(Inputs(matrix=matrix).rounded("matrix"))
        if self.value.ndim < 2 or self.value.shape[-1] != self.value.shape[-2]:
            raise ValueError(f"matrix must have shape (..., d, d), got {self.value.shape}.")
        self._check(False)

    def constrain(self, free: Array) -> Array:
        unit = jnp.tril(free, -1) + self.logarithmic()
        scaled = unit * jnp.exp(0.5 * la.diagonal(free))[..., None, :]
        root = la.matmul(poison(la.cholesky(self.value), self._fault()), scaled)
        return la.symmetrise(la.matmul(root, root.mT))

    def logarithmic(self) -> Array:
        return la.diagonal_matrix(jnp.ones_like(self.value[..., 0]))

    def _fault(self) -> Array:
        zeros = Vectors(jnp.zeros_like(self.value[..., 0]))
        return apply(normal, self.value.dtype, False, mean=zeros, matrix=Noise(self.value, "cov")).fault


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and bool(node) and all(type(x) in (int, float) or _is_numbers(x) for x in node)


def as_data(tree: PyTree, scalars: bool) -> PyTree:
    """Turn lists of numbers and pandas objects into float arrays; with `scalars`, every other number too.

    Equinox modules are left as they are: their Python numbers and integer arrays are settings.
    """

    def convert(node: Any) -> Any:
        number = type(node) in (int, float) or (eqx.is_array(node) and jnp.issubdtype(node.dtype, np.integer))
        if scalars and (number or _is_numbers(node) or hasattr(node, "to_numpy")):
            return Inputs(params=node).rounded("params")
        kinds = np.ravel(getattr(node, "dtypes", ())) if hasattr(node, "isna") else ()  # of a pandas object's columns
        if isinstance(node, np.ma.MaskedArray) or (len(kinds) and all(dtype.kind in "fiub" for dtype in kinds)):
            return host_array("args", node)
        return np.asarray(node) if _is_numbers(node) or hasattr(node, "to_numpy") else node

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, eqx.Module) or _is_numbers(node))


def _is_constrained(node: Any) -> bool:
    return isinstance(node, Constrained)


class Packing(NamedTuple):
    """How the learned leaves of a pytree make one vector: in JAX's order, with a symmetric matrix's lower triangle."""

    positions: tuple[int, ...]  # among all the leaves
    shapes: tuple[tuple[int, ...], ...]
    symmetric: tuple[bool, ...]

    def _places(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each leaf, which entries are packed, and where in the vector every entry is found."""
        start = 0
        for shape, symmetric in zip(self.shapes, self.symmetric, strict=True):
            kept = np.broadcast_to(np.tri(shape[-1], dtype=bool) if symmetric else True, shape)
            places = start - 1 + np.cumsum(kept).reshape(shape)
            yield kept, np.where(kept, places, places.mT) if symmetric else places
            start += int(kept.sum())

    @property
    def size(self) -> int:
        return sum(int(kept.sum()) for kept, _ in self._places())

    def pack(self, leaves: list[Array]) -> Float[Array, " n"]:
        return ravel_pytree(
            [x if kept.all() else x[kept] for x, (kept, _) in zip(leaves, self._places(), strict=True)]
        )[0]

    def unpack(self, x: Float[Array, "*batch n"]) -> list[Array]:
        def leaf(kept: np.ndarray, places: np.ndarray) -> Array:
            if kept.size and kept.all():
                return x[..., places.min() : places.max() + 1].reshape(x.shape[:-1] + kept.shape)
            return x[..., places]

        return [leaf(*found) for found in self._places()]

    def like(self, params: PyTree, x: Float[Array, "*batch n"]) -> PyTree:
        """`params` with its learned leaves taken from `x`, each in its own dtype."""
        leaves, structure = jax.tree.flatten(params, is_leaf=_is_constrained)
        for i, leaf in zip(self.positions, self.unpack(x), strict=True):
            leaves[i] = leaf.astype(_array_of(leaves[i]).dtype)
        return structure.unflatten(leaves)

    def names(self, params: PyTree) -> Iterator[str]:
        paths = [
            jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(params)
        ]
        for i, (kept, _) in zip(self.positions, self._places(), strict=True):
            name = printable(paths[i]) or "params"
            yield from (name + (str(index) if index else "") for index in np.argwhere(kept).tolist())


def _array_of(leaf: Any) -> Array:
    return leaf.value if _is_constrained(leaf) else leaf


def is_learned(node: Any) -> bool:
    return _is_constrained(node) or eqx.is_inexact_array(node)


def packing_of(params: PyTree) -> Packing:
    learned = {i: x for i, x in enumerate(jax.tree.leaves(params, is_leaf=_is_constrained)) if is_learned(x)}
    shapes = tuple(_array_of(x).shape for x in learned.values())
    if not sum(map(math.prod, shapes)):
        raise ValueError("params must hold at least one float array, number, Positive or PositiveDefinite.")
    return Packing(tuple(learned), shapes, tuple(isinstance(x, PositiveDefinite) for x in learned.values()))


class Coordinates:
    """The learned part of a pytree as one unconstrained vector."""

    def __init__(self, params: PyTree) -> None:
        learned, self._rest = eqx.partition(params, is_learned, is_leaf=_is_constrained)
        self._learned = lax.stop_gradient(learned)
        self._packing = packing_of(learned)
        self.start = self._packed(lambda p: jnp.zeros_like(p.value), jnp.asarray)
        self.unitless = self._packed(lambda p: jnp.ones_like(p.value), jnp.zeros_like) > 0
        self.logarithmic = self._packed(lambda p: p.logarithmic(), jnp.zeros_like) > 0

    def _packed(self, constrained: Any, plain: Any) -> Array:
        leaves = jax.tree.leaves(self._learned, is_leaf=_is_constrained)
        return self._packing.pack([constrained(p) if _is_constrained(p) else plain(p) for p in leaves])

    def unravel(self, x: Float[Array, " n"]) -> PyTree:
        """The free coordinates, as a pytree like the learned part."""
        return self._packing.like(self._learned, x)

    def ravel(self, tree: PyTree) -> Float[Array, " n"]:
        return self._packing.pack(jax.tree.leaves(tree))

    def _constrained(self, x: Float[Array, " n"]) -> PyTree:
        def leaf(p: Any, free: Array) -> Array:
            return p.constrain(free) if _is_constrained(p) else free

        return jax.tree.map(leaf, self._learned, self.unravel(x), is_leaf=_is_constrained)

    def values(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """What the loss sees at `x`, as one vector."""
        return self.ravel(self._constrained(x))

    def params(self, x: Float[Array, " n"]) -> PyTree:
        """The user's pytree at `x`, with plain arrays for the constrained leaves."""
        return eqx.combine(self._constrained(x), self._rest)
