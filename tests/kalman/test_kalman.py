"""Chains against dense algebra, statsmodels and the belief operations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import answers, assert_close, assert_derivatives, covariances, dense_posterior
from numpy.testing import assert_allclose
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import jaxgauss as jg
from jaxgauss._kalman import filtering
from jaxgauss._kalman.recursions import prefixes
from jaxgauss._kernels import widening
from jaxgauss._kernels.schedules import Target

T, D, M = 6, 3, 2


def random_chain(rng):
    """Parts that vary in time, and readings with gaps."""
    ys = rng.normal(size=(T, M))
    ys[1, 0] = ys[3] = np.nan
    move = 0.6 * rng.normal(size=(T, D, D)), rng.normal(size=(T, D)), covariances(rng, (T,), D)
    return move, (rng.normal(size=(T, M, D)), rng.normal(size=(T, M)), covariances(rng, (T,), M)), ys


def models(*parts):
    return [jg.per_step(jg.LinearGaussian(matrix, offset, cov=cov)) for matrix, offset, cov in parts]


def dense(move, sensor, ys, seen=T):
    """The joint posterior of T + 1 states after `seen` readings, from a prior on the first coordinate alone."""
    block = np.eye((T + 1) * D).reshape(T + 1, D, -1)
    factors = [(block[0, :1], [2.0], [[3.0]])]
    factors += [(block[t + 1] - move[0][t] @ block[t], move[1][t], move[2][t]) for t in range(T)]
    factors += [(sensor[0][t] @ block[t], ys[t] - sensor[1][t], sensor[2][t]) for t in range(seen)]
    mean, cov, evidence = dense_posterior(factors)
    return mean.reshape(T + 1, D), cov.reshape(T + 1, D, T + 1, D).swapaxes(1, 2), evidence


def partly_flat():
    return jg.measurement([2, np.nan, np.nan], var=3)


@pytest.mark.parametrize("parallel", [False, True])
def test_every_answer_matches_dense_algebra(parallel, rng):
    move, sensor, ys = random_chain(rng)
    mean, cov, evidence = dense(move, sensor, ys)
    result, t = jg.kalman_smoother(partly_flat(), *models(move, sensor), ys, parallel=parallel), np.arange(T)
    assert_close([*answers(result), result.lag_one_cov], [mean[:T], cov[t, t], evidence, cov[t[1:], t[:-1]]])
    result = jg.kalman_filter(partly_flat(), *models(move, sensor), ys, parallel=parallel)
    so_far = [dense(move, sensor, ys, k + 1) for k in t]
    want = [[m[k] for k, (m, _, _) in enumerate(so_far)], [c[k, k] for k, (_, c, _) in enumerate(so_far)]]
    assert_close([result.mean, result.cov], want)
    if not parallel:
        evidences = [found[2] for found in so_far]
        assert_close([*answers(result.beliefs), result.step_log_evidence.cumsum()], [*want, evidences, evidences])
        assert_close(answers(result.next_prior), [mean[T], cov[T, T], evidence])


def test_path_samples_have_the_joint_covariance(rng):
    move, sensor, ys = random_chain(rng)
    mean, cov, _ = dense(move, sensor, ys)
    result = jg.kalman_smoother(partly_flat(), *models(move, sensor), ys)
    paths = result.sample(jax.random.key(0), 40_000)
    assert jax.eval_shape(lambda key: result.sample(key, (2, 0)), jax.random.key(0)).shape == (2, 0, T, D)
    root = np.linalg.cholesky(cov[:T, :T].swapaxes(1, 2).reshape(T * D, -1))
    white = np.linalg.solve(root, (paths - mean[None, :T]).reshape(-1, T * D).T)
    assert_allclose(white @ white.T / 40_000, np.eye(T * D), atol=0.03)


def test_derivatives_in_every_input(rng):
    move, sensor, ys = random_chain(rng)

    def run(move, sensor, ys, mean, root, about):
        prior = jg.Gaussian.from_moments(mean, cov=root @ root.T)
        moving = jg.per_step(jg.LinearGaussian(move[0], move[1], cov=move[2] @ move[2].mT, about=about))
        gauge = jg.LinearGaussian(sensor[0], sensor[1], std=sensor[2], about=about)
        result = jg.kalman_smoother(prior, moving, gauge, ys.at[1, 0].set(jnp.nan))
        return result.log_evidence, result.mean, result.cov

    gauge = sensor[0][0], sensor[1][0], np.array([0.5, 2])
    assert_derivatives(run, move, gauge, np.nan_to_num(ys), np.ones(D), covariances(rng, (), D), rng.normal(size=D))


def test_statsmodels_on_a_long_series_with_singular_noise_and_gaps(rng):
    matrix, rows, root = 0.4 * rng.normal(size=(4, 4)), rng.normal(size=(3, 4)), rng.normal(size=(4, 2))
    matrix[3], noise, ys = 0, covariances(rng, (), 3), rng.normal(size=(900, 3))
    ys[:50][rng.random((50, 3)) < 0.3] = ys[400:403, 1] = ys[-5:] = np.nan  # the recursion settles between the gaps
    peer = KalmanSmoother(
        3, 4, 2, design=rows, obs_cov=noise, transition=matrix, selection=root, state_cov=np.eye(2), tolerance=0
    )
    peer.bind(ys)
    peer.initialize_known(np.ones(4), 4 * np.eye(4))
    want = peer.smooth()
    prior, move = jg.Gaussian.from_moments(np.ones(4), var=4), jg.LinearGaussian(matrix, cov=root @ root.T)
    result = jg.kalman_smoother(prior, move, jg.LinearGaussian(rows, cov=noise), ys)
    assert_close(
        [result.mean, result.cov, result.step_log_evidence, result.innovations[60:400]],
        [want.smoothed_state.T, want.smoothed_state_cov.T, want.llf_obs, want.standardized_forecasts_error.T[60:400]],
    )
    assert (np.isnan(result.innovations) == np.isnan(ys)).all()


@pytest.mark.as_a_user
def test_the_nile_from_a_flat_start_and_in_pieces(dtype):
    flow, var = sm.datasets.nile.load_pandas().data[["volume"]], [15099.0, 1469.1]
    want = sm.tsa.UnobservedComponents(flow, "llevel", use_exact_diffuse=True).smooth(var)
    walk, gauge = jg.LinearGaussian([[1]], var=var[1]), jg.LinearGaussian([[1]], var=var[0])
    result = jg.kalman_smoother(jg.Gaussian.flat(1), walk, gauge, flow)
    assert_allclose(result.log_evidence, want.llf + 0.5 * np.log(2 * np.pi), rtol=1e-6)
    assert_allclose(
        [result.mean[:, 0], result.cov[:, 0, 0]], [want.smoothed_state[0], want.smoothed_state_cov[0, 0]], 1e-5
    )
    first = jg.kalman_filter(jg.Gaussian.flat(1), walk, gauge, flow[:50])
    assert_allclose(jg.kalman_filter(first.next_prior, walk, gauge, flow[50:]).log_evidence, result.log_evidence, 1e-6)


def test_improper_steps_raise_nothing_and_spoil_no_gradient():
    def run(var):
        move, gauge = jg.LinearGaussian([[1, 1], [0, 1]], var=0), jg.LinearGaussian([[1, 0]], var=var)
        return jg.kalman_filter(jg.Gaussian.flat(2), move, gauge, [[None], [1], [3]])

    result = run(2.0)
    assert np.isnan(result.mean[:2]).all() and result.beliefs.is_proper().tolist() == [False, False, True]
    assert_allclose(result.mean[2], [3, 2])
    assert_allclose(jax.grad(lambda var: run(var).cov[2, 1, 1])(2.0), 2)


@pytest.mark.parametrize("parallel", [False, True])
def test_an_exact_sensor_and_a_flat_direction_that_the_transition_drops(parallel):
    lagged, exact = jg.LinearGaussian([[0.5, 0], [1, 0]], var=[2, 0]), jg.LinearGaussian([[1, 0]])
    result = jg.kalman_filter(jg.Gaussian.flat(2), lagged, exact, [[1], [3], [None]], parallel=parallel)
    assert_allclose(result.mean[1:], [[3, 1], [1.5, 3]])
    assert_allclose(result.cov[1:], [np.zeros((2, 2)), np.diag([2, 0])], atol=1e-14)
    with pytest.raises(jg.BeliefError, match="improper"):
        _ = result.log_evidence
    if not parallel:
        with pytest.raises(jg.BeliefError, match="infinite precision"):
            _ = result.beliefs
        with pytest.raises(jg.BeliefError, match="already known exactly"):
            _ = jg.kalman_filter(jg.Dirac([1, 0]), lagged, exact, [[1], [3], [None]]).mean


@pytest.mark.parametrize("shared", [False, True])
def test_a_batch_of_series_equals_each_alone(shared, rng):
    def run(var, ys):
        move, gauge = jg.LinearGaussian([[1, 1], [0, 1]], var=0.1), jg.LinearGaussian([[1, 0]], var=var)
        return jg.kalman_smoother(jg.Gaussian.flat(2), move, gauge, ys)

    one = jax.jit(jax.value_and_grad(lambda *x: run(*x).log_evidence))
    var, ys = (2.0 if shared else 1 + rng.random(41)), rng.normal(size=(41, 8, 1))
    many = jax.jit(jax.vmap(one, (None if shared else 0, 0)))
    ys[0, 2] = np.inf
    for gap in (0, np.nan):
        ys[7, 3] = gap
        values, slopes = many(var, ys)
        assert_close([values[7], slopes[7]], one(var if shared else var[7], ys[7]))
        assert np.isnan(values[0]) and np.isnan(slopes[0]) and np.isfinite(slopes[1:]).all()
    if not shared:
        assert_close([jax.vmap(run)(var[1:], ys[1:]).mean[6]], [run(var[7], ys[7]).mean])


@pytest.mark.parametrize("method", ["taylor", pytest.param("sigma", marks=pytest.mark.slow)])
def test_a_nonlinear_chain_equals_linearize_predict_and_update(method, rng):
    pushes, ys = rng.normal(size=(5, 2)), 3 + rng.normal(size=(5, 1))
    ys[2], prior = np.nan, jg.Gaussian.from_moments([2, 1], cov=[[0.3, 0.1], [0.1, 0.2]])

    def swing(x, push):
        return x + 0.3 * jnp.sin(x[::-1]) + 0.1 * push

    def by_steps(std):
        def step(belief, row):
            belief = belief.update(jg.linearize(jnp.linalg.norm, belief, std=std, method=method), row[1])
            return belief.predict(jg.linearize(swing, belief, var=0.1, method=method, args=row[:1])), belief

        beliefs = jax.lax.scan(step, prior, (pushes, ys))[1]
        return beliefs[-1].log_evidence, beliefs.mean

    def at_once(std):
        move = jg.per_step(jg.NonlinearGaussian(swing, var=0.1, method=method, args=(pushes,)))
        result = jg.kalman_filter(prior, move, jg.NonlinearGaussian(jnp.linalg.norm, std=std, method=method), ys)
        return result.log_evidence, result.mean

    got, want = (jax.jit(lambda std, f=f: jax.jvp(f, (std,), (1.0,)))(0.5) for f in (at_once, by_steps))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want))


@pytest.mark.parametrize(
    ("changed", "error", "text"),
    [
        ({"ys": [1, 2, 3]}, ValueError, r"\(ys\)\[:, None\]"),
        ({"ys": [[1, 2]]}, ValueError, "sensor's matrix"),
        ({"ys": [[np.inf]]}, jg.BeliefError, "infinite"),
        ({"prior": lambda: jg.Gaussian.flat(1, 2)}, ValueError, "vmap"),
        ({"transition": lambda: jg.LinearGaussian(np.ones((1, 1, 1)))}, ValueError, "per_step"),
        ({"transition": lambda: jg.per_step(jg.LinearGaussian(np.ones((2, 1, 1))))}, ValueError, "one row for each"),
        ({"transition": lambda: jnp.sin}, TypeError, "NonlinearGaussian"),
        ({"transition": lambda: jg.NonlinearGaussian(jnp.sin, var=1)}, jg.BeliefError, "proper prior"),
    ],
)
def test_bad_input(changed, error, text):
    unit = jg.LinearGaussian([[1]], var=1)
    given = {"prior": jg.Gaussian.flat(1), "transition": unit, "sensor": unit, "ys": [[1]]}
    with pytest.raises(error, match=text):
        jg.kalman_filter(**given | {name: x() if callable(x) else x for name, x in changed.items()})


def test_a_sensor_need_not_be_differentiable_where_it_read_nothing():
    def evidence(std):
        prior, drift = jg.Gaussian.from_moments([0, 0], std=std), jg.LinearGaussian(np.eye(2), [1, 2], var=1)
        return jg.kalman_filter(prior, drift, jg.NonlinearGaussian(jnp.linalg.norm, var=1), [[None], [3]]).log_evidence

    total = 2.0**2 + 2
    assert_allclose(jax.grad(evidence)(2.0), 2 * ((3 - 5**0.5) ** 2 / total - 1) / total)


def test_many_readings_at_once_with_gaps_and_a_step_too_sharp_for_that(rng):
    rows, var, ys = rng.normal(size=(9, 2)), rng.uniform(0.5, 2, (4, 9)), rng.normal(size=(4, 9))
    var[2, 0], var[2, 1], rows[1], ys[2, 1], ys[1, 3:6] = 1e-11, 1e-11, rows[0], ys[2, 0], np.nan
    sensor = jg.per_step(jg.LinearGaussian(rows, var=var))
    result = jg.kalman_smoother(jg.Gaussian.flat(2), jg.LinearGaussian(np.eye(2), var=1), sensor, ys)
    states = np.eye(8).reshape(4, 2, 8)
    steps = [(change, np.zeros(2), np.eye(2)) for change in np.diff(states, axis=0)]
    mean, _, evidence = dense_posterior(steps + [(rows @ states[t], ys[t], np.diag(var[t])) for t in range(4)])
    assert_allclose(result.mean.ravel(), mean, atol=1e-7)
    assert_allclose(result.log_evidence, evidence, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32])
def test_sigma_points_with_an_exact_sensor_of_the_last_coordinate(dtype, rng):
    matrix, noise = np.array([[1, 0], [0.5, 1]], dtype), [[0.1, 0.025], [0.025, 0.01]]
    prior, ys = jg.Gaussian.from_moments([0, 3], std=1), 3 + np.cumsum(rng.normal(0.5, 0.1, (20, 1)), 0)
    move = jg.NonlinearGaussian(lambda x: matrix @ x, cov=noise, method="sigma")
    got = jg.kalman_filter(prior, move, jg.NonlinearGaussian(lambda x: x[1:], method="sigma"), ys)
    want = jg.kalman_filter(prior, jg.LinearGaussian(matrix, cov=noise), jg.LinearGaussian([[0, 1]]), ys)
    assert_allclose(got.log_evidence, want.log_evidence, atol=0.01)


@pytest.mark.parametrize("dtype", [np.float32])
def test_a_function_whose_floats_are_too_coarse_for_its_sensor_is_refused(dtype):
    prior, walk = jg.Gaussian.from_moments(6.4e6, std=0.05), jg.LinearGaussian([[1]], std=0.01)
    with pytest.raises(jg.BeliefError, match="too coarse"):
        jg.kalman_filter(prior, walk, jg.NonlinearGaussian(lambda x: x - 6.4e6, std=0.02), [[0.03]])


def test_a_parallel_scan_over_several_levels_of_blocks(rng):
    def join(earlier, later):  # of the maps x ↦ ax + b
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    slopes, offsets = rng.uniform(0.9, 1, (1100, 1)), rng.normal(size=(1100, 1))
    want = list(itertools.accumulate(zip(slopes, offsets, strict=True), join))
    assert_allclose(jax.jit(lambda *x: prefixes(join, x))(slopes, offsets), np.swapaxes(want, 0, 1))


def test_an_accelerators_schedule_of_a_long_chain_agrees_with_the_cpus(rng, monkeypatch):
    def run(var):
        walk, gauge = jg.LinearGaussian([[0.9]], var=var), jg.LinearGaussian([[1]], var=1)
        return jg.kalman_filter(jg.Gaussian.flat(1), walk, gauge, ys).log_evidence

    ys, scans = np.where(np.arange(130) % 7 == 3, np.nan, rng.normal(size=130))[:, None], []
    want = jax.jit(jax.value_and_grad(run))(0.3)
    monkeypatch.setattr(widening, "Target", lambda *_: Target(False, 1))
    monkeypatch.setattr(filtering, "prefixes", lambda *x: scans.append(1) or prefixes(*x))
    jax.clear_caches()
    assert_close(jax.jit(jax.value_and_grad(run))(0.3), want)
    assert scans
    jax.clear_caches()


def test_reading_a_result_leaves_its_tree_structure():
    level = jg.LinearGaussian([[1.0]], var=1.0)
    read, fresh = (jg.kalman_filter(jg.Gaussian.flat(1), level, level, [[1.0], [y]]) for y in (2.0, 5.0))
    evidence = read.log_evidence
    assert jax.tree.structure(read) == jax.tree.structure(fresh)
    assert jg.where(True, read, fresh).log_evidence == pytest.approx(float(evidence), rel=1e-12)
