"""Energies, fields and linearisation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import answers, assert_close, assert_derivatives, covariances
from numpy.testing import assert_allclose
from scipy import optimize

import jaxgauss as jg


def test_an_expansion_is_right_off_the_mode(dtype, rng):
    belief = jg.Gaussian.from_moments(np.ones(3, dtype), cov=covariances(rng, (), 3).astype(dtype))
    points, want = jg.Dirac(rng.normal(size=(2, 3)).astype(dtype)), answers(belief)
    assert_close(answers(jg.laplace_at(lambda x: -belief.log_prob(x), points)[1]), want, dtype)
    part = jg.laplace_at(lambda x: -belief.log_prob(x), np.arange(3, dtype=dtype), free=[0, 2])
    assert_close(answers(part), answers(belief.condition([1], [1])), dtype)


def test_flat_directions_saddles_and_kinks():
    assert not jg.laplace_at(lambda x: (x[0] + 3 * x[1]) ** 2, [0.3, 0.1]).is_proper()
    for energy, why in [(lambda x: x[0] * x[1], "saddle"), (jnp.linalg.norm, "not finite")]:
        with pytest.raises(jg.BeliefError, match=why):
            jg.laplace_at(energy, [0.0, 0.0])


def test_the_mode_is_found_through_negative_curvature(dtype):
    def valley(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    results = jax.vmap(lambda x: jg.laplace(valley, x))(np.array([[-1.2, 1], [0, 5], [30, -40], [1, 1]], dtype))
    assert_allclose(results.mean, 1, atol=1e-4)
    assert_allclose(results.belief.precision, np.tile(optimize.rosen_hess([1.0, 1.0]), (4, 1, 1)), rtol=1e-3)


def test_no_wrong_point_is_called_converged(dtype):
    no_mode = [jnp.exp, lambda x: -x * x, lambda x: x, lambda x: (x * x - 1) ** 2, lambda x: jnp.abs(x - 1)]

    def energy(x, kind):
        return jax.lax.switch(kind, [*no_mode, lambda x: jnp.log(x - 1), lambda x: 1e-9 * jnp.cosh(x - 3)], x)

    search = jax.jit(lambda kind: jg.laplace(energy, dtype(0), args=(kind,)))
    assert [bool(search(kind).converged) for kind in range(7)] == [False] * 6 + [True]
    assert_allclose(search(6).mean, 3, rtol=1e-4)


def test_an_unconverged_belief_needs_opting_in():
    result = jg.laplace(lambda x: jnp.cosh(x), 9.0, max_steps=2, allow_unconverged=True)
    assert not result.converged and result.steps == 2
    assert_allclose(result.belief.precision, [[np.cosh(result.last)]])


def test_second_derivatives_of_the_evidence_also_inside_a_scan():
    def evidence(k):  # of exp(kx − eˣ), which is Stirling's formula
        return jg.laplace(lambda x: jnp.exp(x) - k * x, 0.0).log_evidence

    def twice(k):
        return jax.lax.scan(lambda total, factor: (total + evidence(k) * factor, None), 0.0, jnp.ones(2))[0] / 2

    got = jax.jit(lambda k: (*jax.value_and_grad(evidence)(k), jax.hessian(twice)(k)))(5.0)
    assert_allclose(got, [5 * np.log(5) - 5 + 0.5 * np.log(2 * np.pi / 5), np.log(5) - 0.1, 0.22], rtol=1e-9)


def test_a_changed_global_is_seen_and_nothing_compiles_again(caplog):
    held = {"centre": np.array([1.0, 2.0])}

    def energy(x):
        return ((x - held["centre"]) ** 2).sum()

    jg.laplace(energy, [0.0, 0.0])
    held["centre"] = np.array([5.0, 6.0])
    with jax.log_compiles():
        result = jg.laplace(energy, [0.0, 0.0])
    assert "Compiling" not in caplog.text
    assert_allclose(result.mean, [5, 6])


def test_a_root_of_a_field_that_rotates(rng):
    matrix, centre = covariances(rng, (), 3) + 3 * (np.tri(3) - np.tri(3).T), np.array([1.0, -2.0])

    def root(matrix, centre, held):
        prior = jg.Gaussian.from_moments(centre, var=2.0)
        start = jnp.array([8.0, held, -8.0])
        return jg.laplace_root(lambda x: matrix @ x + jnp.tanh(x), start, prior=prior, free=[2, 0]).belief, prior

    belief, prior = root(matrix, centre, 0.7)
    x = np.array([belief.mean[1], 0.7, belief.mean[0]])
    assert_allclose((matrix @ x + np.tanh(x))[[2, 0]] + (belief.mean - centre) / 2, 0, atol=1e-10)
    jacobian = (matrix + np.diag(1 / np.cosh(x) ** 2))[np.ix_([2, 0], [2, 0])]
    assert_allclose((belief / prior).precision, (jacobian + jacobian.T) / 2)
    assert abs(belief.log_evidence) < 1e-12
    assert_derivatives(lambda *x: answers(root(*x)[0])[:2], matrix, centre, 0.7)


def test_a_root_is_found_across_a_plateau_and_an_unstable_one_is_refused(dtype):
    results = jax.vmap(lambda sign: jg.laplace_root(lambda x: sign * jnp.tanh(x - 30), dtype(0)))(
        np.array([1, -1], dtype)
    )
    assert results.converged.tolist() == [True, False]
    assert_allclose(results.belief[0].mean, 30, rtol=1e-6)


def test_sigma_points_give_the_moments_of_a_sum_of_squares(dtype):
    mean, var = np.array([[1, 2], [0, 0]], dtype), np.array([0.5, 2], dtype)
    belief = jg.Gaussian.from_moments(mean, var=var)
    for method, bend in (("taylor", 0), ("sigma", 1)):
        pushed = belief.predict(jg.linearize(lambda x: x @ x, belief, var=0.1, method=method))
        want = (mean**2 + bend * var).sum(1), (4 * mean**2 * var + 2 * bend * var**2).sum(1) + 0.1
        assert_close([pushed.mean[:, 0], pushed.cov[:, 0, 0]], want, dtype)
    with pytest.raises(jg.BeliefError, match="linearize refused.*improper"):
        jg.linearize(jnp.sin, jg.Gaussian.flat(1), var=1)


@pytest.mark.parametrize("method", ["taylor", "sigma"])
def test_an_equilibrium_passes_on_uncertainty_as_monte_carlo_does(method, rng):
    weights, belief = 0.3 * rng.normal(size=(2, 2)), jg.Gaussian.from_moments([0.5, -0.3], std=0.03)

    def equilibrium(x):
        def iterate(residual, z):
            return jax.lax.fori_loop(0, 60, lambda _, z: z - residual(z), z)

        def solve(linear, b):
            return jnp.linalg.solve(jax.jacobian(linear)(b), b)

        return jax.lax.custom_root(lambda z: z - jnp.tanh(weights @ z + x), jnp.zeros(2), iterate, solve)

    pushed = belief.predict(jg.linearize(equilibrium, belief, method=method))
    xs, zs = np.asarray(belief.sample(jax.random.key(0), 100_000)), np.zeros((100_000, 2))
    for _ in range(60):
        zs = np.tanh(zs @ weights.T + xs)
    assert_allclose((pushed.mean - zs.mean(0)) / zs.std(0), 0, atol=0.03)
    assert_allclose(pushed.cov, np.cov(zs.T), atol=0.02 * zs.var(0).max())


def test_a_function_with_only_a_reverse_rule():
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, bar: (3 * x * x * bar,))
    assert_allclose(jg.linearize(cube, jg.Dirac([2.0])).matrix, [[12]])
    slope = jax.grad(lambda y: jg.laplace_least_squares(cube, [1.0], y, std=1).mean[0])(jnp.array([8.0]))
    assert_allclose(slope, 1 / 12)


@pytest.mark.parametrize("dtype", [np.float32])
def test_long_sums_do_not_spoil_a_weak_direction(dtype, rng):
    u = rng.normal(size=100_000)
    rows, y = np.c_[np.ones_like(u), 2000 + 20 * u].astype(dtype), rng.random(len(u)) < 1 / (1 + np.exp(-0.3 * u))

    def energy(w, rows, y):
        return (jax.nn.softplus(rows @ w) - y * (rows @ w)).sum()

    result = jg.laplace(energy, [0, 0], args=(rows, y.astype(dtype)))
    chance = 1 / (1 + np.exp(-rows.astype(float) @ np.asarray(result.mean, float)))
    assert_allclose(result.std, np.sqrt(np.diag(np.linalg.inv(rows.T * (chance * (1 - chance)) @ rows))), rtol=0.02)


@pytest.mark.parametrize("dtype", [np.float32])
def test_digits_that_float32_loses_are_refused(dtype):
    for stamps in (1.7e9 + np.arange(0, 1000.0, 50), np.array([1_700_000_000_000, 1_800_000_000_000])):
        with pytest.raises(jg.BeliefError, match="Subtract an origin"):
            jg.laplace(lambda x, t: x * x, 0.0, args=(stamps,))
    with pytest.raises(jg.BeliefError, match="too coarse"):
        jg.linearize(lambda x: x + 1e5, jg.Gaussian.from_moments(0, std=1e-3), std=1e-4, method="sigma")


def test_lists_of_traced_numbers_and_masks_for_lists_of_arrays():
    cov = jax.jit(lambda a: jg.laplace_at(lambda x, c: (c * x * x).sum(), [a, 0.0], args=([a, 2.0],)).cov)(1.0)
    assert_allclose(cov, np.diag([0.5, 0.25]))
    assert jg.laplace_at(lambda x: x[1] @ x[1], [jnp.zeros(2), jnp.zeros(3)], free=[False, True]).dim == 3
