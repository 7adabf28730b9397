"""float64 runs inside a float32 program under every transformation, and every schedule gives the same answers."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import answers, assert_close, covariances
from numpy.testing import assert_allclose

import jaxgauss as jg
from jaxgauss import _kernels as la
from jaxgauss._kernels import emit, one_kernel, schedules

pytestmark = pytest.mark.optimised


def cube(x):
    """x³, by way of a sum that float32 cannot hold."""
    x = x.astype(jnp.float64)
    return (((x + 1e4) ** 3 - 1e12) - 3e8 * x - 3e4 * x * x).astype(jnp.float32)


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize(
    "f", [partial(la.wide, cube), lambda x: la.memberwise(cube, [x], [x.shape])], ids=["wide", "memberwise"]
)
def test_every_transformation_keeps_float64_inside(dtype, f):
    x = jnp.array([1.0, 2.0, 3.0])

    def scanned(x):
        return jax.lax.scan(lambda total, x: (total + f(x), None), 0.0, x)[0]

    with warnings.catch_warnings(action="error"):
        for got, want in [
            (f(x), x**3),
            (jax.jit(jax.vmap(jax.vmap(f), 1))(x[None] * jnp.ones((2, 1))), jnp.tile(x[:, None] ** 3, (1, 2))),
            (jax.jvp(f, (x,), (x,))[1], 3 * x**3),
            (jax.vmap(jax.grad(jax.checkpoint(f)))(x), 3 * x**2),
            (jax.jit(jax.hessian(scanned))(x), jnp.diag(6 * x)),
            (jax.jacrev(jax.grad(scanned))(x), jnp.diag(6 * x)),
        ]:
            assert got.dtype == np.float32
            assert_allclose(got, want, atol=1e-3)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [np.float32])
def test_no_float64_escapes_from_beliefs(dtype):
    def loss(var):
        start = jg.Gaussian.from_moments([0.0, 1.0], var=var)
        last, every = jax.lax.scan(lambda b, z: (b * jg.measurement(z, var=var),) * 2, start, jnp.ones((3, 2)))
        return jax.lax.cond(var > 0, lambda: last, lambda: every[0]).log_evidence

    with warnings.catch_warnings(action="error"):
        results = jax.value_and_grad(loss)(2.0), jax.jit(jax.hessian(loss))(2.0)
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype("float32")}
    assert_allclose([results[0][1], results[1]], [-1.5 + 0.375 / 4, 0.75 - 0.75 / 8], rtol=1e-5)


def test_batches_broadcast_and_shared_operands_get_summed_cotangents(rng):
    a, x = rng.normal(size=(4, 1, 2, 3)), rng.normal(size=(5, 3))

    def ours(a, x):
        return la.memberwise(
            lambda a, x: jnp.sqrt(la.dot(*[la.matvec(a, x)] * 2)), (a, x), (a.shape[:-2], x.shape[:-1])
        )

    def plain(a, x):
        return jnp.linalg.norm(jnp.einsum("...ij,...j->...i", a, x), axis=-1)

    assert_close(*([f(a, x), *jax.grad(lambda *x, f=f: (f(*x) ** 3).sum(), (0, 1))(a, x)] for f in (ours, plain)))


def tracked(mean, cov, matrix, y):
    belief = jg.where(
        y[:, 0] > 1, jg.measurement(mean * jnp.array([[1, jnp.nan]]), cov=cov), jg.measurement(mean, cov=cov)
    )
    model = jg.LinearGaussian(matrix, std=0.5)
    return answers(belief.predict(model).update(model, y))


@pytest.mark.parametrize("schedule", ["accelerator", "arrays"])
def test_the_other_schedules_agree_with_the_cpus(rng, monkeypatch, schedule):
    args = rng.normal(size=(50, 2)), covariances(rng, (50,), 2), rng.normal(size=(2, 2)), rng.normal(size=(50, 2))
    want, used = jax.jit(tracked)(*args), []

    def spy(*args, kernel=one_kernel.in_any_order, **options):
        used.append(True)
        return kernel(*args, **options)

    def run(program, operands, batches, cpu, tiles, as_arrays, looped):
        return (
            as_arrays(*operands)
            if schedule == "arrays"
            else emit.written_out(program, operands, batches, False, False, as_arrays, looped)
        )

    monkeypatch.setattr(one_kernel, "in_any_order", spy)
    monkeypatch.setattr(emit, "_ONE_KERNEL", 100)
    monkeypatch.setattr(schedules, "written_out", run)
    jax.clear_caches()
    assert_close(jax.jit(tracked)(*args), want)
    assert bool(used) == (schedule == "accelerator")
    jax.clear_caches()


def test_small_operations_are_written_out():
    """A primitive with no rule would send them to the slower schedule without a sign."""

    def step(mean, cov):
        model = jg.LinearGaussian(jnp.eye(2), var=1.0)
        return jg.fuse(jg.measurement(mean, cov=cov).predict(model).update(model, mean)).log_evidence

    text = jax.jit(jax.value_and_grad(step, (0, 1))).lower(jnp.ones((8, 2)), jnp.ones((8, 2, 2))).as_text()
    assert "stablehlo.while" not in text and "dot_general" not in text


def test_the_switch_takes_only_two_precisions():
    with pytest.raises(ValueError, match="float32 or float64"):
        jg.working_precision("float16")
