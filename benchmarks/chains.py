"""Kalman chains on simulated series, beside dynamax, cuthbert and statsmodels.

The model is a damped rotation of dimension d, with d/2 noisy sensors and a proper prior, since the peers have no
flat one. Gradients are in the variances of both noises.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgauss as jg

from .harness import Case, Row


def simulate(dim, batch, steps):
    """The two matrices, the two vectors of variances, and the readings."""
    rng, rows = np.random.default_rng(0), max(dim // 2, 1)
    matrix, sensor = 0.98 * np.linalg.qr(rng.normal(size=(dim, dim)))[0], rng.normal(size=(rows, dim))
    q, r = rng.uniform(0.05, 0.2, (*batch, dim)), rng.uniform(0.5, 2, (*batch, rows))
    x, ys = rng.normal(size=(*batch, dim)), []
    for _ in range(steps):
        ys.append(x @ sensor.T + np.sqrt(r) * rng.normal(size=r.shape))
        x = x @ matrix.T + np.sqrt(q) * rng.normal(size=q.shape)
    return tuple(map(jnp.asarray, (matrix, sensor, q, r, np.stack(ys, -2))))


def ours(smooth, matrix, sensor, q, r, ys):
    prior = jg.Gaussian.from_moments(jnp.zeros(len(matrix)), var=1.0)
    result = jg.kalman_smoother(prior, jg.LinearGaussian(matrix, var=q), jg.LinearGaussian(sensor, var=r), ys)
    return (result.mean, result.cov) if smooth else result.log_evidence


def dynamax(smooth, matrix, sensor, q, r, ys):
    from dynamax.linear_gaussian_ssm import inference

    dim = len(matrix)
    params = inference.make_lgssm_params(jnp.zeros(dim), jnp.eye(dim), matrix, jnp.diag(q), sensor, jnp.diag(r))
    if not smooth:
        return inference.lgssm_filter(params, ys).marginal_loglik
    result = inference.lgssm_smoother(params, ys)
    return result.smoothed_means, result.smoothed_covariances


def cuthbert(smooth, matrix, sensor, q, r, ys):
    import cuthbert
    from cuthbert.gaussian import kalman

    dim = len(matrix)

    def dynamics(row):  # its first reading follows a transition, so that one is made to change nothing
        root = jnp.diag(jnp.where(row[0], jnp.sqrt(0.5), jnp.sqrt(q)))
        return jnp.where(row[0], jnp.eye(dim), matrix), jnp.zeros(dim), root

    def reading(row):
        return sensor, jnp.zeros_like(r), jnp.diag(jnp.sqrt(r)), row[1]

    rows = jnp.arange(len(ys)) == 0, ys
    forward = kalman.build_filter(jnp.zeros(dim), jnp.sqrt(0.5) * jnp.eye(dim), dynamics, reading)
    states = cuthbert.filter(forward, rows, forward.init_prepare())
    if not smooth:
        return states.log_normalizing_constant[-1]
    states = cuthbert.smoother(kalman.build_smoother(dynamics), states)
    return states.mean[1:], states.chol_cov[1:] @ states.chol_cov[1:].mT


def against(peer, job, dim, batch, steps, scale):
    """In the `gaps` job a fifth of our readings are missing. The peers take no gaps, so they get them all."""
    sizes = ((int(batch * scale),), steps) if batch else ((), int(steps * scale))
    matrix, sensor, q, r, ys = simulate(dim, *sizes)
    shared = job == "shared"

    def side(run):
        def f(*args):
            if run is ours or dim <= 16:
                return run(job == "smoother", matrix, sensor, *args)
            with jax.enable_x64(True):
                return run(job == "smoother", *(x.astype(float) for x in (matrix, sensor, *args)))

        f = jax.vmap(f, (None, None, 0) if shared else 0) if batch else f
        f = f if job == "smoother" else jax.value_and_grad(lambda *x, f=f: f(*x).sum(), (0, 1))
        return f if run is ours or dim <= 16 else jax.enable_x64(True)(f)

    if job == "gaps":
        missing = np.random.default_rng(1).random(ys.shape) < 0.2
        gapped, whole = side(ours), side(peer)
        return Case(
            lambda q, r, ys: (gapped(q, r, jnp.where(missing, jnp.nan, ys)),), whole, (q, r, ys), tolerance=np.inf
        )
    return Case(side(ours), side(peer), (q[0], r[0], ys) if shared else (q, r, ys), tolerance=5e-3)


def against_statsmodels(dim, scale):
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    args = simulate(dim, (), int(20_000 * scale))
    matrix, sensor, q, r, ys = (np.asarray(x, float) for x in args)
    model = KalmanFilter(len(r), dim, design=sensor, transition=matrix, selection=np.eye(dim))
    model["obs_cov"], model["state_cov"] = np.diag(r), np.diag(q)
    model.bind(np.ascontiguousarray(ys))
    model.initialize_known(np.zeros(dim), np.eye(dim))
    return Case(jax.jit(partial(ours, False)), lambda *_: model.loglike(), args, jit=False)


def length(steps, scale):
    matrix, sensor, q, r, ys = simulate(4, (), 1000)
    f = jax.value_and_grad(lambda q, r, ys: ours(False, matrix, sensor, q, r, ys), (0, 1))
    return Case(f, None, (q, r, jnp.tile(ys, (int(steps * scale) // 1000, 1))), compared=0, expected=())


SHAPES = {"long": (0, 20_000), "many": (1000, 100)}
TARGETS = {
    ("grad", "long"): {1: 20, 2: 20, 4: 20, 9: 8, 24: 2},
    ("gaps", "long"): {4: 20, 9: 8, 24: 2},
    ("grad", "many"): {1: 10, 2: 10, 4: 10, 9: 4, 24: 1.5},
    **{("smoother", shape): {2: 3, 4: 3, 9: 3} for shape in SHAPES},
}
ROWS = [
    *(
        Row(f"{job} {shape} d={dim} {peer.__name__}", partial(against, peer, job, dim, *SHAPES[shape]), target, False)
        for peer in (dynamax, cuthbert)
        for (job, shape), targets in TARGETS.items()
        for dim, target in targets.items()
    ),
    Row("grad shared d=4 dynamax", partial(against, dynamax, "shared", 4, 1000, 100), default=False),
    *(Row(f"evidence d={dim} statsmodels", partial(against_statsmodels, dim), 2, False) for dim in (1, 2, 4, 9)),
    *(Row(f"chain of {steps:,} steps", partial(length, steps), default=False) for steps in (10**4, 10**5, 10**6)),
]
