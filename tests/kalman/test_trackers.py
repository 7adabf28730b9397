"""Simulated constant-acceleration trackers that strain a covariance, against 40-digit arithmetic."""

import math

import jax
import mpmath
import numpy as np
import pytest

import jaxgauss as jg

pytestmark = pytest.mark.optimised
STEPS = 24


def tracker(density, var, long_step, gap):
    """The transitions, their noise, the sensor's variance and its readings, as float32 holds them."""
    dt, ys = np.where(np.arange(STEPS) == 8, long_step, 1.0), np.random.default_rng(0).normal(0, var**0.5, STEPS)
    ys[3 : 3 + gap] = np.nan
    matrix, noise = np.zeros((2, STEPS, 3, 3))
    for i, j in np.ndindex(3, 3):
        matrix[:, i, j] = dt ** (j - i) / math.factorial(j - i) if j >= i else 0
        noise[:, i, j] = density * dt ** (5 - i - j) / ((5 - i - j) * math.factorial(2 - i) * math.factorial(2 - j))
    return [np.float32(x) for x in (matrix, noise, var, ys)]


@mpmath.workdps(40)
def exactly(matrices, noises, var, ys):
    """The smoothed means, the variances and the evidence, by the plain textbook recursions."""
    mean, cov, evidence, rows = mpmath.zeros(3, 1), 100 * mpmath.eye(3), 0, []
    for matrix, noise, y in zip(
        *([mpmath.matrix(x.tolist()) for x in xs] for xs in (matrices, noises)), ys, strict=True
    ):
        if not np.isnan(y):
            total, error = cov[0, 0] + float(var), float(y) - mean[0]
            mean, cov = mean + cov[:, 0] * error / total, cov - cov[:, 0] * cov[0, :] / total
            evidence -= (error**2 / total + mpmath.log(2 * mpmath.pi * total)) / 2
        rows.append((mean, cov, cov * matrix.T, mean := matrix * mean, cov := matrix * cov * matrix.T + noise))
    found = []
    for filtered, own, cross, predicted, ahead in reversed(rows):
        gain = cross * ahead**-1
        mean, cov = filtered + gain * (mean - predicted), own + gain * (cov - ahead) * gain.T
        found.insert(0, [list(mean), [cov[i, i] for i in range(3)]])
    return *np.array(found, float).swapaxes(0, 1), float(evidence)


@pytest.mark.parametrize("dtype", [np.float32])
def test_long_steps_coasting_and_sharp_sensors_are_right_or_in_float32_refused(dtype, working):
    @jax.jit
    def smooth(matrix, noise, var, ys):
        prior, sensor = jg.Gaussian.from_moments([0, 0, 0], var=100), jg.LinearGaussian([[1, 0, 0]], var=var)
        result = jg.kalman_smoother(prior, jg.per_step(jg.LinearGaussian(matrix, cov=noise)), sensor, ys[:, None])
        return result.mean, result.std**2, result.log_evidence

    answered = []
    for case in [(0.01, 1, 1, 0), (0.01, 1, 3000, 0), (1e-14, 1, 1, 15), (1e8, 1, 1, 10), (0.01, 1e-6, 30, 4)]:
        (mean, var, evidence), want = map(np.float64, smooth(*tracker(*case))), exactly(*tracker(*case))
        errors = np.r_[
            (np.abs(mean - want[0]) / np.sqrt(want[1])).ravel(), 2 * (var / want[1] - 1).ravel(), evidence - want[2]
        ]
        assert not (np.abs(errors) > (1e-3 if working == np.float64 else 0.1)).any(), case
        answered.append(np.isfinite(errors).all())
    assert all(answered) if working == np.float64 else answered[0]
