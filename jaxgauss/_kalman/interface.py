"""The filter and the smoother as users call them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import _kernels as la
from .._beliefs import Dirac, Gaussian, LinearGaussian, Noise, observation, opened
from .._core import Data, Inputs, float_dtypes, is_traced, of_shape, refuse, worst
from .._laplace import row_function, vector_function
from .chain import Chain, Model, Options
from .extended import Nonlinear, linearised
from .models import NonlinearGaussian, PerStep
from .results import FilterResult, SmootherResult
from .start import delay_of, start_of

AnyModel = LinearGaussian | NonlinearGaussian | PerStep

_LONG = 128  # steps from which an associative scan pays on an accelerator
MAX_WIDTH = 1024  # of a state or a reading; each step keeps matrices of that size


def kalman_filter(
    prior: Gaussian | Dirac, transition: AnyModel, sensor: AnyModel, ys: Data, *, parallel: bool | None = None
) -> FilterResult:
    """Each state given the readings up to it, for x[t + 1] ~ transition(x[t]) and ys[t] ~ sensor(x[t]).

    `prior` is over the state that `ys[0]` observes, and may be flat in any directions. `ys` is (T, m), and NaN is
    missing, so missing rows at the end give forecasts. Either noise may be singular or absent. Use `vmap` for a
    batch. `parallel` gives the same answers by an associative scan. By default an accelerator uses that for a long
    series, unless the batch is large, and a CPU does not.

    >>> walk, gauge = jg.LinearGaussian([[1]], var=1), jg.LinearGaussian([[1]], var=1)
    >>> np.round(jg.kalman_filter(jg.Gaussian.flat(1), walk, gauge, [[1], [4], [None]]).mean[:, 0], 4).tolist()
    [1.0, 3.0, 3.0]
    """
    return FilterResult(*_run("kalman_filter", prior, transition, sensor, ys, parallel))


def kalman_smoother(
    prior: Gaussian | Dirac, transition: AnyModel, sensor: AnyModel, ys: Data, *, parallel: bool | None = None
) -> SmootherResult:
    """Each state given all the readings. The arguments are those of `kalman_filter`.

    >>> walk, gauge = jg.LinearGaussian([[1]], var=1), jg.LinearGaussian([[1]], var=1)
    >>> np.round(jg.kalman_smoother(jg.Gaussian.flat(1), walk, gauge, [[1], [4]]).mean[:, 0], 4).tolist()
    [2.0, 3.0]
    """
    return SmootherResult(*_run("kalman_smoother", prior, transition, sensor, ys, parallel))


def _run(
    what: str, prior: Any, transition: AnyModel, sensor: AnyModel, ys: Data, parallel: bool | None
) -> tuple[Chain, np.dtype]:
    if not isinstance(prior, Gaussian | Dirac):
        raise TypeError(f"prior must be a Gaussian or a Dirac, got {type(prior).__name__}.")
    if prior.batch_shape:
        raise ValueError(f"prior must be one belief, got batch shape {prior.batch_shape}. Use vmap for a batch.")
    given = {"transition": transition, "sensor": sensor}
    models = {name: model.model if isinstance(model, PerStep) else model for name, model in given.items()}
    dtypes = [prior.dtype]
    for name, model in models.items():
        if not isinstance(model, LinearGaussian | NonlinearGaussian):
            raise TypeError(
                f"{name} must be a LinearGaussian, or a function with its noise in a NonlinearGaussian; got "
                f"{type(model).__name__}."
            )
        dtypes += model._dtypes if isinstance(model, LinearGaussian) else float_dtypes((model._noise, model._args))
    inputs = Inputs(*dtypes, ys=ys)
    readings = inputs.exact("ys")
    if readings.ndim != 2 or not len(readings):
        raise ValueError(
            f"ys must have shape (T, m) with at least one row, got {readings.shape}. Write a series of scalars as "
            "np.asarray(ys)[:, None], and use vmap for a batch."
        )
    if max(prior.dim, readings.shape[1]) > MAX_WIDTH:
        raise ValueError(
            f"a chain's states and readings have at most {MAX_WIDTH} entries, got {prior.dim} and {readings.shape[1]}. "
            "Time is the first axis of ys."
        )
    models = [
        _checked(
            name, models[name], len(readings) if isinstance(given[name], PerStep) else None, (rows, prior.dim), inputs
        )
        for name, rows in zip(given, (prior.dim, readings.shape[1]), strict=True)
    ]
    options = _options(prior, models, readings, parallel)
    chain, fault = _open(inputs.dtype, options, *jax.tree.map(la.on_device, (prior._stored, models, readings)))
    # What is known now stays concrete under jit, so that the result can compile less. All results have one structure.
    start = chain.start if options.diffuse is None else chain.start._replace(diffuse=np.bool_(options.diffuse))
    start = start if options.delayed else start._replace(delayed=np.False_)
    return refuse(what, replace(chain, start=start, options=Options(None, True, options.parallel)), fault), inputs.dtype


def _options(prior: Gaussian | Dirac, models: list, ys: Array, parallel: bool | None) -> Options:
    """As many choices as the kinds of the arguments and their concrete values decide."""
    parallel = None if parallel is None and len(ys) >= _LONG else bool(parallel)
    if isinstance(prior, Dirac) or any(isinstance(model, Nonlinear) for model in models):
        return Options(False, False, parallel)
    starts_late = is_traced(ys) or bool(np.isnan(np.asarray(ys)[0].astype(float)).all())
    if is_traced(shape := (prior._stored.gradient, prior._stored.precision)):
        return Options(None, starts_late, parallel)
    flat = not any(np.asarray(x).any() for x in jax.tree.leaves(shape))
    return Options(flat or None, flat and starts_late, parallel)


def _checked(name: str, model: Any, steps: int | None, shape: tuple[int, int], inputs: Inputs) -> Any:
    """Check a model's shapes. `steps` is None unless it varies in time."""

    def require_batch(part: str, batch: tuple[int, ...], optional: bool = False) -> None:
        if steps is None and batch:
            raise ValueError(
                f"the {name}'s {part} has batch shape {batch}. If that axis is time, pass per_step(model); for a batch "
                "of chains use vmap."
            )
        if steps is not None and batch != (steps,) and (batch or not optional):
            raise ValueError(
                f"the {name}'s {part} under per_step must have one row for each of the {steps} rows of ys, got batch "
                f"shape {batch}. The last transition leads to next_prior."
            )

    if isinstance(model, LinearGaussian):
        require_batch("model", model.batch_shape)
        if model._shape != shape:
            raise ValueError(f"the {name}'s matrix must be {shape} to fit the prior and ys, got {model._shape}.")
        return model._parts

    if steps is None:
        function = vector_function(model._f, shape[1], inputs.dtype, model._args)
    else:
        function = row_function(model._f, shape[1], inputs.dtype, model._args, steps, f"a per_step {name}")
    if function.shape != shape[:1]:
        raise ValueError(f"the {name}'s function must return shape {shape[:1]} to fit, got {function.shape}.")
    ((kind, value),) = (model._noise or {"var": 0}).items()
    noise = Noise(Inputs(inputs.dtype, **{kind: value}).exact(kind), kind).shaped(shape[0])
    require_batch(kind, noise.batch_shape, optional=True)
    return Nonlinear(function, noise, model._method, steps is not None)


