import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import answers, assert_close, assert_derivatives, covariances, dense_posterior
from scipy import stats

import jaxgauss as jg


@pytest.mark.parametrize(("rows", "dim"), [(1, 1), (2, 4), (5, 2), (40, 3)])
def test_likelihood_and_update_match_dense_algebra(dtype, rng, rows, dim):
    matrix, offset, about = rng.normal(size=(rows, dim)), rng.normal(size=rows), rng.normal(size=dim)
    noise, y, mean, cov = (
        covariances(rng, (), rows),
        rng.normal(size=rows),
        rng.normal(size=dim),
        covariances(rng, (), dim),
    )
    y[1::3] = np.nan
    model, prior = (
        jg.LinearGaussian(matrix, offset, cov=noise, about=about),
        jg.Gaussian.from_moments(mean, cov=cov),
    )
    want = dense_posterior([(matrix, y - offset + matrix @ about, noise), (np.eye(dim), mean, cov)])
    for posterior in (
        prior.update(model, y),
        prior * model.likelihood(y),
        model.likelihood(y, near=mean) * prior,
    ):
        assert_close(answers(posterior), want, dtype)


def test_a_likelihood_is_the_density_of_y(rng):
    matrix, y, x = rng.normal(size=(4, 1, 2, 3)), rng.normal(size=(5, 2)), rng.normal(size=3)
    likelihood = jg.LinearGaussian(matrix, 0.5, std=[1, 2]).likelihood(y)
    assert likelihood.batch_shape == (4, 5) and not likelihood.is_proper().any()
    assert_close([likelihood.log_value(x)], [stats.norm(matrix @ x + 0.5, [1, 2]).logpdf(y).sum(-1)])


def test_a_tall_regression_from_a_flat_prior(dtype, rng):
    design = np.c_[np.ones(200_000), rng.normal(size=200_000)].astype(dtype)
    y = (design @ [1000.0, -2.0] + 0.5 * rng.normal(size=len(design))).astype(dtype)
    posterior = jg.Gaussian.flat(2).update(jg.LinearGaussian(design, std=0.5), y)
    design, y = design.astype(float), y.astype(float)
    np.testing.assert_allclose(posterior.mean, np.linalg.lstsq(design, y)[0], atol=1e-4)
    np.testing.assert_allclose(posterior.precision, design.T @ design / 0.25, rtol=1e-5)


def test_a_missing_observation_changes_nothing():
    prior = jg.Gaussian.from_moments([1.0, 2.0], var=3.0)
    assert_close(answers(prior.update(jg.LinearGaussian([[1, 1]], var=1), [np.nan])), answers(prior))


def test_derivatives_match_finite_differences(rng):
    @jax.jit
    def posterior(matrix, offset, about, root, y, mean):
        model = jg.LinearGaussian(matrix, offset, cov=root @ root.T, about=about)
        y = y + jnp.array([0, jnp.nan, 0])
        return answers(jg.Gaussian.from_moments(mean, var=2.0).update(model, y) * model.likelihood(-y, near=mean))

    parts = [rng.normal(size=shape) for shape in [(3, 4), 3, 4]] + [
        covariances(rng, (), 3),
        rng.normal(size=3),
        rng.normal(size=4),
    ]
    assert_derivatives(posterior, *parts)


def test_a_model_from_vmap_is_a_batch(rng):
    matrices = rng.normal(size=(3, 2, 2))
    mapped = jax.vmap(lambda h: jg.LinearGaussian(h, var=2.0))(matrices)
    assert mapped.batch_shape == (3,) and "2 -> 2" in repr(mapped)
    assert_close(answers(mapped.likelihood([1, 2])), answers(jg.LinearGaussian(matrices, var=2.0).likelihood([1, 2])))


def test_a_batched_model_can_be_mapped_and_scanned(rng):
    model, y = jg.LinearGaussian(rng.normal(size=(6, 1, 2)), var=2.0), rng.normal(size=(6, 1))
    last, _ = jax.lax.scan(lambda b, step: (b.update(*step), None), jg.Gaussian.flat(2), (model, y))
    assert_close(answers(last), answers(jg.fuse(jax.vmap(lambda m, y: m.likelihood(y))(model, y))))


def test_noise_that_is_off_only_by_rounding_is_accepted(dtype, rng):
    units = (10 ** rng.uniform(-4, 4, (200, 4, 1))).astype(dtype)
    a, g = (units * rng.normal(size=(200, 4, k)).astype(dtype) for k in (6, 2))
    skewed = a @ covariances(rng, (200,), 6).astype(dtype) @ a.swapaxes(1, 2)
    assert (skewed != skewed.swapaxes(1, 2)).any()
    assert jg.Gaussian.from_moments(np.zeros(4), cov=skewed).is_proper().all()
    assert jg.Gaussian.from_canonical(np.zeros(4), skewed).is_proper().all()
    g[::2, 1] = 0
    singular = jg.LinearGaussian(np.eye(4), cov=g @ g.swapaxes(1, 2))
    with pytest.raises(jg.BeliefError, match="infinite precision"):
        singular.likelihood(np.zeros(4))
