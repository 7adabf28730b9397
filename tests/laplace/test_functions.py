"""Users' functions are any JAX code, and see what they would see under `jax.vmap`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxgauss as jg

pytestmark = pytest.mark.as_a_user


@pytest.mark.parametrize("dtype", [np.float32])
def test_interpolation_a_root_finder_and_a_runtime_check_in_a_large_batch(dtype):
    def twice(x):
        x = jnp.interp(eqx.error_if(x, x[0] < -100, "far too small"), jnp.arange(9.0), jnp.arange(9.0))
        return jax.lax.custom_root(lambda z: z - 2 * x, x, lambda g, z: 2 * x, lambda g, b: b / g(jnp.ones_like(b)))

    ys = np.linspace(1, 2, 50, dtype=dtype)[:, None]
    assert_allclose(jax.vmap(lambda y: jg.laplace_least_squares(twice, [0.3], y, std=0.1).mean)(ys), ys / 2, 1e-6)


def test_a_function_with_no_second_derivative():
    def cube(x):
        return x**3

    def backward(x, cotangent):  # a loop of unknown length has no reverse mode, and this rule forbids forward mode
        square = jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x), (0, jnp.ones_like(x)))[1]
        return (3 * square * cotangent,)

    adjoint = jax.custom_vjp(cube)
    adjoint.defvjp(lambda x: (adjoint(x), x), backward)
    result = jg.laplace_least_squares(lambda x: adjoint(x) ** 2, [1.0], [64.0], std=1)
    assert_allclose([result.mean[0], result.std[0]], [2, 1 / 192])


def test_branches_and_custom_rules_compile_once_and_a_changed_rule_is_seen(caplog):
    def precision(slope):
        bend = jax.custom_jvp(lambda x: x)
        bend.defjvp(lambda x, dx: (bend(*x), slope * dx[0]))

        def energy(x):
            return jax.lax.cond(x > 0, lambda: 0.5 * bend(x) ** 2 + jax.nn.relu(x), lambda: x)

        return jg.laplace_at(energy, 1.0).precision[0, 0]

    assert precision(1.0) == 1
    with jax.log_compiles():
        precision(1.0)
    assert "Compiling" not in caplog.text
    assert precision(2.0) == 4


@pytest.mark.parametrize("dtype", [np.float32])
def test_products_in_a_function_keep_their_digits_on_an_accelerator(dtype):
    def fit(matrix):
        return jg.laplace_least_squares(lambda x: jnp.tanh(matrix @ x), jnp.ones(3), jnp.zeros(4), std=1).mean

    text = jax.jit(fit).trace(np.ones((4, 3), dtype)).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("dtype", [np.float32])
def test_clean_data_leaks_no_tracer_and_makes_no_nan(dtype):
    def evidence(k):
        belief = jg.laplace_at(lambda x: k * x * x + jax.nn.relu(x), 1.0)
        return jg.kalman_filter(belief, jg.LinearGaussian([[1]]), jg.LinearGaussian([[1]], var=1), [[0.5]]).log_evidence

    with jax.checking_leaks(), jax.debug_nans(True):
        value = jax.jit(evidence)(0.5)
    assert_allclose(value, 0.5 - 0.5 * np.log(2) - 1.5**2 / 4, rtol=1e-5)


def test_sigma_points_need_no_derivative():
    def doubled(x):
        return jax.nn.relu(jax.pure_callback(lambda x: 2 * x, x, x, vmap_method="expand_dims"))

    assert_allclose(jg.linearize(doubled, jg.measurement(9.0, std=1.0), method="sigma").matrix, [[2]])
