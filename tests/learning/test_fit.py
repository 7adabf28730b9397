import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import jaxgauss as jg


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def scaled_rosenbrock(x, units, factor, shift):
    return factor * (rosenbrock(x / units) + shift)


def normal_loss(params, z):
    return -jg.Gaussian.from_moments(params["mean"], var=params["var"]).log_prob(z[:, None]).sum()


def sensors_loss(var, z):
    return -jg.fuse(jg.measurement(z[..., None], var=var[:, None]), axis=1).log_evidence.sum()


def three_cornered_hat(z):
    """The closed-form optimum of `sensors_loss` for three sensors."""
    a, b, c = np.asarray(z, float).T
    return [np.mean((a - b) * (a - c)), np.mean((b - a) * (b - c)), np.mean((c - a) * (c - b))]


def test_the_stopping_rule_assumes_no_scale(dtype):
    for units in ([1, 1], [1e-6, 1e6], [1e8, 1e8], [1e-9, 1e-9]):
        for factor, shift in [(1, 0), (1e-12, 0), (1e12, 0), (1, 1e3), (1e-6, -5)]:
            units = jnp.asarray(units, dtype)
            args = units, jnp.asarray(factor, dtype), jnp.asarray(shift, dtype)
            result = jg.fit(scaled_rosenbrock, jnp.array([-1.2, 1.0]) * units, *args)
            assert result.converged and result.params.dtype == dtype
            assert_allclose(result.params / units, 1, rtol=2e-3 if dtype == np.float32 else 1e-6)


def test_any_start_finds_the_same_variances(dtype, rng):
    z = jnp.asarray(rng.normal(size=(2000, 1)) * 5 + rng.normal(size=(2000, 3)) * [0.5, 1, 2])
    for start in ([1, 1, 1], [1e-8] * 3, [1e10] * 3, [1e-12, 1, 1], [1e6, 1e-6, 1], [1, 1e-9, 1e9]):
        result = jg.fit(sensors_loss, jg.Positive(start), z)
        assert result.converged, start
        assert_allclose(result.params, three_cornered_hat(z), rtol=2e-3, err_msg=str(start))


def test_a_location_and_a_variance_in_any_units(dtype, rng):
    for centre, spread in [(0, 1), (1e3, 0.5), (3e-6, 1e-6), (-2e6, 1e5)]:
        z = jnp.asarray(centre + spread * rng.normal(size=500))
        result = jg.fit(normal_loss, {"mean": 0, "var": jg.Positive(1)}, z)
        z = np.asarray(z, float)
        assert result.converged
        assert_allclose(result.params["mean"], z.mean(), atol=1e-3 * spread)
        assert_allclose(result.params["var"], z.var(), rtol=1e-3)


def test_many_parameters_of_mixed_size(dtype, rng):
    units = jnp.asarray(10 ** rng.uniform(-3, 3, 60))
    result = jg.fit(lambda x: rosenbrock(x / units), 0.5 * units)
    assert result.converged
    assert_allclose(result.params / units, 1, rtol=2e-3)


@pytest.mark.parametrize(
    ("loss", "start", "want"),
    [
        (lambda x: x**2, 3.0, 0),
        (lambda x: x**4, 3.0, 0),
        (lambda x: x**2 - 2 * x + 1, 5.0, 1),
        (lambda x: (x - 2) ** 2, 2.0, 2),
        (lambda x: (x**2 - 1) ** 2, 0.0, 1),
        (lambda x: 1e4 * x - jnp.log(x), 3.0, 1e-4),
    ],
    ids=["square", "quartic", "cancelling", "at the optimum", "on a peak", "NaN beyond zero"],
)
def test_awkward_scalar_losses(dtype, loss, start, want):
    result = jg.fit(loss, start)
    assert result.converged
    assert_allclose(abs(result.params), want, rtol=1e-3, atol=1e-7)  # a peak has a minimum on each side


def test_narrow_valleys_and_saddles_are_not_minima(dtype, rng):
    def squares(p, x, y):
        return jnp.mean((p[0] * x + p[1] - y) ** 2)

    for origin, slope, noise in [(1e5, 3, 1)] + [(2000, 0.3, 0.1)] * 15:
        x = jnp.linspace(origin, origin + 20, 200)
        y = slope * (x - origin) + 1000 + noise * jnp.asarray(rng.normal(size=200))
        result = jg.fit(squares, jnp.zeros(2), x, y)
        assert_allclose(result.params[0], np.polyfit(np.float64(x) - origin, np.float64(y), 1)[0], atol=noise / 80)
    far = jg.fit(lambda p: (p[0] - 1e5) ** 2 + rosenbrock(p[1:]), [0, -1.2, 1])
    assert_allclose(far.params, [1e5, 1, 1], rtol=1e-2)
    assert jg.fit(lambda p: (p[0] * p[1] - 1) ** 2, [0, 0]).loss < 1e-10


