"""Least-squares fits against dense algebra, SciPy's MINPACK and quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import answers, assert_close, assert_derivatives, covariances, dense_posterior
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import jaxgauss as jg

BEACONS = np.array([[10.0, 0], [0, 12], [-9, 1], [1, -11], [8, 8]])


def ranges(x, beacons):
    return jnp.linalg.norm(x[None] - beacons, axis=-1)


def test_a_linear_fit_is_exact_with_gaps_correlation_and_a_prior(dtype, rng):
    matrix, y, cov, prior_cov = rng.normal(size=(5, 3)), rng.normal(size=5), *(covariances(rng, (), d) for d in (5, 3))
    y[1] = np.nan
    prior = jg.Gaussian.from_moments(np.ones(3, dtype), cov=prior_cov.astype(dtype))
    result = jg.laplace_least_squares(
        lambda x, m: m @ x, [9, 9, 9], y.astype(dtype), cov=cov.astype(dtype), prior=prior, args=(matrix.astype(dtype),)
    )
    assert result.converged
    assert_close(answers(result.belief), dense_posterior([(matrix, y, cov), (np.eye(3), np.ones(3), prior_cov)]), dtype)


def test_poor_starts_in_any_units_reach_minpacks_answer(rng):
    t = np.linspace(1, 10, 12)
    y = 200 * (1 - np.exp(-0.5 * t)) + rng.normal(size=12)

    def rise(b, t, unit):
        return b[0] * (1 - jnp.exp(-b[1] * unit * t))

    want = optimize.least_squares(lambda b: rise(b, t, 1) - y, [200, 0.5], method="lm", xtol=1e-14, ftol=1e-14)
    std = np.sqrt(np.diag(np.linalg.inv(want.jac.T @ want.jac)))
    for start, unit, noise in [([1, 1], 1, 1), ([1e4, 1e-3], 1, 1), ([50, 3], 1e9, 1), ([1, 1], 1, 1e12)]:
        units = np.array([1, 1 / unit])
        result = jg.laplace_least_squares(rise, start * units, y, std=noise, args=(t, float(unit)))
        assert_allclose(result.mean, want.x * units, rtol=1e-7)
        assert_allclose(result.std, noise * std * units, rtol=1e-5)
    for start, options, why in [([1, 1e4], {}, "curvature"), ([1, 1], {"max_steps": 2}, "step limit")]:
        result = jg.laplace_least_squares(rise, np.array(start, float), y, std=1, args=(t, 1.0), **options)
        assert not result.converged
        with pytest.raises(jg.BeliefError, match=why):
            jg.check(result)


@pytest.mark.as_a_user
def test_pytrees_held_coordinates_and_data_as_users_hold_it():
    def line(p, t):
        return p["slope"] * t + p["rest"][0] + p["rest"][1] * t**2

    t, y = pd.Series([0, 1, 2, 3, 4]), pd.Series([1, 3.5, None, 11.5, 17], dtype="Float64")
    start, free = {"slope": 0, "rest": [0, 0.5]}, {"slope": True, "rest": [True, False]}
    result = jg.laplace_least_squares(line, start, y, var=1, args=(t,), free=free)
    _, cov, _ = dense_posterior([(np.c_[np.ones(4), [0, 1, 3, 4]], np.zeros(4), np.eye(4))])
    assert_allclose([result.mean["slope"], *result.mean["rest"]], [2, 1, 0.5], atol=1e-10)
    assert_allclose([result.std["slope"], *result.std["rest"]], [cov[1, 1] ** 0.5, cov[0, 0] ** 0.5, 0])
    assert result.unflatten(result.belief.sample(jax.random.key(0), 7))["rest"].shape == (7, 2)


@pytest.mark.parametrize(("loss", "c"), [("huber", 1.345), ("cauchy", 2.385)])
def test_robust_losses_with_their_normalisers(loss, c):
    def cost(u):
        return (
            np.where(abs(u) < c, u * u / 2, c * (abs(u) - c / 2))
            if loss == "huber"
            else c * c / 2 * np.log1p(u * u / c / c)
        )

    def energy(x):
        return cost((y - x) / 0.5).sum() + len(y) * np.log(
            0.5 * 2 * integrate.quad(lambda u: np.exp(-cost(u)), 0, np.inf)[0]
        )

    y = np.array([0.1, -0.3, 0.2, 0.4, -0.1, 30])
    result = jg.laplace_least_squares(lambda x: x * jnp.ones(6), 5.0, y, std=0.5, loss=loss, hessian="full")
    mode = optimize.minimize_scalar(energy, (-1, 0, 1), tol=1e-10).x
    curvature = (energy(mode + 1e-3) - 2 * energy(mode) + energy(mode - 1e-3)) / 1e-6
    want = [mode, curvature**-0.5, 0.5 * np.log(2 * np.pi / curvature) - energy(mode)]
    assert_allclose([result.mean, result.std, result.log_evidence], want, rtol=1e-5)


def test_derivatives_reach_everything_through_the_mode(rng):
    def fit(y, std, beacons, centre, gain):
        prior = jg.Gaussian.from_moments(centre, std=3.0)
        found = jg.laplace_least_squares(
            lambda x, b: gain * ranges(x, b), jnp.zeros(2), y.at[1].set(jnp.nan), std=std, prior=prior, args=(beacons,)
        )
        return answers(found.belief)

    assert_derivatives(fit, 11 + rng.normal(size=5), 0.5 + rng.random(5), BEACONS, np.ones(2), 1.1)


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.slow
def test_the_range_noise_of_a_thousand_trilaterations_is_learned(dtype, rng):
    beacons = BEACONS.astype(dtype)
    ys = jax.vmap(ranges, (0, None))(2 * rng.normal(size=(1000, 2)), beacons) + 0.2 * rng.normal(size=(1000, 5))

    def loss(std):
        each = jax.vmap(lambda y: jg.laplace_least_squares(ranges, jnp.zeros(2), y, std=std, args=(beacons,)))
        return -each(ys).log_evidence.sum()

    result = jg.fit(loss, jg.Positive(1.0))
    assert result.converged and abs(result.params - 0.2) < 3 * 0.2 / np.sqrt(2 * 3000)


@pytest.mark.parametrize("count", [3, 41])
def test_a_member_that_fails_harms_no_other(count, rng):
    ys, beacons = 11 + 0.1 * rng.normal(size=(count, 5)), np.tile(BEACONS, (count, 1, 1))
    beacons[0, 2] = np.nan

    @jax.jit
    def slopes(gain, beacons, keep):
        def evidences(gain):
            results = jax.vmap(
                lambda y, b: jg.laplace_least_squares(lambda x: gain * ranges(x, b), jnp.zeros(2), y, std=0.5)
            )(ys, beacons)
            kept = jg.where(keep, results.belief, jg.Gaussian.from_moments(jnp.zeros(2), var=1.0))
            return kept.log_evidence.sum(), results

        return jax.grad(evidences, has_aux=True)(gain)

    others = np.arange(count) > 0
    slope, results = slopes(1.0, beacons, others)
    assert (results.converged == others).all() and np.isnan(slopes(1.0, beacons, others | True)[0])
    assert_allclose(slope, slopes(1.0, np.nan_to_num(beacons, nan=7), others)[0], equal_nan=False)
    with pytest.raises(jg.BeliefError, match=r"index \[0\].*not finite.*start"):
        jg.check(results)


def test_too_few_readings_give_a_message_and_a_maximum_is_no_fit():
    ring = jg.laplace_least_squares(ranges, [1.0, 1.0], [5.0], std=0.1, args=(BEACONS[:1],))
    assert ring.converged and not ring.belief.is_proper()
    assert not jg.laplace_least_squares(lambda x: jnp.concatenate([x, x * x]), [0.0], [0, 5], std=1).converged


@pytest.mark.parametrize("dtype", [np.float32])
def test_data_that_float32_erases_is_refused(dtype, rng):
    with pytest.raises(jg.BeliefError, match="float64"):
        jg.check(
            jg.laplace_least_squares(
                lambda x: 6.4e6 + x * jnp.ones(9), 0.0, 6.4e6 + 0.02 * rng.normal(size=9), std=0.02
            )
        )


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"y": np.ones((4, 2))}, ValueError, "shape that f returns.*vmap"),
        ({"std": -1}, jg.BeliefError, "negative"),
        ({"std": np.ones((3, 2))}, ValueError, "does not fit y"),
        ({"loss": "l1"}, ValueError, "huber"),
        ({"loss": "cauchy", "threshold": 1}, jg.BeliefError, "threshold"),
        ({"free": []}, ValueError, "at least 1"),
        ({"prior": 3.0}, TypeError, "prior must be a Gaussian"),
        ({"x0": np.zeros(5000)}, ValueError, "limit"),
    ],
)
def test_bad_input(options, error, text):
    with pytest.raises(error, match=text):
        jg.laplace_least_squares(lambda x: x, **({"x0": [0, 0], "y": [1, 2], "std": 1} | options))


@pytest.mark.parametrize(
    ("f", "start", "y", "why"),
    [
        (jnp.exp, [0], [0], "did not converge"),
        (lambda p: p[0] * jnp.exp(-p[1] * jnp.arange(4.0)), [1, 1], np.zeros(4), "improper|did not converge"),
        (lambda p: 1e-9 * p * p, [0], [1e-9], "curvature"),
        (lambda p: p * jnp.array([1, 1, jnp.nan]), [0], [1, 2, np.nan], "not finite"),
    ],
)
def test_a_fit_with_no_mode_has_no_mean(f, start, y, why):
    with pytest.raises(jg.BeliefError, match=why):
        _ = jg.laplace_least_squares(f, start, y, std=0.1).mean


def test_a_line_in_unix_time_is_fitted_or_called_collinear(rng):
    def fit(span):
        t = 1.7e9 + np.linspace(0, span, 50)
        return t, jg.laplace_least_squares(lambda p, t: p[0] + p[1] * t, [0, 0], y, std=0.1, args=(t,))

    y = np.linspace(3, 4, 50) + rng.normal(0, 0.1, 50)
    t, result = fit(1e4)
    assert_allclose([result.mean[1], result.std[1]], [np.polyfit(t - t[0], y, 1)[0], 0.1 / t.std() / 50**0.5], 1e-3)
    with pytest.raises(jg.BeliefError, match="collinear.*[Cc]entre"):
        _ = fit(10)[1].mean
