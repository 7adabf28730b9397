"""Every public operation, and its gradient, lowers for CUDA, and for TPU with no float64.

New operations join OPERATIONS.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgauss as jg


def belief(z, cov):
    return jg.Gaussian.from_moments(z, cov=cov)


def model(z, cov):
    return jg.LinearGaussian(cov, z, cov=cov, about=z)


def fitted(z, cov):
    def loss(params):
        return -belief(z[0], params[0] * params[1]).log_prob(z).sum()

    return jg.fit(loss, (jg.Positive(z[0, 0]), jg.PositiveDefinite(cov[0]))).params[1]


def graph(z, cov, *more):
    ids = np.arange(len(z))[:, None]
    links = jg.Factor(np.c_[ids, np.roll(ids, 1)], belief(jnp.tile(z, 2), jnp.eye(2 * z.shape[1])))
    return jg.FactorGraph(
        [jg.Factor(ids, belief(z, cov)), links, *(jg.Factor(ids, f, z, var=1) for f in more)], z.shape[1]
    )


OPERATIONS = {
    "Factor FactorGraph solve": lambda z, cov: graph(z, cov, jnp.sin).solve(z).belief().cov,
    "propagate": lambda *x: graph(*x).propagate().belief().mean,
    **{name: lambda *x, name=name: getattr(belief(*x), name) for name in ("info", "precision", "mean", "cov", "std")},
    "from_moments log_evidence": lambda *x: belief(*x).log_evidence,
    "from_canonical": lambda z, cov: jg.Gaussian.from_canonical(z, cov).mean,
    "log_prob": lambda z, cov: belief(z[0], cov[0]).log_prob(z),
    "log_value": lambda z, cov: belief(z, cov).log_value(2 * z),
    "flat __mul__": lambda z, cov: (belief(z, cov) * jg.Gaussian.flat(z.shape[-1])).mean,
    "__getitem__": lambda z, cov: belief(z, cov)[z.argmax(0)].mean,
    "measurement fuse": lambda z, cov: jg.fuse([jg.fuse(jg.measurement(z, cov=c)) for c in (cov, cov[0])]).mean,
    "fuse_by": lambda z, cov: jg.fuse_by(jg.measurement(z, std=cov[:, 0]), z.argmax(1), 30).log_evidence,
    "outliers": lambda z, cov: jnp.where(
        jg.outliers(belief(z, cov)).any(), jg.fuse(belief(z, cov), robust=True).mean, 0
    ),
    "where is_proper check": lambda z, cov: (
        jg.check(jg.where(belief(z, cov).is_proper(), belief(z, cov), belief(-z, cov))).mean
    ),
    "stack concatenate normalized": lambda z, cov: (
        jg.concatenate([jg.stack([belief(z, cov)] * 2).reshape(-1), belief(-z, cov).at[0].set(belief(z[1], cov[1]))])
        .normalized()
        .mean
    ),
    "chol": lambda z, cov: jg.measurement(z, chol=jnp.tril(cov)).log_evidence,
    "LinearGaussian likelihood": lambda z, cov: model(z, cov).likelihood(z).log_evidence,
    "update": lambda z, cov: belief(z, cov).update(model(z, cov), z).log_evidence,
    "fit Positive PositiveDefinite": fitted,
    "condition clamp marginal": lambda z, cov: (
        belief(z, cov).condition([1], z[:, :1]).clamp([0], 1, var=1).marginal([1]).mean
    ),
    "predict information_gain": lambda z, cov: belief(z, cov).predict(model(z, cov)).information_gain(model(z, cov)),
    "entropy mutual_information": lambda *x: belief(*x).mutual_information([0]),
    "log_partition mahalanobis_sq": lambda z, cov: belief(z, cov).log_partition + belief(z, cov).mahalanobis_sq(-z),
    "sample __pow__ __truediv__": lambda z, cov: (belief(z, cov) ** 3 / belief(-z, cov)).sample(jax.random.key(0), 2),
    "kl_divergence damp": lambda z, cov: jg.kl_divergence(
        belief(z, cov), jg.damp(belief(z, cov), belief(-z, cov), 0.5)
    ),
    "gate distance": lambda z, cov: jnp.where(
        jg.gate(belief(z, cov), belief(-z, cov)), jg.distance(belief(z, cov), belief(-z, cov)), 0
    ),
    "Dirac": lambda z, cov: (jg.Dirac(z) * belief(-z, cov)).predict(model(z, cov)).log_evidence,
    "Samples moment_match": lambda z, cov: jg.moment_match(jg.Samples(z) * belief(z[0], cov[0])).cov,
    "Mixture reduce_mixture": lambda z, cov: jg.reduce_mixture(jg.Mixture(belief(z, cov)), 3).sample(
        jax.random.key(0), 2
    ),
    "laplace laplace_at": lambda z, cov: jax.vmap(
        lambda z: jg.laplace_at(jnp.linalg.norm, jg.laplace(lambda x: jnp.cosh(x - z).sum(), z).mean).precision
    )(z),
    "laplace_least_squares laplace_root": lambda z, cov: jax.vmap(
        lambda z, cov: (
            jg.laplace_root(
                jnp.sinh, z, prior=jg.laplace_least_squares(jnp.sinh, z, z, cov=cov, loss="huber").belief
            ).mean
        )
    )(z, cov),
    "linearize": lambda z, cov: jg.linearize(jnp.sin, belief(z, cov), cov=cov, method="sigma").likelihood(z).precision,
    "kalman_filter NonlinearGaussian": lambda z, cov: (
        jg.kalman_filter(
            belief(z[0], cov[0]), jg.NonlinearGaussian(jnp.sin, var=1), model(z[0], cov[0]), z
        ).log_evidence
    ),
    "kalman_smoother per_step": lambda z, cov: (
        jg.kalman_smoother(jg.Dirac(z[0]), jg.per_step(model(z, cov)), model(z[0], cov[0]), z).cov
    ),
}
NOT_LOWERED = {
    "BeliefError",
    "Gaussian",
    "calibrate",
    "Calibration",
    "dim",
    "batch_shape",
    "matrix",
    "offset",
    "about",
    "save",
    "load",
}
NOT_LOWERED |= {"working_precision", *(name for name in jg.__all__ if name.endswith("Result"))}


def lower(operation, dim, count=512):
    shapes = (
        jax.ShapeDtypeStruct((count, dim), jnp.float32),
        jax.ShapeDtypeStruct((count, dim, dim), jnp.float32),
    )
    both = jax.jit(jax.value_and_grad(lambda z, cov: operation(z, cov).sum(), (0, 1)))
    for platform, working in (("cuda", "float64"), ("tpu", "float32")):
        with jax.enable_x64(False), jg.working_precision(working):
            text = jax.export.export(both, platforms=[platform])(*shapes).mlir_module()
        assert platform == "cuda" or "f64>" not in text
        yield text


@pytest.mark.parametrize("dim", [3, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPERATIONS)
def test_no_callback_and_no_reduced_precision(name, dim):
    for text in lower(OPERATIONS[name], dim):
        assert not re.search(r"custom_call @\S*callback|stablehlo\.(send|recv|infeed|outfeed)", text)
        for line in re.findall(r"stablehlo\.(?:dot_general|dot |convolution).*", text):
            assert "precision = [HIGHEST, HIGHEST]" in line


@pytest.mark.parametrize("dim", [3, 12, 20])
def test_fusion_has_no_loop_on_an_accelerator(dim):
    for text in lower(lambda z, cov: jg.fuse(jg.measurement(z, cov=cov)).log_evidence, dim, 65536):
        assert "stablehlo.while" not in text


@pytest.mark.parametrize("name", ["laplace laplace_at", "measurement fuse", "update"])
def test_no_loop_runs_over_the_batch_on_an_accelerator(name):
    few, many = (next(lower(OPERATIONS[name], 3, count)) for count in (512, 65536))
    assert few.count("stablehlo.while") == many.count("stablehlo.while")
    assert not re.search(r"dynamic_slice.*\(tensor<65536x.*-> tensor<(?!65536x)", many)


def test_no_public_name_is_left_out():
    methods = {name for cls in (jg.Gaussian, jg.LinearGaussian) for name in vars(cls) if not name.startswith("_")}
    assert methods | set(jg.__all__) <= NOT_LOWERED | set(" ".join(OPERATIONS).split())
