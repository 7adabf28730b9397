"""Times every operation through every interface, beside plain JAX and beside the time to move its bytes.

With no options it runs a quick subset. Each option takes a list with commas, or "all".
"""

import argparse
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgauss as jg

from .harness import median_times
from .operations import BATCHED, SINGLE, STEPS, Plain, normal

OPERATIONS = BATCHED | SINGLE
AXES = {
    "operation": (list(OPERATIONS), "all"),
    "interface": (["eager", "jit", "vmap", "scan", "grad"], "jit"),  # jit takes the batch as it is
    "batch": ([1, 100, 10_000, 1_000_000], "10000"),
    "dim": ([1, 2, 3, 6, 12, 32, 128], "3"),
    "dtype": (["float32", "float64"], "float32"),
}
MOST_ENTRIES = 2**24  # of a batch of matrices
LINE = "{:<22}{:<7}{:>9}{:>5}{:>9}{:>12}{:>12}{:>12}{:>8}"


def inputs(count, dim):
    rng, shape = np.random.default_rng(0), (count,) if count > 1 else ()
    roots = rng.normal(size=(3, *shape, dim, dim)) / np.sqrt(dim)
    covs, points = jnp.asarray(roots @ roots.mT + np.eye(dim)), jnp.asarray(rng.uniform(-1, 1, (3, *shape, dim)))
    sides = jax.jit(lambda m, c: jg.Gaussian.from_moments(m, cov=c)), jax.jit(normal)
    return [(make(points[0], covs[0]), make(points[1], covs[1]), points[2], covs[2]) for make in sides]


def numbers(result, x):
    """A result as arrays that the two sides agree on."""
    if isinstance(result, jg.Gaussian | Plain):
        return [result.log_value(x[..., : result.precision.shape[-1]])]
    return jax.tree.leaves(result)


def through(interface, f, mapped):
    f = jax.vmap(f) if mapped else f
    if interface == "scan":
        return jax.jit(lambda *x: jax.tree.map(lambda y: y[0], jax.lax.map(lambda x: f(*x), x)))
    if interface == "grad":
        return jax.jit(jax.value_and_grad(lambda *x: sum(y.sum() for y in numbers(f(*x), x[2])), (0, 1, 2, 3)))
    return f if interface == "eager" else jax.jit(f)


def measure(name, interface, count, dim):
    """Seconds for our side, the plain one, and a copy of as many bytes as one belief and our result hold."""
    mapped, arguments = count > 1 and (interface == "vmap" or name in SINGLE), inputs(count, dim)
    x = arguments[0][2]
    if interface == "scan":
        arguments = jax.tree.map(lambda x: jnp.stack([x] * 4), arguments)
    calls = [
        partial(through(interface, f, mapped), *given) for f, given in zip(OPERATIONS[name], arguments, strict=True)
    ]
    results = [jax.block_until_ready(call()) for call in calls]
    for got, want in zip(*(numbers(r[0] if interface == "grad" else r, x) for r in results), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-3 * max(np.abs(want).max(), 1), equal_nan=False)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves((arguments[0][0], results[0])))
    return median_times([*calls, partial(jax.jit(jnp.negative), jnp.zeros(size // 8, jnp.float32))], 3, 0.04)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    for axis, (_, default) in AXES.items():
        parser.add_argument(f"--{axis}", default=default)
    given = vars(parser.parse_args())
    chosen = [
        values if given[axis] == "all" else [type(values[0])(x) for x in given[axis].split(",")]
        for axis, (values, _) in AXES.items()
    ]
    print(LINE.format(*AXES, "ours us", "plain us", "bytes us", "ratio").replace("interface", "via    "))
    for name, interface, count, dim, dtype in itertools.product(*chosen):
        entries = count * dim * dim * (STEPS if name in ("fuse", "Mixture", *SINGLE) else 1)
        entries *= (STEPS if name in ("solve", "propagate") else 1) * (4 if interface == "scan" else 1)
        if (
            entries > MOST_ENTRIES
            or (dim == 1 and name in ("condition", "marginal"))
            or (interface, count) == ("vmap", 1)
        ):
            continue
        with jax.enable_x64(dtype == "float64"):
            times = measure(name, interface, count, dim)
        figures = (f"{1e6 * seconds:.0f}" for seconds in times)
        print(LINE.format(name, interface, count, dim, dtype, *figures, f"{times[1] / times[0]:.2f}"), flush=True)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    main()
