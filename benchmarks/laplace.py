"""Many small nonlinear fits with their covariances, beside optimistix's Levenberg-Marquardt under vmap."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgauss as jg

from .harness import Case, Row

STD = 0.1


def ranges(x, beacons):
    return jnp.linalg.norm(x - beacons, axis=-1)


def decay(x, t):
    return x[0] * jnp.exp(-x[1] * t) + x[2]


def peak(x, t):
    return x[0] * jnp.exp(-0.5 * ((t - x[1]) / x[2]) ** 2) + x[3] + x[4] * t


def simulate(name, count):
    """A function, its fixed argument, a start, and simulated readings for each fit."""
    rng = np.random.default_rng(0)

    def around(count, dim):
        directions = rng.normal(size=(count, dim))
        return 15 * directions / np.linalg.norm(directions, axis=1, keepdims=True)

    f, fixed, start, spread = {
        "ranges": (ranges, around(6, 2), [0.0, 0.0], 2),
        "ranges 3D": (ranges, around(8, 3), [0.0, 0.0, 0.0], 1.5),
        "decay": (decay, np.linspace(0, 4, 20), [5.0, 1.0, 1.0], 0.15),
        "peak": (peak, np.linspace(-4, 4, 50), [4.0, 0.0, 1.0, 0.0, 0.0], 0.15),
    }[name]
    truth = jnp.asarray(start + spread * rng.normal(size=(int(count), len(start))))
    clean = jax.vmap(f, (0, None))(truth, fixed)
    return f, jnp.asarray(fixed), jnp.asarray(start), clean + STD * jnp.asarray(rng.normal(size=clean.shape))


def fits(name, scale):
    import optimistix

    f, fixed, start, ys = simulate(name, 10_000 * scale)
    tolerance = 1e-8 if jax.config.jax_enable_x64 else 1e-4

    def ours(y):
        belief = jg.laplace_least_squares(f, start, y, std=STD, args=(fixed,)).belief
        return belief.mean, belief.cov

    def peer(y):
        def residual(x, _):
            return (f(x, fixed) - y) / STD

        solver = optimistix.LevenbergMarquardt(rtol=tolerance, atol=tolerance)
        x = optimistix.least_squares(residual, solver, start, throw=False).value
        jacobian = jax.jacfwd(residual)(x, None)
        return x, jnp.linalg.inv(jacobian.T @ jacobian)

    return Case(jax.vmap(ours), jax.vmap(peer), (ys,), tolerance=5e-3)


def gradient(name, scale):
    """The peer is our own forward pass, so the ratio is the forward time over the gradient's."""
    f, fixed, start, ys = simulate(name, 10_000 * scale)

    def evidence(std, ys):
        return jax.vmap(lambda y: jg.laplace_least_squares(f, start, y, std=std, args=(fixed,)).log_evidence)(ys).sum()

    return Case(jax.value_and_grad(evidence), lambda *x: (evidence(*x),), (jnp.asarray(STD), ys), compared=1)


NAMES = ("ranges", "ranges 3D", "decay", "peak")
ROWS = [
    *(Row(f"fits {name}", partial(fits, name), 10, default=False) for name in NAMES),
    *(Row(f"fits grad {name}", partial(gradient, name), 0.5) for name in NAMES),
]
