"""Models that only chains take: nonlinear ones, and those that vary in time."""

from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
from jaxtyping import Array

from .._beliefs import LinearGaussian, named_noise
from .._core import Data, as_arguments, as_leaf
from .._laplace import require_method


class NonlinearGaussian(eqx.Module):
    """The model y = f(x, *args) + noise, which a chain linearises at each step as `linearize` does.

    `f` maps one state (d,) to (m,). Under `per_step`, every array in `args` has one row for each step, and so may
    the noise. Let `f` close over what does not change.

    >>> growth = jg.NonlinearGaussian(lambda x: x * (2 - x), std=0.01)
    >>> prior, gauge = jg.Gaussian.from_moments(0.5, std=0.1), jg.LinearGaussian([[1]], std=0.1)
    >>> jg.kalman_filter(prior, growth, gauge, [[0.5], [None]]).mean[:, 0].tolist()
    [0.5, 0.75]
    """

    _f: Callable[..., Array]
    _noise: dict[str, Any]
    _args: tuple
    _method: str = eqx.field(static=True)

    def __init__(
        self,
        f: Callable[..., Array],
        *,
        cov: Data = None,
        var: Data = None,
        std: Data = None,
        chol: Data = None,
        method: Literal["taylor", "sigma"] = "taylor",
        args: Any = (),
    ) -> None:
        self._f, self._method = as_leaf(f), require_method(method)
        self._noise, self._args = named_noise(cov, var, std, chol, optional=True), as_arguments(args)


class PerStep(eqx.Module):
    model: LinearGaussian | NonlinearGaussian


def per_step(model: LinearGaussian | NonlinearGaussian) -> PerStep:
    """Mark a model's leading axis as time, of length T. Transition t leads from step t to step t + 1.

    >>> pushed = jg.per_step(jg.LinearGaussian([[1]], [[5], [7], [0]], var=1))
    >>> jg.kalman_filter(jg.Dirac(0), pushed, jg.LinearGaussian([[1]], var=1), np.full((3, 1), np.nan)).mean.tolist()
    [[0.0], [5.0], [12.0]]
    """
    if not isinstance(model, LinearGaussian | NonlinearGaussian):
        raise TypeError(f"model must be a LinearGaussian or a NonlinearGaussian, got {type(model).__name__}.")
    return PerStep(model)