@la.compiled(0, 1)
def _open(dtype: np.dtype, options: Options, prior: Any, models: list, ys: Array) -> tuple[Chain, Array]:
    """The chain, and the fault of bad input."""
    faults = []
    if any(isinstance(model, Nonlinear) for model in models):
        models, *faults = linearised(prior, models, ys, dtype)

    def prepare(prior: Any, models: list) -> tuple:
        prior, models = opened((prior, models), dtype)
        checked = ((x, jnp.zeros((), dtype)) if isinstance(x, Model) else Model.of(x) for x in models)
        (transition, sensor), faults = zip(*checked, strict=True)
        eps = jnp.finfo(sensor.matrix.dtype).eps
        singular = sensor.var == 0 if sensor.cov is None else la.invert(sensor.cov).condition > 0.01 / eps
        start = start_of(prior, transition, sensor, options.diffuse)
        return (start, transition, sensor, singular.any()), worst(start.form.fault, *faults)

    def read(parts: tuple, ys: Array, *faults: Array) -> tuple[Chain, Array]:
        (start, transition, sensor, exact), (ys, observed, bad_ys) = parts, observation(opened(ys, dtype))
        delay = delay_of(start.delayed if options.delayed else None, transition, observed)
        fault = worst(bad_ys.max(), *faults).astype(ys.dtype)
        start = start._replace(form=start.form._replace(fault=fault))
        return Chain(start, transition, sensor, exact, delay, ys, observed, options), of_shape(fault).astype(dtype)

    # The model is prepared apart from the readings, so that series with one model share it.
    parts, fault = la.wide(prepare, prior, models)
    return la.wide(read, parts, ys, fault, *faults)
