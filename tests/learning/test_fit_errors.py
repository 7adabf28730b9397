"""Standard errors, and how `fit` runs its loss. All data but statsmodels' CO2 is simulated."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxgauss as jg

Z = 1 + 2 * np.random.default_rng(0).normal(size=400)
ERRORS = np.array([Z.std() / 20, Z.var() * (2 / 400) ** 0.5])  # of its mean and its variance


def normal(mean, var, z=Z):
    return 0.5 * ((jnp.asarray(z, var.dtype) - mean) ** 2 / var + jnp.log(var)).sum()


def flat(tree):
    return np.hstack([np.ravel(x) for x in jax.tree.leaves(tree)])


def test_errors_of_a_mean_and_a_variance(dtype):
    result = jg.fit(lambda p: normal(p["mean"], p["var"]), {"mean": 0, "var": jg.Positive(1)})
    assert result.std["var"].dtype == dtype
    assert_allclose(flat(result.std), ERRORS, rtol=2e-3)
    assert_allclose(result.belief.mean, [Z.mean(), Z.var()], rtol=1e-4)
    assert_allclose(result.belief.std, ERRORS, rtol=2e-3)
    assert_allclose(result.belief.log_evidence, np.log(2 * np.pi * ERRORS.prod()) - result.loss, atol=5e-3)
    assert result.summary().splitlines()[1].split() == ["mean", f"{Z.mean():.4g}", f"{ERRORS[0]:.2g}"]
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()


def test_errors_of_a_covariance_in_mixed_units(dtype, rng):
    points = rng.normal(size=(300, 3)) @ (rng.normal(size=(3, 3)) + 2 * np.eye(3)) * [0.1, 1, 30]
    result = jg.fit(
        lambda cov: -jg.Gaussian.from_moments([0, 0, 0], cov=cov).log_prob(points).sum(), jg.PositiveDefinite(np.eye(3))
    )
    cov = points.T @ points / 300
    want = np.sqrt((cov**2 + np.outer(cov.diagonal(), cov.diagonal())) / 300)
    assert_allclose(result.std, want, rtol=0.01)
    assert_allclose(result.belief.std, want[np.tril_indices(3)], rtol=0.01)


@pytest.mark.parametrize(("origin", "degree"), [(2000, 1), (50, 3), (0, 6)])
def test_errors_of_a_collinear_regression(dtype, rng, origin, degree):
    t = np.linspace(origin, origin + 20, 200)
    design, y = np.vander(t, degree + 1).astype(dtype), (t - origin + rng.normal(size=200)).astype(dtype)
    result = jg.fit(lambda p: 0.5 * ((design @ p - y) ** 2).sum(), np.zeros(degree + 1))
    root = np.linalg.inv(np.linalg.qr(design.astype(float))[1])
    assert_allclose(result.std, np.sqrt((root**2).sum(1)), rtol=0.02)


OPEN = {
    "ignored": (lambda m, v, a, b: normal(m, v), 5.0, jg.Positive),
    "a sum of means": (lambda m, v, a, b: normal(m, v) + normal(a + 3 * b, v * 0 + 1), 0.0, float),
    "a product": (lambda m, v, a, b: normal(m, v) + normal(a * b, v * 0 + 1), 1.0, float),
    "a sum of variances": (lambda m, v, a, b: normal(m, v) + normal(0, a**2 + b), 1.0, jg.Positive),
}


@pytest.mark.parametrize("name", OPEN)
def test_undetermined_parameters_are_named_and_spoil_no_other(dtype, name):
    loss, first, kind = OPEN[name]
    result = jg.fit(lambda p: loss(*p), (0.0, jg.Positive(1.0), first, kind(0.5)))
    assert_allclose(flat(result.std), [*ERRORS, np.inf, np.inf], rtol=5e-3)
    assert result.summary().count("undetermined") == 2 and not result.belief.is_proper()
    assert_allclose(result.belief.marginal([0, 1]).std, ERRORS, rtol=5e-3)


@pytest.mark.parametrize(("power", "rtol"), [(1, None), (2, 1e-5)])
def test_a_variance_at_zero_is_named_and_spoils_no_other(dtype, power, rtol):
    start = 0.0, jg.Positive(1.0), jg.Positive(0.3)
    result = jg.fit(lambda p: normal(p[0], p[1]) + normal(0, 9 + p[2] ** power), start, rtol=rtol)
    assert_allclose(flat(result.std)[:2], ERRORS, rtol=5e-3)
    assert np.isnan(result.std[2]) and result.summary().splitlines()[3].endswith("at its bound")
    assert_allclose(result.belief.marginal([0, 1]).std, ERRORS, rtol=5e-3)


def test_variances_from_starts_far_too_small_or_large(dtype):
    def loss(var, z):
        return -jg.fuse(jg.measurement(z[..., None], var=var[:, None]), axis=1).log_evidence.sum()

    for seed in range(20):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(2000, 3)) * np.sqrt(rng.uniform(0.3, 3, 3) * 10 ** rng.uniform(-8, 8))
        want = np.array([np.mean((z[:, i] - z[:, i - 1]) * (z[:, i] - z[:, i - 2])) for i in range(3)])
        errors = np.sqrt((2 * want**2 + want @ np.roll(want, 1)) / 2000)
        result = jg.fit(loss, jg.Positive(10 ** rng.uniform(-6, 6, 3)), z)
        assert_allclose((result.params - want) / errors, 0, atol=0.02)
        assert_allclose(result.std, errors, rtol=0.02)


def test_an_unconverged_fit_has_no_errors():
    with pytest.warns(RuntimeWarning, match="step limit"):
        result = jg.fit(lambda p: normal(*p), (50.0, jg.Positive(1e-3)), max_steps=2)
    assert "not converged after 2 steps" in result.summary()
    for name in ("std", "belief"):
        with pytest.raises(jg.BeliefError, match="did not converge"):
            getattr(result, name)


def test_errors_have_no_derivative_and_do_not_spoil_the_estimates():
    def fitted(scale):
        return jg.fit(lambda v: normal(0, v, scale * Z), jg.Positive(1.0))

    assert np.isnan(jax.grad(lambda scale: fitted(scale).std)(1.0))
    assert_allclose(jax.grad(lambda scale: fitted(scale).params)(1.0), 2 * np.mean(Z**2), rtol=1e-6)


@pytest.mark.as_a_user
@pytest.mark.parametrize("dtype", [np.float32])
def test_co2_agrees_with_statsmodels(dtype):
    y = sm.datasets.co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
    move, read = np.eye(13, k=-1), np.eye(1, 13) + np.eye(1, 13, 2)
    move[:2, :2], move[2, 1], move[2, 2:] = [[1, 1], [0, 1]], 0, -1

    def loss(var):
        models = jg.LinearGaussian(move, var=jnp.r_[var[1:], jnp.zeros(10)]), jg.LinearGaussian(read, var=var[0])
        return -jg.kalman_filter(jg.Gaussian.flat(13), *models, y[:, None]).log_evidence

    result = jg.fit(loss, jg.Positive([0.1, 0.1, 0.01, 0.01]), progress=False)
    model = sm.tsa.UnobservedComponents(y, "local linear trend", seasonal=12, use_exact_diffuse=True)
    peer = model.fit(method="nm", maxiter=3000, xtol=1e-7, ftol=1e-10, disp=False, cov_type="approx")
    assert_allclose((result.params - peer.params) / peer.bse, 0, atol=0.01)
    assert_allclose(result.std, peer.bse, rtol=0.01)


def test_a_batch_takes_turns_and_holds_the_loss_once(dtype, rng):
    z, evaluations = (rng.normal(size=(70, 30)) * 10 ** rng.uniform(-1, 1, (70, 1))).astype(dtype), []

    def loss(p, z):
        jax.debug.callback(lambda _: evaluations.append(1), z[0])
        return normal(p[0], p[1], jnp.arctan(jnp.tan(z / 100)) * 100)

    starts = np.where(np.arange(70) == 5, 1e-18, 1).astype(dtype)  # one member is slow
    fits = jax.jit(jax.vmap(lambda z, var: jg.fit(loss, (0.0, jg.Positive(var)), z)))
    assert fits.lower(z, starts).as_text().count("chlo.atan ") == 1
    result = fits(z, starts)
    assert_allclose(result.params[1], z.var(1), rtol=1e-3)
    assert_allclose(result.std[0], z.std(1) / 30**0.5, rtol=5e-3)
    jax.effects_barrier()
    assert len(evaluations) < 70 * result.steps.max()


def test_noise_in_the_last_digits_is_tolerated(dtype, rng):
    def shaken(x):
        """As a GPU's scatter-add is, which sums in another order at every call."""
        noise = jax.pure_callback(lambda x: rng.integers(-3, 4, x.shape).astype(dtype), jax.typeof(x), x)
        return x * (1 + np.finfo(dtype).eps * noise)

    @jax.custom_vjp
    def through(x):
        return shaken(x)

    through.defvjp(lambda x: (shaken(x), None), lambda _, cotangent: (shaken(cotangent),))
    for _ in range(5):
        result = jg.fit(lambda p: through(normal(through(p[0]), through(p[1]))), (0.0, jg.Positive(1.0)))
        assert_allclose(flat(result.params), [Z.mean(), Z.var()], rtol=1e-4)
        assert_allclose(flat(result.std), ERRORS, rtol=0.01)