def test_float64_arguments_keep_their_digits(dtype, rng):
    z = 6.4e6 + 0.02 * rng.normal(size=(500, 3))
    result = jg.fit(sensors_loss, jg.Positive([1, 1, 1]), z)
    assert_allclose(result.params, three_cornered_hat(z), rtol=1e-2)  # a tenth of a standard error


@pytest.mark.as_a_user
def test_a_loss_with_reverse_mode_alone():
    times = jnp.linspace(0, 2, 5)
    result = jg.fit(lambda k: ((odeint(lambda y, t, k: -k * y, 1.0, times, k) - jnp.exp(-0.7 * times)) ** 2).sum(), 0.2)
    assert_allclose(result.params, 0.7, rtol=1e-5)


def test_a_variance_whose_optimum_is_zero(dtype):
    result = jg.fit(lambda v: (v + 1) ** 2, jg.Positive(1.0))
    assert result.converged and 0 <= result.params < 1e-4


def test_positive_definite_finds_the_sample_covariance(dtype, rng):
    points = rng.normal(size=(300, 3)) @ rng.normal(size=(3, 3)) * [1e-2, 1, 1e2]

    def loss(cov):
        return -jg.Gaussian.from_moments([0, 0, 0], cov=cov).log_prob(points).mean()

    result = jg.fit(loss, jg.PositiveDefinite([[1, 0, 0], [0, 1, 0], [0, 0, 1]]))
    assert result.converged
    assert_allclose(result.params, points.T @ points / 300, rtol=5e-3)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs(), optax.sgd(2e-3, 0.5)])
def test_other_optimisers(dtype, rng, optimizer):
    z = jnp.asarray(1 + 2 * rng.normal(size=200))
    result = jg.fit(normal_loss, {"mean": 0.0, "var": jg.Positive(1.0)}, z, optimizer=optimizer)
    assert result.converged
    assert_allclose([result.params["mean"], result.params["var"]], [z.mean(), z.var()], rtol=5e-3)


def test_another_optimiser_recovers_from_nan():
    result = jg.fit(lambda x: x - 0.01 * jnp.log(x), 0.5, optimizer=optax.adam(optax.cosine_decay_schedule(1.0, 1500)))
    assert_allclose(result.params, 0.01, rtol=1e-3)


def test_an_optimiser_sees_the_pytree():
    frozen = optax.multi_transform({"a": optax.sgd(0.2), "b": optax.set_to_zero()}, {"a": "a", "b": "b"})
    result = jg.fit(lambda p: (p["a"] - 1) ** 2 + p["b"] ** 2, {"a": 0, "b": 2}, optimizer=frozen)
    assert result.converged
    assert_allclose([result.params["a"], result.params["b"]], [1, 2])


def test_an_equinox_module_with_a_constrained_field(rng):
    class Model(eqx.Module):
        line: eqx.nn.Linear
        var: jax.Array
        power: int = 1

    def loss(model, x, y):
        mean = jax.vmap(model.line)(x**model.power)
        return -jg.Gaussian.from_moments(mean, var=model.var).log_prob(y).sum()

    x = rng.normal(size=(100, 2))
    y = x @ [[2.0], [-1.0]] + 0.5 + 0.1 * rng.normal(size=(100, 1))
    result = jg.fit(loss, Model(eqx.nn.Linear(2, 1, key=jax.random.key(0)), jg.Positive(1.0)), x, y)
    want, squares, *_ = np.linalg.lstsq(np.c_[x, np.ones(100)], y)
    assert result.converged and result.params.power == 1
    assert_allclose(np.r_[result.params.line.weight[0], result.params.line.bias], want[:, 0], rtol=1e-6)
    assert_allclose(result.params.var, squares / 100, rtol=1e-6)


def test_lists_integers_and_pandas():
    result = jg.fit(lambda x, y, w: (w * (x - y) ** 2).sum(), [0, 0], pd.Series([1.0, 2.0]), [1.0, 3.0])
    assert_allclose(result.params, [1, 2])


def test_under_jit_and_vmap_a_bad_member_harms_no_other(dtype, rng):
    z = jnp.asarray(rng.normal(size=(3, 50)) * [[1], [10], [1]]).at[2, 0].set(jnp.nan)
    result = jax.jit(jax.vmap(lambda z: jg.fit(normal_loss, {"mean": 0.0, "var": jg.Positive(1.0)}, z)))(z)
    assert result.converged.tolist() == [True, True, False]
    assert_allclose(result.params["var"][:2], z[:2].var(1), rtol=1e-3)
    with pytest.raises(jg.BeliefError, match=r"index \[2\].*not finite"):
        jg.check(result)


