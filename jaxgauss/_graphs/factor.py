"""A batch of factors as users give it, and the checks that turn it into arrays."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import _kernels as la
from .._beliefs import Form, Gaussian, Noise, Stored, named_noise, opened
from .._core import Data, Inputs, as_arguments, as_leaf, float_dtypes, refuse
from .._laplace import LeastSquares, Loss, Observations, loss_threshold, row_function
from .nonlinear import Fits, Part
from .structure import Group, Integers, integers


class Factor(eqx.Module):
    """A batch of F factors. Row i of `variables`, (F, arity), lists the variables that factor i joins.

    `potential` is F `Gaussian` beliefs over their concatenation, or one for all. Or it is a function, and factor i
    says y[i] = potential(*its variables, *args[i]) + noise. Then `y` is (F, m), with NaN for missing, and zero if it
    is left out. Every array in `args` has F rows; let the function close over what does not change. The noise and
    `loss` are as for `laplace_least_squares`. `variables` must be static, and everything else may be traced.

    >>> jg.Factor([[0, 1], [1, 2]], lambda a, b: jnp.linalg.norm(b - a), [3.0, 4.0], std=0.1)
    Factor(count=2, arity=2)
    """

    _variables: Integers = eqx.field(static=True)
    _potential: Gaussian | Callable[..., Array]
    _data: dict[str, Any]
    _args: tuple
    _loss: str | None = eqx.field(static=True)

    def __init__(
        self,
        variables: Data,
        potential: Gaussian | Callable[..., Array],
        y: Data = None,
        *,
        cov: Data = None,
        var: Data = None,
        std: Data = None,
        chol: Data = None,
        args: Any = (),
        loss: Literal["huber", "cauchy"] | None = None,
        threshold: Data = None,
    ) -> None:
        ids = integers("variables", variables)
        if ids.ndim != 2 or not ids.shape[1]:
            raise ValueError(
                f"variables must have shape (F, arity), got {ids.shape}. Write one factor as [[i, j]], and factors of "
                "one variable each as ids[:, None]."
            )
        ordered = np.sort(ids, 1)
        for row, slot in np.argwhere(ordered[:, 1:] == ordered[:, :-1])[:1]:
            raise ValueError(f"variable {ordered[row, slot]} is repeated in factor {row}. List each variable once.")
        self._variables, self._args, self._loss = Integers.of(ids), as_arguments(args), loss
        if isinstance(potential, Gaussian):
            if self._args or any(x is not None for x in (y, cov, var, std, loss, threshold)):
                raise TypeError(
                    "a Gaussian potential already holds its readings and noise; only a function takes them."
                )
            if potential.batch_shape not in ((), (1,), ids.shape[:1]):
                raise ValueError(
                    f"potential must be one belief for each of the {len(ids)} factors, got batch shape "
                    f"{potential.batch_shape}. Use vmap for a batch of graphs."
                )
            self._potential, self._data = potential, {}
        elif callable(potential):
            self._potential = as_leaf(potential)
            self._data = named_noise(cov, var, std, chol) | {"y": 0 if y is None else y}
            self._data["threshold"] = loss_threshold(loss, threshold)
        else:
            raise TypeError(
                f"potential must be a Gaussian or a function, got {type(potential).__name__}. Use "
                "model.likelihood(y) or measurement(z), with a little noise to hold a variable fixed."
            )

    @property
    def _dtypes(self) -> list[np.dtype]:
        if isinstance(self._potential, Gaussian):
            return [self._potential.dtype]
        inputs = Inputs(*float_dtypes(self._args), **self._data)
        return [] if inputs.adaptable else [inputs.dtype]

    def _part(self, group: Group, dtype: np.dtype) -> Part:
        """The arrays of the rows that are in a group."""
        count, dim = self._variables.shape[0], sum(group.dims)
        if isinstance(self._potential, Gaussian):
            if self._potential.dim != dim:
                raise ValueError(
                    f"the potential of factors[{group.source}] has dimension {self._potential.dim}, but its variables "
                    f"{group.variables[0].tolist()} have dimensions {list(group.dims)}, which sum to {dim}."
                )
            return _rows(_each(dtype, count, self._potential._stored), group)

        def call(x: Array, *args: Any) -> Array:
            return self._potential(*jnp.split(x, np.cumsum(group.dims)[:-1]), *args)  # pyright: ignore[reportCallIssue]

        function = row_function(call, dim, dtype, self._args, count, f"factors[{group.source}]")
        function = function.with_arguments(_rows(function.arguments, group))
        inputs, shape = Inputs(dtype, **self._data), (count, *function.shape)
        y = inputs.exact("y")
        if y.shape not in ((), shape, shape[:1] if shape[1] == 1 else shape):
            raise ValueError(
                f"y of factors[{group.source}] must have shape {shape} to fit its function, got {y.shape}."
            )
        y = y.reshape(shape) if y.ndim else (np if isinstance(y, np.ndarray) else jnp).broadcast_to(y, shape)
        (kind,) = self._data.keys() - {"y", "threshold"}
        noise = Noise(inputs.exact(kind), kind).shaped(shape[1])
        if noise.batch_shape not in ((), (1,), (count,)):
            raise ValueError(
                f"{kind} of factors[{group.source}] must be for one factor or all {count}, got {noise.batch_shape}."
            )
        data = _observations(y, noise, Loss(inputs.rounded("threshold"), self._loss))
        data = _rows(refuse(f"factors[{group.source}]", data, data.fault), group)
        return Fits(LeastSquares(dtype, function, None, data, False))

    def __repr__(self) -> str:
        return "Factor(count={}, arity={})".format(*self._variables.shape)


def _rows(tree: Any, group: Group) -> Any:
    return tree if group.rows is None else _pick(tree, group.rows)


@la.compiled_wide()
def _pick(tree: Any, rows: np.ndarray) -> Any:
    return la.wide(lambda tree, rows: jax.tree.map(lambda x: x[rows], tree), tree, rows)


@la.compiled_wide(0, 1)
def _each(dtype: np.dtype, count: int, belief: Stored) -> Form:
    def broadcast(belief: Stored) -> Form:
        return jax.tree.map(
            lambda x: la.broadcast_batch(x, (count,), x.ndim - belief.fault.ndim), opened(belief, dtype)
        )

    return la.wide(broadcast, belief)


@la.compiled_wide()
def _observations(y: Any, noise: Noise, loss: Loss) -> Observations:
    own = noise.batch_shape == y.shape[:1]
    noise = noise if own or not noise.batch_shape else la.wide(lambda x: jax.tree.map(lambda x: x[0], x), noise)
    return jax.vmap(Observations.of, (0, 0 if own else None, None))(y, noise, loss)
