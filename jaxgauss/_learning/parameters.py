"""Constrained parameters, and the map between a user's pytree and one unconstrained vector."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from .. import _kernels as la
from .._beliefs import Noise, Vectors, apply, normal
from .._core import Checkable, Data, Inputs, flag, host_array, poison, refuse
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


class Coordinates:
    """The trainable part of a pytree as one unconstrained vector."""

    def __init__(self, params: PyTree) -> None:
        self._start, self._rest = eqx.partition(
            params, lambda node: _is_constrained(node) or eqx.is_inexact_array(node), is_leaf=_is_constrained
        )
        self._start = lax.stop_gradient(self._start)
        self.start, self.unravel = ravel_pytree(self._map(lambda p: jnp.zeros_like(p.value), jnp.asarray))
        if not self.start.size:
            raise ValueError("params must hold at least one float array, number, Positive or PositiveDefinite.")
        self.unitless = ravel_pytree(self._map(lambda p: jnp.ones_like(p.value), jnp.zeros_like))[0] > 0
        self.logarithmic = ravel_pytree(self._map(lambda p: p.logarithmic(), jnp.zeros_like))[0] > 0

    def _map(self, constrained: Any, plain: Any) -> PyTree:
        return jax.tree.map(
            lambda p: constrained(p) if _is_constrained(p) else plain(p), self._start, is_leaf=_is_constrained
        )

    def params(self, x: Float[Array, " n"]) -> PyTree:
        """The user's pytree at `x`, with plain arrays for the constrained leaves."""
        trained = jax.tree.map(
            lambda p, free: p.constrain(free) if _is_constrained(p) else free,
            self._start,
            self.unravel(x),
            is_leaf=_is_constrained,
        )
        return eqx.combine(trained, self._rest)