def test_derivatives_through_the_minimum(dtype):
    def best(k):  # the minimum of v − k³ log v is at k³
        return jg.fit(lambda v: v - k**3 * jnp.log(v), jg.Positive(k)).params

    got = [jax.grad(best)(2.0), jax.jvp(best, (2.0,), (1.0,))[1], jax.jit(jax.hessian(best))(2.0)]
    assert_allclose(got, 12, rtol=1e-3)


def test_derivatives_reach_args_and_are_nan_when_unconverged(rng):
    z = jnp.asarray(rng.normal(size=20))

    def variance(z, steps):
        return jg.fit(normal_loss, {"mean": 3.0, "var": jg.Positive(1.0)}, z, max_steps=steps).params["var"]

    assert_allclose(jax.grad(variance)(z, 500), jax.grad(jnp.var)(z), atol=1e-7)
    assert np.isnan(jax.jit(jax.grad(variance), static_argnums=1)(z, 2)).all()


@pytest.mark.parametrize(
    ("loss", "options", "cause"),
    [
        (rosenbrock, {"max_steps": 3}, "step limit"),
        (rosenbrock, {"optimizer": optax.sgd(1e-30), "max_steps": 300}, "step limit"),
        (lambda x: x.sum(), {"max_steps": 100}, "no minimum|has a minimum"),
        (lambda x: jnp.log(x - 9).sum(), {}, "not finite"),
        (lambda x: jnp.where(x > -2, x, jnp.nan).sum(), {}, "NaN just beyond"),
    ],
)
def test_failure_warns_and_returns_the_best_parameters(dtype, loss, options, cause):
    start = jnp.array([-1.2, 1.0])
    with pytest.warns(RuntimeWarning, match=cause):
        result = jg.fit(loss, start, **options)
    assert not result.converged and np.isfinite(result.params).all()
    assert not loss(result.params) > loss(start)
    assert result.steps <= options.get("max_steps", 5000)


def test_progress_bar(monkeypatch, capsys):
    jg.fit(rosenbrock, [-1.2, 1.0])
    assert not capsys.readouterr().err
    monkeypatch.setattr("jaxgauss._core.text._SECONDS_BEFORE_BAR", 0)
    jg.fit(rosenbrock, [-1.2, 1.0])
    assert "fit" in capsys.readouterr().err


def test_bad_arguments():
    with pytest.raises(ValueError, match="scalar"):
        jg.fit(lambda x: x, [1.0, 2.0])
    with pytest.raises(ValueError, match="at least one"):
        jg.fit(lambda x: 0.0, {"name": "a"})
    with pytest.raises(TypeError, match="optax"):
        jg.fit(rosenbrock, [1.0, 2.0], optimizer="adam")
    with pytest.raises(jg.BeliefError, match=r"index \[1\].*above zero"):
        jg.Positive([1.0, 0.0])
    with pytest.raises(jg.BeliefError, match="positive definite"):
        jg.PositiveDefinite([[1.0, 2.0], [2.0, 1.0]])


def test_a_loss_sees_todays_closed_over_values(caplog):
    def loss(x):
        return ((x - data) ** 2).sum() + weight * x**2

    data, weight = np.array([1.0, 3.0]), 2
    assert_allclose(jg.fit(loss, 0.0).params, 1)
    data = np.array([5.0, 7.0])
    with jax.log_compiles():
        assert_allclose(jg.fit(loss, 0.0).params, 3)
    assert "Compiling" not in caplog.text
    weight = 0
    assert_allclose(jg.fit(loss, 0.0).params, 6)


@pytest.mark.as_a_user
@pytest.mark.parametrize("dtype", [np.float32])
def test_where_drops_a_failed_fit_from_the_gradient_and_a_loss_of_zero_has_one(dtype):
    @jax.jit
    @jax.grad
    def slope(gain, keep):
        fits = jax.vmap(lambda y: jg.fit(lambda m: (m - gain * y) ** 2, 0.0))(jnp.array([2.0, 3.0, np.nan]))
        kept = jg.where(keep, fits, jax.tree.map(lambda x: x[0], fits))
        return kept.params.sum() + kept.loss.sum()

    assert abs(slope(1.5, np.array([True, True, False])) - 7) < 1e-3
    assert np.isnan(slope(1.5, np.array([True, True, True])))


def test_a_nullable_table_in_args_has_nan_in_its_gaps():
    table = pd.DataFrame({"a": [1, None, 4], "b": [2.5, 3.5, None]}).convert_dtypes()
    result = jg.fit(
        lambda mean, z: ((jnp.nan_to_num(z, nan=0) - mean) ** 2 * jnp.where(jnp.isnan(z), 0.0, 1.0)).sum(), 0.0, table
    )
    assert abs(result.params - 2.75) < 1e-6