@pytest.mark.parametrize("every", [2, 150])
def test_an_optimiser_that_updates_only_now_and_then(every):
    optimizer = optax.MultiSteps(optax.sgd(0.3), every)
    result = jax.jit(lambda: jg.fit(lambda x: (x - 2) ** 2 + 1, 0.0, optimizer=optimizer))()
    assert result.converged
    assert_allclose([result.params, result.std], [2, 0.5**0.5], rtol=1e-5)


def test_very_many_parameters_are_fitted_but_have_no_errors(rng):
    z = rng.normal(size=(20, 600)) * 10 ** rng.uniform(-1, 1, 600)
    result = jg.fit(lambda var: normal(0, var[None], z), jg.Positive(np.ones(600)), progress=False)
    assert_allclose(result.params, (z**2).mean(0), rtol=1e-5)
    with pytest.raises(ValueError, match="at most 500 parameters"):
        result.summary()


def test_a_batch_of_fits_in_the_float32_working_precision(rng):
    z = (rng.normal(size=(3, 50)) * [[0.01], [1], [100]]).astype(np.float32)
    with jax.enable_x64(False), jg.working_precision("float32"):
        result = jax.vmap(lambda z: jg.fit(lambda p: normal(*p, z), (0.0, jg.Positive(1.0))))(z)
        assert_allclose(result.params[1], z.var(1), rtol=1e-3)
        assert_allclose(result.belief.std[:, 0], z.std(1) / 50**0.5, rtol=5e-3)


