"""Real data comes from the gtsam package: w100 (Grisetti et al.) and Plaza2 (Djugash, Hamner and Roth)."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivatives
from numpy.testing import assert_allclose
from scipy.io import loadmat

import jaxgauss as jg

gtsam = pytest.importorskip("gtsam", reason="it has no build for Windows")
pytestmark = pytest.mark.optimised


def test_a_graph_equals_the_dense_fit_with_gaps_and_a_robust_loss(rng):
    points, edges = rng.normal(0, 3, (5, 2)), np.transpose(np.triu_indices(5, 1))
    y = np.linalg.norm(points[edges[:, 0]] - points[edges[:, 1]], axis=1) + rng.normal(0, 0.1, 10)
    y[2], y[5] = np.nan, y[5] + 2

    def ranges(a, b, gain):
        return gain[0] * jnp.linalg.norm(b - a, axis=-1)

    priors = jg.Gaussian.from_moments(points, std=0.5), jg.Gaussian.from_moments(1, std=0.1)
    factors = [jg.Factor(np.arange(5)[:, None], priors[0]), jg.Factor([[5]], priors[1])]
    factors.append(jg.Factor(np.c_[edges, np.full(10, 5)], ranges, list(y), std=0.1, loss="huber"))
    result = jg.FactorGraph(factors, [2] * 5 + [1]).solve([*points, 1.0])

    def dense(x):
        return ranges(*x[:10].reshape(5, 2)[edges.T], x[10:])

    prior = jg.Gaussian.from_moments(np.r_[points.ravel(), 1], std=[0.5] * 10 + [0.1])
    want = jg.laplace_least_squares(dense, prior.mean, y, std=0.1, prior=prior, loss="huber")
    assert result.converged and not result.exact
    assert_allclose(result.belief(range(5)).mean.ravel(), want.mean[:10], atol=1e-8)
    assert_allclose(result.belief(5).std, want.std[10:], rtol=1e-7)
    assert_allclose(result.log_evidence, want.log_evidence, atol=1e-7)


def test_derivatives_pass_through_the_mode(rng):
    def answers(y, std, bend):
        links = jg.Factor([[0, 1], [1, 2], [2, 0]], lambda a, b: jnp.sinh(b - a) + bend * a * b, y, std=std)
        result = jg.FactorGraph([links, jg.Factor([[0]], jg.measurement(1, var=1))], 1).solve(np.ones(3))
        return result.belief().mean, result.belief().cov, result.log_evidence

    assert_derivatives(answers, rng.normal(0, 0.3, 3), 0.2, 0.1)


def test_a_failed_search_says_why():
    graph = jg.FactorGraph(jg.Factor([[0]], jnp.log, [1], std=0.1), 1)
    for start, steps, message in ((-1, 100, "not finite"), (50, 1, "step limit")):
        result = graph.solve([start], max_steps=steps)
        assert not result.converged
        with pytest.raises(jg.BeliefError, match=message):
            result.belief()
    with pytest.raises(TypeError, match="x0"):
        graph.solve()


def wrapped(angle):
    return jnp.arctan2(jnp.sin(angle), jnp.cos(angle))


def test_gtsam_on_a_pose_graph():
    theirs, guess = gtsam.load2D(gtsam.findExampleDataFile("w100.graph"))
    edges = [theirs.at(i) for i in range(theirs.size())]
    theirs.add(gtsam.PriorFactorPose2(0, gtsam.Pose2(), gtsam.noiseModel.Isotropic.Sigma(3, 0.01)))
    options = gtsam.LevenbergMarquardtParams()
    options.setRelativeErrorTol(1e-12), options.setAbsoluteErrorTol(1e-12)
    best = gtsam.LevenbergMarquardtOptimizer(theirs, guess, options).optimize()

    def error(a, b, moved):
        turn, seen = wrapped(b[2] - a[2] - moved[2]), (b - a)[:2]
        for angle, shift in ((a[2], moved[:2]), (moved[2] + turn / 2, 0)):  # into a's frame, then the SE(2) logarithm
            seen = jnp.array([[jnp.cos(angle), jnp.sin(angle)], [-jnp.sin(angle), jnp.cos(angle)]]) @ seen - shift
        return jnp.append(seen / jnp.sinc(turn / 2 / np.pi), turn)

    moved = np.array([[pose.x(), pose.y(), pose.theta()] for pose in (edge.measured() for edge in edges)])
    cov = np.array([edge.noiseModel().covariance() for edge in edges])
    links = jg.Factor([edge.keys() for edge in edges], error, cov=cov, args=(moved,))
    graph = jg.FactorGraph([links, jg.Factor([[0]], jg.measurement([0, 0, 0], std=0.01))], 3)
    belief, marginals = graph.solve(gtsam.utilities.extractPose2(guess)).belief(), gtsam.Marginals(theirs, best)
    assert_allclose(belief.mean[:, :2], gtsam.utilities.extractPose2(best)[:, :2], atol=1e-3)
    for i, cov in enumerate(np.asarray(belief.cov)):
        turn = np.eye(3)
        turn[:2, :2] = best.atPose2(i).rotation().matrix()  # theirs is in the pose's own frame
        assert_allclose(turn.T @ cov @ turn, marginals.marginalCovariance(i), atol=2e-3 * cov.max())


@pytest.mark.parametrize("learn", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_plaza_robot_and_learning_its_range_sensor_without_ground_truth(learn):
    data = loadmat(gtsam.findExampleDataFile("Plaza2_.mat"))
    odometry, truth, ranges, beacons = data["DR"], data["GT"], data["TD"], {row[0]: row[1:] for row in data["TL"]}
    poses, first = np.unique(np.searchsorted(odometry[:, 0], ranges[:, 0]) + 1, return_index=True)
    poses, ranges = poses[poses < len(truth)], ranges[first[poses < len(truth)]]
    start = truth[0, 1:] + [0, 0, np.pi]
    heading = start[2] + np.r_[0, np.cumsum(odometry[:, 2])]
    moves = odometry[:, 1:2] * np.c_[np.cos(heading), np.sin(heading)][:-1]
    guess = np.c_[start[:2] + np.r_[[[0, 0]], np.cumsum(moves, 0)], heading]

    def drive(a, b, row):
        return b - a - jnp.array([row[1] * jnp.cos(a[2]), row[1] * jnp.sin(a[2]), row[2]])

    def solve(params, guess=guess):
        std, (scale, bias) = params

        def distance(pose, beacon):
            return scale * jnp.linalg.norm(pose[:2] - beacon) + bias

        places, steps = np.array([beacons[b] for b in ranges[:, 2]]), np.arange(len(odometry))
        factors = [
            jg.Factor([[0]], jg.measurement(start, std=[1, 1, 0.1])),
            jg.Factor(np.c_[steps, steps + 1], drive, std=std[np.array([1, 1, 2])], args=(odometry,)),
            jg.Factor(poses[:, None], distance, ranges[:, 3], std=std[0], args=(places,)),
        ]
        return jg.FactorGraph(factors, 3).solve(guess)

    def rmse(result):
        return np.sqrt(((result.belief().mean[1:, :2] - truth[1:, 1:3]) ** 2).sum(1).mean())

    tuned = solve((jnp.array([0.5674995, 0.009291087, 0.006481766]), jnp.array([1.0691236, 0.00898029])))
    assert abs(tuned.log_evidence + 1689.49) < 0.1 and abs(rmse(tuned) - 0.273) < 1e-3
    std, line = jnp.array([1, 0.05, 0.01]), jnp.array([1.0, 0.0])
    untuned = solve((std, line))
    assert abs(rmse(untuned) - 3.09) < 0.01
    if learn:
        learned = jg.fit(lambda params: -solve(params, untuned.last).log_evidence, (jg.Positive(std), line), rtol=1e-6)
        assert learned.converged and rmse(solve(learned.params)) < 0.35


@pytest.mark.parametrize("dtype", [np.float32])
def test_a_long_chain_is_solved_in_a_float32_program_unless_its_floats_are_too_coarse(dtype):
    def solve(origin):
        places, ids = origin + np.arange(1000.0)[:, None], np.arange(999)
        steps = jg.Factor(np.c_[ids, ids + 1], lambda a, b: b - a, np.ones(999), std=0.05)
        return jg.FactorGraph([jg.Factor([[0]], jg.measurement(origin, std=5)), steps], 1).solve(places + 0.3)

    result = solve(0.0)
    assert_allclose(result.mean[:, 0], np.arange(1000), atol=1e-3)
    assert_allclose(result.cov[:, 0, 0], 25 + 0.05**2 * np.arange(1000), rtol=1e-5)
    assert abs(result.log_evidence) < 1e-3
    with pytest.raises(jg.BeliefError, match="too coarse"):
        solve(5e6)
