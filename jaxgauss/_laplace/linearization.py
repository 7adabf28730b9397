"""A linear model that stands in for a function, near a belief."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _kernels as la
from .._beliefs import (
    VARIANCE_TOLERANCE,
    Affine,
    Dirac,
    Form,
    Gaussian,
    LinearGaussian,
    Noise,
    Point,
    Stored,
    named_noise,
    opened,
    readout,
)
from .._core import (
    Data,
    Function,
    Inputs,
    as_arguments,
    check,
    common_batch,
    flag,
    float_dtypes,
    of_shape,
    refuse,
    without_overflow,
    worst,
)
from .._optimize import SearchFault
from .faults import LaplaceFault

METHODS = ("taylor", "sigma")
_REACH = math.sqrt(3)  # standard deviations; it matches a Gaussian's fourth moment


def linearize(
    f: Callable[..., Array],
    belief: Gaussian | Dirac,
    *,
    cov: Data = None,
    var: Data = None,
    std: Data = None,
    chol: Data = None,
    method: Literal["taylor", "sigma"] = "taylor",
    args: Any = (),
) -> LinearGaussian:
    """The linear model that stands in for y = f(x, *args) + noise where `belief` has its mass.

    "taylor" is the tangent at the mean. "sigma" regresses f on 2d + 1 points, and adds the covariance that the
    line misses to the noise. `f` maps one state (d,) to (m,); a batch of beliefs gives a batch of models. Refused
    if the belief has no mean, or `f` is not finite there.

    >>> belief = jg.Gaussian.from_moments(3.0, var=1.0)
    >>> belief.predict(jg.linearize(lambda x: x**2, belief, method="sigma")).mean.round(4).tolist()
    [10.0]
    """
    if not isinstance(belief, Gaussian | Dirac):
        raise TypeError(f"belief must be a Gaussian or a Dirac, got {type(belief).__name__}. Try moment_match.")
    noise, args = named_noise(cov, var, std, chol, optional=True), as_arguments(args)
    inputs = Inputs(belief.dtype, *float_dtypes(args), **noise)
    require_method(method)
    function = vector_function(f, belief.dim, inputs.dtype, args)
    given = next((Noise(inputs.exact(kind), kind).shaped(*function.shape) for kind in noise), None)
    model, fault = _linearize(inputs.dtype, method, function, belief._stored, jax.tree.map(la.on_device, given))
    return check(refuse("linearize", model, fault))


def require_method(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, got {method!r}.")
    return method


def vector_function(f: Callable[..., Array], dim: int, dtype: Any, args: tuple) -> Function:
    if not callable(f):
        raise TypeError(f"f must be a function, got {type(f).__name__}.")
    function = Function.trace(lambda *x: jnp.atleast_1d(jnp.asarray(f(*x))), jax.ShapeDtypeStruct((dim,), dtype), args)
    if len(function.shape) > 1:
        raise ValueError(f"f must map one state of shape ({dim},) to a vector, got shape {function.shape}.")
    return function


def row_function(f: Callable[..., Array], dim: int, dtype: Any, args: tuple, rows: int, owner: str) -> Function:
    """As `vector_function`, for one row of each array in `args`. The result holds all rows as its arguments."""
    data, fixed = eqx.partition(args, eqx.is_array)
    for leaf in jax.tree.leaves(data):
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"each array in the args of {owner} must have {rows} rows, got shape {leaf.shape}. Let the function "
                "close over what does not change."
            )

    def of_one_row(data: tuple) -> Function:
        first = (jax.tree.map(lambda x: jnp.asarray(x[0]), data),)
        return vector_function(lambda x, row: f(x, *eqx.combine(row, fixed)), dim, dtype, first)

    data = without_overflow(lambda data: of_one_row(data).program.jaxpr, data)
    function = of_one_row(data)
    return Function(function.closed_over, [jnp.asarray(x) for x in jax.tree.leaves(data)], function.program)


def line_near(
    function: Function, method: str, dtype: np.dtype, mean: Array, cov: Array, var: Array
) -> tuple[Affine, Float[Array, "m m"] | None, Array]:
    """The line that stands in for a function near N(mean, cov), any covariance that it misses, and a fault.

    `var` holds the variances of the noise that will be added. The function runs in `dtype`, and all else is in the
    working precision.
    """

    def judged(line: Affine, missed: Array | None, cov: Array, var: Array) -> tuple:
        """The function's dtype must be fine beside the deviations of what it predicts."""
        matrix, offset, about = lax.stop_gradient(line := opened(line, dtype))
        var = var + la.dot(la.matmul(matrix, cov), matrix) + (0 if missed is None else la.diagonal(missed))
        error = (
            0.5 * jnp.finfo(dtype).eps.item() * jnp.maximum(jnp.abs(offset), la.matvec(jnp.abs(matrix), jnp.abs(about)))
        )
        return (
            line,
            missed,
            flag(((var > 0) & (error**2 > VARIANCE_TOLERANCE**2 * var)).any(), LaplaceFault.COARSE, dtype),
        )

    if method == "taylor":
        point = la.wide(lambda mean: la.rounded(mean, dtype), mean)
        value, jacobian = function.with_jacobian(point)
        return la.wide(judged, Affine(jacobian, value, point), None, cov, var)
    points, whitener = la.wide(partial(_sigma_points, dtype), mean, cov)
    return la.wide(judged, *la.wide(_regress, jax.vmap(function)(points), mean, whitener), cov, var)