def squares(p, design, y):
    return 0.5 * ((design @ p - y) ** 2).sum()


def test_a_dummy_for_every_level_spoils_no_slope(dtype):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        design = np.c_[rng.normal(size=100), np.ones(100), np.eye(3)[rng.integers(0, 3, 100)]]
        result = jg.fit(squares, np.zeros(5), design, 1 + 2 * rng.normal(size=100))
        assert_allclose(result.std, [np.linalg.norm(np.linalg.pinv(design)[0]), *[np.inf] * 4], rtol=0.01)
        assert np.abs(result.params).max() < 1e4


def test_derivatives_of_a_collinear_regression(dtype, rng):
    design, y = np.vander(np.arange(2010, 2025, dtype=dtype), 2), rng.normal(size=15).astype(dtype)
    got = jax.jacrev(lambda y: jg.fit(squares, np.zeros(2), design, y).params)(y)
    want = np.linalg.pinv(design.astype(float))
    assert_allclose(got / want[:, :1], want / want[:, :1], atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32])
def test_a_rough_loss_has_no_errors(dtype):
    def loss(x):
        """Its curvature at the minimum depends on the step that measures it."""
        return 100 + (jnp.abs(x) ** 1.5).sum()

    result = jg.fit(loss, [1.0, -2.0])
    assert result.converged and "could not be measured" in result.summary()
    with pytest.raises(jg.BeliefError, match="not smooth"):
        _ = result.std


def test_a_level_that_separates_a_logistic_regression_spoils_no_other(dtype, rng):
    design = np.c_[np.ones(2000), rng.normal(size=2000), np.arange(2000) < 3]
    y = ((rng.logistic(size=2000) < design[:, 1]) | (design[:, 2] > 0)).astype(float)
    result = jg.fit(lambda b, x, y: (jnp.logaddexp(0, x @ b) - y * (x @ b)).sum(), np.zeros(3), design, y)
    assert_allclose(result.std[:2], sm.Logit(y[3:], design[3:, :2]).fit(disp=False).bse, rtol=5e-3)
    assert not result.std[2] < 50


def test_a_batch_of_learning_rates():
    fits = jax.vmap(lambda rate: jg.fit(lambda x: (x - 1) ** 2 + 1, 0.0, optimizer=optax.sgd(rate)))
    assert_allclose(fits(jnp.array([0.1, 0.3])).params, 1, rtol=1e-6)
