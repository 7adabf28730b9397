import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import answers, assert_close, covariances
from scipy import integrate, stats

import jaxgauss as jg


def random_belief(rng, batch=(), dim=3):
    return jg.Gaussian.from_moments(rng.normal(size=(*batch, dim)), cov=covariances(rng, batch, dim))


def function(belief):
    return belief.info, belief.precision, belief.log_value(np.ones(belief.dim, belief.dtype))


@pytest.mark.parametrize("dim", [1, 3, 20])
def test_from_moments_is_scipys_normal(dtype, rng, dim):
    mean, cov, x = rng.normal(size=dim), covariances(rng, (), dim), rng.normal(size=(5, dim))
    belief, density = jg.Gaussian.from_moments(mean, cov=cov), stats.multivariate_normal(mean, cov).logpdf(x)
    got = *answers(belief), belief.std, belief.info, belief.precision, belief.log_prob(x), belief.log_value(x)
    want = mean, cov, 0, np.diag(cov) ** 0.5, np.linalg.solve(cov, mean), np.linalg.inv(cov), density, density
    assert_close(got, want, dtype)


def test_the_evidence_is_the_integral():
    belief = jg.Gaussian.from_canonical([1.0, -2.0], [[2.0, 0.5], [0.5, 1.0]])
    area = integrate.dblquad(lambda x, y: np.exp(x - 2 * y - x * x - 0.5 * x * y - 0.5 * y * y), -20, 20, -20, 20)[0]
    assert_close([belief.log_evidence, belief.log_prob([0, 0])], [np.log(area), -np.log(area)])


def test_the_laws_of_the_product(dtype, rng):
    a, b = random_belief(rng, (50,)), jg.LinearGaussian(rng.normal(size=(50, 1, 3)), var=1).likelihood([2])
    c = jg.Gaussian.from_canonical(rng.normal(size=(50, 3)), -covariances(rng, (50,), 3))
    assert_close(function(a * b), function(b * a), dtype)
    assert_close(function((a * b) * c), function(a * (b * c)), dtype)
    assert_close(function(jg.fuse([a, b, c])), function(a * b * c), dtype)
    assert_close(function(a * b * c), [sum(x) for x in zip(*map(function, (a, b, c)), strict=True)], dtype)
    for belief in (a, b, c):
        assert_close(function(belief * jg.Gaussian.flat(3)), function(belief), dtype)


def test_a_product_carries_the_density_of_the_disagreement(rng):
    means, covs = rng.normal(size=(2, 3)), covariances(rng, (2,), 3)
    a, b = jg.Gaussian.from_moments(means, cov=covs)
    assert_close([(a * b).log_evidence], [stats.multivariate_normal(means[0], covs.sum(0)).logpdf(means[1])])


def test_the_three_names_of_noise_agree():
    want = function(jg.Gaussian.from_moments([1, 2], cov=[[4, 0], [0, 4]]))
    for noise in ({"var": 4}, {"std": 2}, {"var": [4]}, {"std": [2, 2]}):
        assert_close(function(jg.Gaussian.from_moments([1, 2], **noise)), want)


def test_batch_axes_broadcast(rng):
    product = random_belief(rng, (4, 1)) * jg.Gaussian.from_moments(np.zeros(3), var=np.ones((5, 1)))
    assert product.batch_shape == (4, 5) and product.dim == 3
    assert product.log_prob(np.zeros((7, 1, 1, 3))).shape == (7, 4, 5)
    assert product.log_value(np.zeros((7, 1, 1, 3))).shape == (7, 4, 5)
    assert jax.vmap(lambda b: b.mean, in_axes=1)(product).shape == (5, 4, 3)
    assert jg.Gaussian.from_moments(1.0, cov=2.0).mean.shape == (1,)
    assert jg.Gaussian.from_moments(np.zeros((0, 3)), cov=np.eye(3)).cov.shape == (0, 3, 3)


@pytest.mark.parametrize(
    "index",
    [1, -1, (2, 3), slice(None, None, -2), (..., 0), (None, 1), [2, 0], [], ([0, 1], [3, 2]), ([0, 2], ..., 1),
     np.array([True, False, True]), np.eye(3, 4, dtype=bool)],
    ids=str,
)  # fmt: skip
def test_indexing_follows_numpy_on_the_batch_axes(rng, index):
    belief = random_belief(rng, (3, 4))
    chosen = np.arange(12).reshape(3, 4)[index]
    assert_close([belief[index].cov], [np.reshape(belief.cov, (12, 3, 3))[chosen]])


def test_an_index_out_of_range_is_never_clamped(rng):
    belief = random_belief(rng, (3,))
    for index in (3, -4, [0, 3], (0, 0)):
        with pytest.raises(IndexError, match=r"batch shape \(3,\)"):
            belief[index]
    means = jax.jit(lambda i: belief[i].mean)(jnp.array([-1, 3]))
    assert np.isfinite(means[0]).all() and np.isnan(means[1]).all()
    assert len(list(belief)) == 3


def test_the_dtype_given_is_kept():
    narrow = jnp.ones(2, jnp.float32)
    for noise in (1.0, 1, [1.0, 2.0], np.array([1, 2]), narrow, np.float32(1)):
        assert jg.measurement(narrow, var=noise).log_prob([0.0, 0.0]).dtype == np.float32
    assert jg.measurement(narrow, var=np.ones(2)).dtype == np.float64
    assert jg.measurement(narrow, var=1).update(jg.LinearGaussian([[1, 0.1]], var=1), [1]).dtype == np.float32
    assert jg.measurement(jnp.ones(2, jnp.bfloat16), var=1).dtype == np.float32
    assert (jg.measurement(narrow, var=1) * jg.Gaussian.flat(2, dtype=np.float32)).dtype == np.float32
    assert (jg.measurement(narrow, var=1) * jg.measurement([1, 2], var=1)).mean.dtype == np.float64


def test_repr_never_raises():
    belief = jg.Gaussian.from_moments([1.0, 1234.5], std=2.0)
    assert repr(belief).startswith("Gaussian(mean=[1, 1234.5], std=[2, 2]")
    assert "batch_shape=(2, 3)" in repr(jg.Gaussian.flat(1, (2, 3)))
    assert "refused" in repr(jax.jit(lambda v: jg.measurement(0.0, var=v))(-1.0))
    assert "Gaussian" in repr(jax.tree.map(lambda _: 0, belief)) and "Gaussian" in repr(jax.eval_shape(lambda: belief))
    seen = []
    jax.jit(lambda b: seen.extend([repr(b), repr(belief)]))(belief)
    assert "dim=2" in seen[0] and "mean=" in seen[1]
