"""Small simulated chains that break other filters, with answers from high-precision arithmetic.

In each file, x₀ ~ N(m0, diag(s0²)), or flat, and is not observed. Then xₜ = F xₜ₋₁ + G w and yₜ = H xₜ + Lr v.
The moments are the last filtered ones. Derivatives of the evidence are in the logs of factors on G and Lr.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgauss as jg

pytestmark = pytest.mark.optimised


@jax.jit
def answers(prior, F, G, H, Lr, ys):
    def run(logs):
        move, sensor = (
            jg.LinearGaussian(m, cov=jnp.exp(2 * a) * r @ r.T) for m, r, a in zip((F, H), (G, Lr), logs, strict=True)
        )
        result = jg.kalman_filter(prior, move, sensor, ys)
        return result.log_evidence, result

    (value, result), slope = jax.value_and_grad(run, has_aux=True)(jnp.zeros(2))
    return value, slope, result.mean[-1], result.cov[-1]


def load(name):
    case = json.loads((Path(__file__).parent / "hard_cases" / f"{name}.json").read_text())
    given = case["inputs"]
    ys = (
        np.array(given["y"], float)
        if "y" in given
        else (7919 * np.arange(1, given["T"] + 1)[:, None] % 1009 - 504) / 256
    )
    dim = len(given["F"])
    prior = jg.Gaussian.flat(dim) if given["s0"] is None else jg.Gaussian.from_moments(given["m0"], std=given["s0"])
    matrices = [np.array(given[key]) for key in ("F", "G", "H", "Lr")]
    matrices[1] = np.pad(matrices[1], ((0, 0), (0, dim - matrices[1].shape[1])))  # so that cases share a compilation
    return prior, *matrices, np.insert(ys, 0, np.nan, 0), case["expected"]


NAMES = sorted(path.stem for path in (Path(__file__).parent / "hard_cases").glob("*.json"))


@pytest.mark.parametrize("name", NAMES)
def test_hard_case(name, dtype):
    prior, F, G, H, Lr, ys, want = load(name)
    tolerance = 0.02 if dtype == np.float32 else 1e-5
    if (name, dtype) == ("origin_6400km_2cm", np.float32):  # jit would cast the data before the library saw them
        result = jg.kalman_filter(prior, jg.LinearGaussian(F, cov=G @ G.T), jg.LinearGaussian(H, cov=Lr @ Lr.T), ys)
        value, slope, mean, cov = result.log_evidence, None, result.mean[-1], result.cov[-1]
    else:
        value, slope, mean, cov = answers(prior, F, G, H, Lr, ys)
    var = np.diag(want["cov"])
    sd, spacing = np.sqrt(np.where(var < 1e-25, 1, var)), np.spacing(np.abs(want["mean"]).astype(dtype))
    assert abs(float(value) - want["loglik"]) <= 2.5 * tolerance
    assert (np.abs(np.asarray(mean, float) - want["mean"]) <= 2.5 * tolerance * sd + spacing).all()
    assert_allclose((np.asarray(cov, float) - want["cov"]) / np.outer(sd, sd), 0, atol=tolerance)
    if "grad" in want and slope is not None:
        assert_allclose(slope, want["grad"], atol=tolerance * np.abs(want["grad"]).max())


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.slow
@pytest.mark.parametrize("gap, var", [(150, 1), (0, 1e-9)])
def test_smoothed_variances_survive_a_long_gap_or_a_sharp_sensor_far_from_the_origin(dtype, rng, gap, var):
    def smooth(ys):
        move = jg.LinearGaussian([[1, 1], [0, 1]], cov=[[1 / 3, 0.5], [0.5, 1]])
        result = jg.kalman_smoother(jg.Gaussian.flat(2), move, jg.LinearGaussian([[1, 0]], var=var), ys)
        return [np.asarray(x, float) for x in (result.mean, result.std, result.log_evidence)]

    ys = 1e7 + np.cumsum(np.cumsum(rng.normal(size=(400, 1)), 0), 0)
    ys[50 : 50 + gap] = np.nan
    mean, std, evidence = smooth(ys)
    with jax.enable_x64(True):
        want = smooth(ys - 1e7)
    assert (np.abs(mean - [1e7, 0] - want[0]) <= 0.05 * std + [1, 0]).all()
    assert_allclose(std, want[1], rtol=0.02)
    assert abs(evidence - want[2]) < 0.05


def test_missing_rows_after_a_flat_prior_change_only_the_volume(dtype, rng):
    matrix, ys = np.array([[1.2, -0.27], [1, 0]], dtype), rng.normal(size=(60, 1)).astype(dtype) + 1000

    @jax.jit
    def answers(matrix, ys, first):
        def run(matrix, ys):
            move = jg.LinearGaussian(matrix, [70, 0], var=[1, 0])
            return jg.kalman_smoother(jg.Gaussian.flat(2), move, jg.LinearGaussian([[1, 0]], var=0.5), ys)

        ys = jnp.roll(jnp.where(jnp.arange(60)[:, None] < 40, ys, jnp.nan), first, 0)
        value, slope = jax.value_and_grad(lambda matrix: run(matrix, ys).log_evidence)(matrix)
        return value, slope, run(matrix, ys).mean, run(matrix, ys).cov

    plain, late = (list(map(np.asarray, answers(matrix, ys, first))) for first in (0, 20))
    assert_allclose(late[0], plain[0] - 20 * np.log(0.27), atol=1e-3)
    assert_allclose(late[1], plain[1] - 20 * np.linalg.inv(matrix).T, rtol=2e-3)
    assert_allclose(late[2][20:], plain[2][:40], atol=1e-3)
    assert_allclose(late[3][20:], plain[3][:40], atol=1e-3)
    assert_allclose(late[2][18:20] @ matrix.T + [70, 0], late[2][19:21], atol=1e-2)


@pytest.mark.parametrize("dtype", [np.float32])
def test_a_tracker_is_smoothed_across_a_gap_and_at_a_fast_rate(dtype, rng):
    @jax.jit
    def smooth(dt, noise, var, ys):
        push = jnp.array([dt**3 / 6, dt**2 / 2, dt])
        move = jg.LinearGaussian([[1, dt, dt**2 / 2], [0, 1, dt], [0, 0, 1]], cov=noise * jnp.outer(push, push))
        result = jg.kalman_smoother(jg.Gaussian.flat(3), move, jg.LinearGaussian([[1, 0, 0], [0, 0, 1]], var=var), ys)
        return result.mean, result.std

    for dt, noise, var, gap in ((1.0, 1.0, [0.01, 1e6], 12), (0.004, 10.0, [70, 0.001], 48)):
        ys, var = rng.normal(size=(80, 2)) * np.sqrt(var), np.array(var)
        ys[4 : 4 + gap] = np.nan
        mean, std = map(np.asarray, smooth(dt, noise, var, ys))
        with jax.enable_x64(True):
            want = list(map(np.asarray, smooth(dt, noise, var, ys)))
        assert_allclose((mean - want[0]) / want[1], 0, atol=0.02)
        assert_allclose(std**2, want[1] ** 2, rtol=0.05)  # the limit at which a variance is refused
