"""Run by test_devices.py on four CPU devices. It prints what is wrong with each operation on a sharded batch."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgauss as jg

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
COUNT, BATCH = 256, PartitionSpec("batch")


def belief(z, var):
    return jg.Gaussian.from_moments(z, cov=var * (jnp.eye(3) + 0.1 * z[..., None] * z[..., None, :]))


def model(var):
    return jg.LinearGaussian(jnp.tri(3), var=var)


def algebra(z, var):
    b = belief(z, var)
    b = (b.predict(model(var)).update(model(var), z) ** 2 / b**0.1).clamp([0], z[:, :1], var=var)
    return b.condition([2], z[:, :1]).marginal([1]).log_evidence + b.log_prob(z) + b.entropy()


def comparisons(z, var):
    a, b = belief(z, var), jg.where(z[:, 0] > 0, belief(-z, var), jg.measurement(z, var=var))
    return jg.kl_divergence(a, jg.damp(a, b, 0.5)) + jg.distance(a, b) + jg.gate(a, b, details=True).statistic


def other_beliefs(z, var):
    points = z[:, None] + jnp.eye(3)[None]
    mixture = jg.reduce_mixture(jg.Mixture(belief(points, var)) * belief(z, var), 2)
    samples = jg.Samples(points) * belief(z, var)
    return mixture.log_prob(z) + samples.log_evidence + (jg.Dirac(z) * jg.moment_match(mixture)).log_evidence


def graph(z, var):
    links = jg.Factor([[0, 1], [1, 2]], jg.LinearGaussian([[-1, 1]], var=var).likelihood([0]))
    return jg.FactorGraph([jg.Factor([[0], [1], [2]], jg.measurement(z[:, None], var=1)), links], 1)


def chain(z, var):
    step = jg.LinearGaussian([[1]], var=var)
    return jg.kalman_smoother(jg.Gaussian.flat(1), step, step, z[:, None])


def mapped(f):
    return jax.vmap(f, (0, None))


# Each gives one result for each member of the batch.
MEMBERWISE = {
    "fuse": lambda z, var: jg.fuse(belief(z[:, None] * jnp.ones((1, 5, 1)), var), 1).log_evidence,
    "algebra": algebra,
    "comparisons": comparisons,
    "sample": lambda z, var: belief(z, var).sample(jax.random.key(0))[:, 0],
    "other beliefs": other_beliefs,
    "laplace": mapped(lambda z, var: jg.laplace_least_squares(jnp.sinh, z, z, var=var).log_evidence),
    "closure": mapped(
        lambda z, var: jg.laplace(lambda x: jnp.cosh(var * x - jnp.clip(z, -1, 1)).sum(), z).log_evidence
    ),
    "extended": mapped(
        lambda z, var: (
            jg.kalman_filter(
                jg.Dirac(1), jg.NonlinearGaussian(jnp.sin, var=1), jg.LinearGaussian([[1]], var=var), z[:, None]
            ).log_evidence
        )
    ),
    "chain": mapped(lambda *x: chain(*x).log_evidence),
    "smoother": mapped(lambda *x: chain(*x).mean[0, 0]),
    "solve": mapped(lambda *x: graph(*x).solve().log_evidence),
    "propagate": mapped(lambda *x: graph(*x).propagate().bethe_free_energy),
}
# These reduce over the sharded axis.
REDUCING = {
    "fuse along": lambda z, var: jg.fuse(belief(z, var)).log_evidence,
    "fuse_by": lambda z, var: jg.fuse_by(belief(z, var), z.argmax(1), 3).log_evidence,
    "fit": lambda z, var: jg.fit(lambda v: -jg.fuse(jg.measurement(z, var=v)).log_evidence, jg.Positive(var)).params,
}


def problems(name, mode):
    f = (MEMBERWISE | REDUCING)[name]

    def with_slope(z, var, f=f):
        value, pull = jax.vjp(lambda var: f(z, var), var)
        return value, pull(jnp.ones_like(value))[0]

    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,))
    z, var = np.random.default_rng(0).normal(size=(COUNT, 3)).astype("f4"), np.float32(0.7)
    want = jax.jit(with_slope)(z, var)
    with jax.set_mesh(mesh):
        z, local = jax.device_put(z, NamedSharding(mesh, BATCH)), f
        if mode == "shard_map":
            local = jax.shard_map(f, in_specs=(BATCH, PartitionSpec()), out_specs=BATCH, check_vma=False)
        compiled = jax.jit(lambda *x: with_slope(*x, local)).lower(z, var).compile()
        got = compiled(z, var)
    found = sorted(set(re.findall(r" (all-gather|all-to-all|collective-permute)\S*\(", compiled.as_text())))
    found += ["the result is not sharded"] * (name in MEMBERWISE and got[0].sharding.is_fully_replicated)
    return found + ["the answers differ"] * (not all(np.allclose(*x, 1e-3, 1e-3) for x in zip(got, want, strict=True)))


if __name__ == "__main__":
    print(json.dumps({job: problems(*job.split("/")) for job in sys.argv[1:]}))
