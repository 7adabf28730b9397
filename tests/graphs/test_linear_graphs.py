import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivatives, dense_posterior
from numpy.testing import assert_allclose

import jaxgauss as jg


def differences(edges, y, var, dim=1):
    return jg.Factor(edges, jg.LinearGaussian(np.hstack([-np.eye(dim), np.eye(dim)]), var=var).likelihood(y))


def grid(side):
    ids = np.arange(side * side).reshape(side, side)
    return np.vstack([np.c_[x[1:].ravel(), x[:-1].ravel()] for x in (ids, ids.T)])


def chain(count):
    return np.c_[np.arange(count - 1), np.arange(1, count)]


def random_graph(rng, dims, batches, dtype=np.float64):
    """Random readings of the given rows of variables, in units that span twelve decades; and the dense answers."""
    offsets, units = np.r_[0, np.cumsum(dims)], 10 ** rng.uniform(-6, 6, sum(dims))
    factors, dense = [], []
    for batch in map(np.array, batches):
        where = np.array([np.concatenate([np.arange(*offsets[v : v + 2]) for v in row]) for row in batch])
        count, size = where.shape
        rows = size if batch.shape[1] == 1 else max(size // 2 - 1, 1)
        matrix = (rng.normal(size=(count, rows, size)) + 3 * np.eye(rows, size)) / units[where][:, None]
        matrix, y = matrix.astype(dtype), rng.normal(size=(count, rows)).astype(dtype)
        factors.append(jg.Factor(batch, jg.LinearGaussian(matrix, var=0.5).likelihood(y)))
        dense += [(h @ np.eye(offsets[-1])[i], z, 0.5 * np.eye(rows)) for h, i, z in zip(matrix, where, y, strict=True)]
    return jg.FactorGraph(factors, dims), dense_posterior(dense)


def assert_marginals(result, dims, mean, cov, tolerance, variances=True):
    offsets, std = np.r_[0, np.cumsum(dims)], np.sqrt(np.diag(cov))
    for dim in set(dims):
        ids = np.flatnonzero(np.equal(dims, dim))[::-1]
        belief, where = result.belief(ids), offsets[ids, None] + np.arange(dim)
        assert_allclose((np.asarray(belief.mean) - mean[where]) / std[where], 0, atol=tolerance)
        if variances:
            error = np.asarray(belief.cov) - cov[where[:, :, None], where[:, None]]
            assert_allclose(error / (std[where][:, :, None] * std[where][:, None]), 0, atol=tolerance)


def test_loops_a_star_and_a_lone_variable_in_mixed_dimensions_and_units(rng, dtype):
    dims, odd, even = [2, 3] * 150 + [1], np.arange(1, 300, 2), np.arange(0, 300, 2)
    pairs = np.c_[rng.choice(odd[:100], 300), rng.choice(even[:100], 300)]
    pairs[::2] = pairs[::2, ::-1]
    star = np.c_[np.full(49, 299), even[100:149], odd[100:149]]
    graph, (mean, cov, evidence) = random_graph(rng, dims, [odd[:, None], even[:, None], [[300]], pairs, star], dtype)
    result, tolerance = graph.solve(), 1e-3 if dtype == np.float32 else 1e-9
    assert result.exact and result.log_evidence.dtype == dtype
    assert_marginals(result, dims, mean, cov, tolerance)
    both, where = result.joint([3, 0]), [7, 8, 9, 0, 1]
    std = np.sqrt(np.diag(cov))[where]
    assert_allclose((np.asarray(both.mean) - mean[where]) / std, 0, atol=tolerance)
    assert_allclose((np.asarray(both.cov) - cov[np.ix_(where, where)]) / np.outer(std, std), 0, atol=tolerance)
    assert_allclose([result.log_evidence, result.belief(7).log_evidence], evidence, atol=10 * tolerance)


def test_propagation_is_exact_on_a_tree_with_improper_messages(rng):
    dims = [2, 2, 2, 1, 2, 2, 1]
    graph, (mean, cov, evidence) = random_graph(
        rng, dims, [[[0], [2], [4], [5]], [[0, 1, 2], [1, 4, 5]], [[3, 1], [5, 6]]]
    )
    result = graph.propagate()
    assert result.exact and result.converged
    assert_marginals(result, dims, mean, cov, 1e-8)
    assert_allclose(-result.bethe_free_energy, evidence)


def test_loopy_propagation_from_one_distant_anchor_and_from_a_warm_start(rng, dtype):
    edges, y, var = grid(12), rng.normal(size=(264, 1)), rng.uniform(0.3, 3, (264, 1))

    def graph(z):
        return jg.FactorGraph([jg.Factor([[0]], jg.measurement(z, var=0.01)), differences(edges, y, var)], 1)

    exact, result = graph(1000.0).solve().belief(), graph(1000.0).propagate(0.2)
    assert result.converged and not result.exact
    assert (np.abs(result.belief().mean - exact.mean) < 1e-3).all()
    again = graph(1000.0).propagate(0.2, start=result)
    assert 10 * again.steps < result.steps
    assert_allclose(graph(1001.0).propagate(0.2, start=result).belief().mean, exact.mean + 1, atol=1e-3)


def test_a_chain_equals_the_smoother(rng):
    matrix, ys = rng.normal(size=(2, 2)) / 2, rng.normal(size=(300, 1))
    ys[rng.random(300) < 0.2] = np.nan
    sensor = jg.LinearGaussian([[1, 0.5]], var=0.3)
    steps = jg.LinearGaussian(np.hstack([-matrix, np.eye(2)]), var=[0.5, 2]).likelihood([0, 0])
    factors = [jg.Factor(chain(300), steps), jg.Factor(np.arange(300)[:, None], sensor.likelihood(ys))]
    result = jg.FactorGraph(factors, 2).solve()
    want = jg.kalman_smoother(jg.Gaussian.flat(2), jg.LinearGaussian(matrix, var=[0.5, 2]), sensor, ys)
    assert_allclose(result.belief().mean, want.mean, atol=1e-9)
    assert_allclose(result.belief().cov, want.cov, atol=1e-9)
    assert_allclose(result.log_evidence, want.log_evidence)


@pytest.mark.parametrize("method", ["solve", "propagate"])
def test_derivatives(rng, method):
    def answers(z, y, std):
        readings = jg.Factor(np.arange(16)[:, None], jg.measurement(z, std=std[0]))
        result = getattr(jg.FactorGraph([readings, differences(grid(4), y, std[1] ** 2)], 1), method)()
        belief = result.belief([0, 5, 15])
        return belief.mean, belief.cov, belief.log_evidence[0]

    assert_derivatives(answers, rng.normal(size=(16, 1)), rng.normal(size=(24, 1)), np.array([0.7, 1.2]))


def test_a_bad_member_harms_no_other_and_is_named_afterwards():
    def solve(weight):
        prior = jg.Factor([[0], [3]], jg.measurement([[1.0], [1.0]], var=1) ** jnp.array([1.0, weight]))
        return jg.FactorGraph([prior, differences([[0, 1], [1, 2], [3, 4]], [1.0], 0.3)], 1).solve()

    weights = jnp.array([1.0, 0.0, 2.0])
    slopes = jax.vmap(jax.grad(lambda weight: solve(weight).log_evidence))(weights)
    assert_allclose(slopes, -0.5 * (np.log(2 * np.pi) + np.array([1, np.nan, 0.5])))
    with pytest.raises(jg.BeliefError, match=r"for variable [34] at batch index \[1\].*under-constrained"):
        jg.check(jax.vmap(solve)(weights))


@pytest.mark.parametrize("dtype", [np.float32])
def test_float32_is_right_or_refused_along_a_chain(dtype, working):
    count, seen = 3000, set()

    @jax.jit
    def answers(var, step, weight):
        readings = jg.measurement(step * np.arange(count)[:, None].astype(dtype), var=var)
        readings = readings ** jnp.where(np.arange(count) == 0, 1, weight)
        factors = [jg.Factor(np.arange(count)[:, None], readings), differences(chain(count), step[None], var)]
        result = jg.FactorGraph(factors, 1).solve()
        return result.belief().mean[:, 0], result.belief().std[:, 0], result.log_evidence

    for var, step, weight in [(v, s, w) for v in (0.01, 0.3) for s in (0, 0.1, 4) for w in (0, 1e-6, 1e-4, 1e-2, 1)]:
        mean, std, evidence = map(np.asarray, answers(*map(dtype, (var, step, weight))))
        weights = np.r_[1.0, np.full(count - 1, weight)]
        ahead, behind = weights.copy(), weights.copy()  # the precision from each side, by the scalar recursion
        for i in range(1, count):
            ahead[i] += ahead[i - 1] / (1 + ahead[i - 1])
            behind[-1 - i] += behind[-i] / (1 + behind[-i])
        want = np.sqrt(var / (ahead + behind - weights))
        logdet = np.log1p(ahead[:-1]).sum() + np.log(ahead[-1])
        want_evidence = -0.5 * ((weights.sum() - 1) * np.log(2 * np.pi * var) + logdet)
        assert not (np.abs(mean - step * np.arange(count)) > 0.1 * want).any()
        assert not (np.abs(std / want - 1) > 0.025).any() and not abs(evidence - want_evidence) > 0.1
        assert weight < 1e-2 or np.isfinite(mean).all()
        seen.add(bool(np.isfinite(evidence)))
    assert seen == ({True, False} if working == np.float32 else {True})


def test_propagation_refuses_a_free_origin_and_reports_divergence():
    with pytest.raises(jg.BeliefError, match="variable"):
        _ = jg.FactorGraph(differences(grid(4), [0.3], 0.7), 1).propagate().belief().mean
    pairs = np.transpose(np.triu_indices(4, 1))  # proper, but too tightly coupled
    own = jg.Factor(np.arange(4)[:, None], jg.Gaussian.from_canonical([[1], [2], [0], [0]], [[1]]))
    graph = jg.FactorGraph([own, jg.Factor(pairs, jg.Gaussian.from_canonical([0, 0], [[0, 0.35], [0.35, 0]]))], 1)
    result = graph.propagate()
    assert not result.converged
    with pytest.raises(jg.BeliefError, match="diverged"):
        result.belief()
    want = np.linalg.solve(0.65 * np.eye(4) + 0.35, [1, 2, 0, 0])
    assert_allclose(graph.propagate(0.5).belief().mean[:, 0], want)
    own = jg.Factor(np.arange(4)[:, None], jg.Gaussian.from_canonical([0], [[1]]))
    saddle = jg.FactorGraph([own, jg.Factor(pairs, jg.Gaussian.from_canonical([0, 0], [[0, -0.34], [-0.34, 0]]))], 1)
    with pytest.raises(jg.BeliefError, match="negative curvature"):
        saddle.propagate()


def test_propagation_on_uneven_trees_and_the_derivative_along_a_weak_direction(rng):
    @jax.jit
    def both(z, prior, y, std):
        graph = jg.FactorGraph([jg.Factor([[0]], jg.measurement(z, std=prior)), differences(chain(60), y, std**2)], 1)
        return graph.propagate().belief().mean[:, 0]

    for _ in range(20):
        y, std = rng.normal(size=(59, 1)), 10 ** rng.uniform(-2.5, 2.5, (59, 1))
        assert_allclose(both(1.0, 1.0, y, std), 1 + np.cumsum(np.r_[0, y[:, 0]]), atol=1e-3)

    def loopy(z):
        factors = [jg.Factor([[0]], jg.measurement(z, std=10)), differences(grid(4), [0.3], 0.1)]
        return jg.FactorGraph(factors, 1).propagate(tolerance=1e-3).belief(15).mean[0]

    assert_allclose(jax.grad(loopy)(1.0), 1)


@pytest.mark.parametrize("dtype", [np.float32])
def test_a_hub_with_many_leaves(dtype, rng):
    z, leaves = rng.normal(0, 10, (20_000, 1)), np.arange(1, 20_001)[:, None]
    factors = [jg.Factor(leaves, jg.measurement(z, std=10)), differences(np.c_[0 * leaves, leaves], [0], 0.01)]
    hub = jg.FactorGraph(factors, 1).solve().belief(0)
    assert_allclose([hub.mean[0], hub.std[0]], [z.mean(), (100.01 / 20_000) ** 0.5], atol=1e-3)


def test_too_much_fill_is_refused_at_once(rng):
    edges = np.c_[np.arange(60_000), np.arange(60_000) + rng.integers(1, 20_000, 60_000)] % 20_000
    with pytest.raises(ValueError, match="propagate"):
        jg.FactorGraph(differences(edges, [0, 0, 0], 1, 3), 3).solve()


@pytest.mark.parametrize(
    "edges, dims, message",
    [
        ([[0, -1]], 1, "got -1"),
        ([[0, 0.5]], 1, "got 0.5"),
        ([["a", "b"]], 1, "np.unique"),
        ([0, 1], 1, r"\(F, arity\)"),
        ([[0, 1], [2, 2]], 1, "variable 2 is repeated in factor 1"),
        ([[0, 10**9]], 1, "variable 1 has no factor"),
        ([[0, 1]], [1, 1, 1], "variable 2 has no factor"),
        ([[0, 2]], [1, 1], "variable 2 is out of range"),
        ([[0, 1]], [1, 2], r"variables \[0, 1\] have dimensions \[1, 2\]"),
    ],
)
def test_bad_structure_is_refused_by_name(edges, dims, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.FactorGraph(differences(edges, [1], 1), dims)
