"""Slices, marginals, quotients, powers, entropies and samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import answers, assert_close, assert_derivatives, covariances
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxgauss as jg


@pytest.mark.parametrize("index", [[2], [3, 0], [-1, 0, 2], slice(1, 3), np.array([True, False, True, False])], ids=str)
def test_condition_and_marginal_match_moment_algebra(dtype, rng, index):
    mean, cov = rng.normal(size=4), covariances(rng, (), 4)
    held = np.arange(4)[index]
    free, value = np.setdiff1d(np.arange(4), held), rng.normal(size=(5, len(held)))
    belief, block = jg.Gaussian.from_moments(mean, cov=cov), cov[np.ix_(held, held)]
    assert_close(answers(belief.marginal(index)), (mean[held], block, 0), dtype)
    gain = np.linalg.solve(block, cov[np.ix_(held, free)])
    spread = np.broadcast_to(cov[np.ix_(free, free)] - cov[np.ix_(free, held)] @ gain, (5, len(free), len(free)))
    want = mean[free] + (value - mean[held]) @ gain, spread, stats.multivariate_normal(mean[held], block).logpdf(value)
    assert_close(answers(belief.condition(index, value)), want, dtype)


def test_slices_and_marginals_agree_with_a_grid():
    info, precision = np.array([1.0, -0.5]), np.array([[-0.3, 0.8], [0.8, 2.0]])  # improper, but not in x[1]
    belief, axis = jg.Gaussian.from_canonical(info, precision), np.linspace(-12, 12, 481)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    logs = grid @ info - 0.5 * ((grid @ precision) * grid).sum(-1)
    integrals = special.logsumexp(logs[200:280], 1) + np.log(0.05)
    assert_allclose(belief.marginal([0]).log_value(axis[200:280, None]), integrals, atol=1e-9)
    assert_allclose(belief.condition([0], axis[200:280, None]).log_evidence, integrals, atol=1e-9)
    assert_allclose(belief.condition([1], axis[100]).log_value(axis[:, None]), logs[:, 100], atol=1e-9)
    with pytest.raises(jg.BeliefError, match="diverges"):
        belief.marginal([1])


def test_integrating_out_a_flat_direction_refuses_only_the_evidence(dtype):
    def marginal(var):
        seen = jg.LinearGaussian([[1, 0, 0], [1, 0.3, -0.7]], var=var).likelihood([2, 1])
        return jg.where([True, False], seen, seen * jg.Gaussian.from_moments([2, 0, 0], var=1)).marginal([0])

    assert_close([marginal(4.0).mean[0], marginal(4.0).cov[0]], [[2], [[4]]], dtype)
    assert_allclose(jax.grad(lambda var: marginal(var)[0].cov.sum())(4.0), 1, rtol=1e-4)
    assert np.isfinite(jax.grad(lambda var: marginal(var)[1].log_evidence)(4.0))
    with pytest.raises(jg.BeliefError, match=r"index \[0\].*scale is infinite"):
        _ = (jg.check(marginal(4.0)) * jg.measurement(0.0, var=1)).log_evidence


def test_residues_never_look_proper(dtype, rng):
    rows = rng.normal(size=(1000, 2, 3)) * 10 ** rng.uniform(-3, 3, (1000, 1, 3))
    relative = jg.LinearGaussian(rows, std=10 ** rng.uniform(-1, 1, (1000, 2))).likelihood([0, 0])
    assert not jax.jit(lambda b: b.marginal([0]).is_proper())(relative).any()
    a, b = jg.Gaussian.from_moments(np.zeros(3), cov=covariances(rng, (2, 1000), 3))
    assert not ((a * b) / a / b).is_proper().any()


def test_quotients_and_powers(dtype, rng):
    a, b = jg.Gaussian.from_moments(1000 + rng.normal(size=(2, 20, 3)), cov=covariances(rng, (2, 20), 3))
    for got, want in [((a * b) / b, a), (a**2, a * a), (a**0.25 * a**0.75, a), (a * b**0, a), (a / b**-1, a * b)]:
        assert_close(answers(got), answers(want), dtype)
    assert_close([(a ** np.arange(20)).precision], [np.arange(20)[:, None, None] * np.asarray(a.precision)], dtype)
    assert not (a**-1).is_proper().any()
    with pytest.raises(jg.BeliefError, match="NaN"):
        a**np.nan


def test_a_soft_clamp_tends_to_conditioning(dtype, rng):
    belief = jg.Gaussian.from_moments(rng.normal(size=3), cov=covariances(rng, (), 3))
    assert_close(
        answers(belief.clamp([2, 0], [1, -1], std=1e-7).marginal([1])),
        answers(belief.condition([2, 0], [1, -1])),
        dtype,
    )


def test_entropies_and_distances_of_points(dtype, rng):
    mean, cov, x = rng.normal(size=3), 0.01 * covariances(rng, (), 3), rng.normal(size=(4, 3))
    belief, precision, row = jg.Gaussian.from_moments(mean, cov=cov), np.linalg.inv(cov), rng.normal(size=3)

    def entropy(*index):
        return stats.multivariate_normal(cov=cov[np.ix_(index, index)]).entropy()

    assert belief.entropy() < 0
    pairs = [
        (belief.entropy(), entropy(0, 1, 2)),
        (belief.mahalanobis_sq(x), (((x - mean) @ precision) * (x - mean)).sum(1)),
        (belief.log_partition, -stats.multivariate_normal(mean, cov).logpdf(np.zeros(3))),
        (belief.mutual_information([2]), entropy(2) + entropy(0, 1) - entropy(0, 1, 2)),
        (belief.mutual_information([2], [0]), entropy(2) + entropy(0) - entropy(0, 2)),
        (belief.information_gain(jg.LinearGaussian([row], var=0.02)), 0.5 * np.log1p(row @ cov @ row / 0.02)),
    ]
    assert_close(*zip(*pairs, strict=True), dtype)


@pytest.mark.parametrize(("dim", "batch"), [(1, 2), (3, 50), (130, 1)])
def test_samples_are_the_mean_plus_a_root_of_the_covariance(dtype, rng, dim, batch):
    mean, cov, key = rng.normal(size=(batch, dim)), covariances(rng, (batch,), dim), jax.random.key(0)
    draws = jg.Gaussian.from_moments(mean, cov=cov).sample(key, 7)
    upper = np.linalg.cholesky(cov[:, ::-1, ::-1])[:, ::-1, ::-1]
    assert_close([draws], [mean + np.einsum("bij,sbj->sbi", upper, jax.random.normal(key, draws.shape))], dtype)


def test_the_samplers_tails_are_right_beyond_four_deviations(dtype):
    belief, count = jg.Gaussian.from_moments([3.0, -1.0], cov=[[4.0, 1.9], [1.9, 1.0]]), 2_000_000
    scores = np.abs(np.asarray(belief.sample(jax.random.key(0), count)) - [3, -1]) / [2, 1]
    for limit in (4, 4.5):
        expected = 2 * count * stats.norm.sf(limit)
        assert_allclose((scores > limit).sum(0), expected, atol=3.5 * expected**0.5)


def test_derivatives_match_finite_differences(rng):
    def everything(mean, root, value):
        belief = jg.Gaussian.from_moments(mean, cov=root @ root.T)
        part = belief.condition([1], value) ** value[0] / belief.marginal([2, 0]) ** 0.2
        return (
            *answers(part),
            part.entropy(),
            part.log_partition,
            part.mahalanobis_sq(mean[:2]),
            part.sample(jax.random.key(0)),
        )

    assert_derivatives(everything, rng.normal(size=3), covariances(rng, (), 3), np.array([1.3]))


def test_bad_indexes():
    belief = jg.Gaussian.from_moments(np.zeros(3), var=1)
    for error, message, call in [
        (ValueError, "dimension 3", lambda: belief.marginal([3])),
        (ValueError, "dimension 3", lambda: belief.marginal([0.5])),
        (ValueError, "distinct", lambda: belief.marginal([2, -1])),
        (ValueError, "log_evidence", lambda: belief.marginal([])),
        (ValueError, "log_value", lambda: belief.condition([0, 1, 2], [0, 0, 0])),
        (ValueError, r"value must have shape \(\.\.\., 2\)", lambda: belief.condition([0, 1], [0, 0, 0])),
        (ValueError, "share no", lambda: belief.mutual_information([0], [0, 1])),
        (jg.BeliefError, "NaN", lambda: belief.condition([0], [np.nan])),
        (TypeError, "static", lambda: jax.jit(lambda index: belief.marginal(index))(jnp.array([0]))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_gain_from_a_sharp_partial_reading(dtype):
    gain = jg.Gaussian.from_moments([0, 0], std=1).information_gain(jg.LinearGaussian([[1, 1]], std=1e-3))
    np.testing.assert_allclose(gain, 0.5 * np.log1p(2e6), rtol=1e-5)


def test_beliefs_work_with_jit_disabled():
    with jax.disable_jit():
        np.testing.assert_allclose(jg.Gaussian.from_moments([1, 2], std=[1, 3]).cov, np.diag([1, 9]))