def _sigma_points(dtype: np.dtype, mean: Array, cov: Array) -> tuple[Float[Array, "2d+1 d"], Float[Array, "d d"]]:
    """mean ± √3 rootᵢ and the mean, for an upper triangular root of the covariance; and the inverse of that root.

    The points stay far enough apart for `dtype` to tell them apart, as after an exact reading they would not.
    """
    least = lax.stop_gradient(jnp.finfo(dtype).eps.item() / VARIANCE_TOLERANCE * mean)
    root, whitener = (x[::-1, ::-1] for x in la.ldl((cov + la.diagonal_matrix(least**2))[::-1, ::-1]).roots())
    steps = _REACH * root.T
    return (mean[None] + jnp.concatenate([steps, -steps, jnp.zeros_like(steps[:1])])).astype(dtype), whitener


def _regress(values: Array, mean: Array, whitener: Array) -> tuple[Affine, Float[Array, "m m"]]:
    """The line through a function's values at the sigma points, and the covariance that it misses.

    These are central differences, so the covariance is never indefinite, and both moments are exact for a sum of
    squares along the root's columns. See Nørgaard, Poulsen and Ravn (2000), "New developments in state estimation for
    nonlinear systems", Automatica 36(11).
    """
    eps, values = jnp.finfo(values.dtype).eps.item(), values.astype(mean.dtype)
    ahead, behind = jnp.split(values[:-1] - values[-1:], 2)
    # A bend that is only the rounding of the values must not give an exact sensor some noise.
    straight = jnp.abs(ahead + behind) <= 2 * eps * (2 * jnp.abs(values[-1:]) + jnp.abs(ahead - behind))
    slopes, bends = (ahead - behind) / (2 * _REACH), la.patch(straight, 0.0, ahead + behind) / (2 * _REACH**2)
    line = Affine(la.matmul(slopes.T, whitener), values[-1] + la.pairwise_sum(bends, 0), mean)
    return line, (_REACH**2 - 1) * la.gram(bends, bends)


def moments_of(belief: Form | Point) -> tuple[Array, Array, Array]:
    """The mean, the covariance and their fault."""
    if isinstance(belief, Point):
        return belief.value, la.diagonal_matrix(jnp.zeros_like(belief.value)), of_shape(belief.fault)
    solved = readout.solve(belief)
    return belief.anchor + solved.inverse.solution, solved.inverse.matrix, solved.mean_fault


@la.compiled(0, 1)
def _linearize(
    dtype: np.dtype, method: str, function: Function, belief: Any, noise: Noise | None
) -> tuple[LinearGaussian, Array]:
    (rows,), batch = function.shape, belief.fault.shape
    common_batch(belief=batch, **({} if noise is None else {noise.kind: noise.batch_shape}))

    def covariance(noise: Noise | None) -> tuple[Array, Array]:
        return opened(noise or Noise(jnp.zeros(rows, dtype), "var"), dtype).full(rows).matrix()

    def one(belief: Any, var: Array) -> tuple:
        mean, cov, fault = la.memberwise(lambda belief: moments_of(opened(belief, dtype)), [belief], [()])
        return *line_near(function, method if isinstance(belief, Stored) else "taylor", dtype, mean, cov, var), fault

    def judged(line: Affine, missed: Array | None, coarse: Array, fault: Array, noise: Noise | None) -> tuple:
        finite = jnp.isfinite(line.matrix).all((-2, -1)) & jnp.isfinite(line.offset).all(-1)
        own = jnp.where(coarse != 0, coarse, flag(~finite, SearchFault.BAD_START, dtype))
        fault = jnp.where(fault != 0, fault.astype(dtype), own)
        if missed is not None:
            cov, bad_noise = covariance(noise)
            missed, fault = jnp.add(*jnp.broadcast_arrays(missed, cov)), worst(fault, bad_noise.astype(dtype))
        # A model has no fault code, so NaN marks it. Adding NaN, unlike multiplying, lets `where` drop the member.
        marks = jnp.where(fault != 0, jnp.nan, jnp.zeros_like(fault, line.offset.dtype))[..., None]
        return line._replace(offset=jnp.add(*jnp.broadcast_arrays(line.offset, marks))), missed, fault

    least = la.wide(lambda noise: la.diagonal(covariance(noise)[0]).reshape(-1, rows).min(0), noise)
    line, missed, fault = la.wide(judged, *la.over_batch(one, batch, (0, None))(belief, least), noise)
    return LinearGaussian._of(dtype, *line, noise if missed is None else Noise(missed, "cov")), fault
