"""Every public operation, beside the same job in plain JAX.

Each side is a function of two beliefs, a point and a covariance. A plain belief is (η, Λ, c), with no guards.
"""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import gammaincc, logsumexp

import jaxgauss as jg

from .algebra import half_logdet, times
from .fusion import LOG_2PI, einsum, whiten

KEY, STEPS = jax.random.key(0), 8


def dot(x, y):
    return (x * y).sum(-1)


class Plain(NamedTuple):
    info: jax.Array
    precision: jax.Array
    scale: jax.Array

    def log_value(self, x):
        return self.scale + dot(self.info - 0.5 * times(self.precision, x), x)

    def solve(self):
        """The mean, the log evidence and the precision's root."""
        root = jnp.linalg.cholesky(self.precision)
        mean = cho_solve((root, True), self.info[..., None])[..., 0]
        return mean, self.scale + 0.5 * (dot(mean, self.info) + mean.shape[-1] * LOG_2PI) - half_logdet(root), root

    def moments(self):
        cov = whiten(self.precision)[1]
        return times(cov, self.info), cov

    def add(self, other, own=1, its=1):
        return Plain(*(own * x + its * y for x, y in zip(self, other, strict=True)))


def normal(mean, cov):
    _, precision, half = whiten(cov)
    info = times(precision, mean)
    return Plain(info, precision, -0.5 * (dot(info, mean) + mean.shape[-1] * LOG_2PI) - half)


def eye(x):
    return jnp.eye(x.shape[-1], dtype=x.dtype)


def matrix(x):
    return (0.5 * np.eye(x.shape[-1]) + 0.4 * np.roll(np.eye(x.shape[-1]), 1, 0)).astype(x.dtype)


def model(x):
    return _model(jax.ShapeDtypeStruct(x.shape[-1:], x.dtype))


@cache
def _model(like):
    with jax.ensure_compile_time_eval():
        return jg.LinearGaussian(matrix(like), var=1.0)


def likelihood(x):
    h = matrix(x)
    precision = jnp.broadcast_to(einsum("ki,kj->ij", h, h), (*x.shape, len(h)))
    return Plain(times(h.T, x), precision, -0.5 * (dot(x, x) + len(h) * LOG_2PI))


def squared(a, x):
    mean, _, root = a.solve()
    return dot(x - mean, times(a.precision, x - mean)), half_logdet(root)


def log_prob(a, b, x, cov):
    square, half = squared(a, x)
    return half - 0.5 * (square + x.shape[-1] * LOG_2PI)


def sample(a, b, x, cov):
    (mean, _, root), z = a.solve(), jax.random.normal(KEY, x.shape)
    return mean + solve_triangular(root, z[..., None], lower=True, trans=1)[..., 0]


def condition(a, b, x, cov):
    held = a.scale + a.info[..., 0] - 0.5 * a.precision[..., 0, 0]
    return Plain(a.info[..., 1:] - a.precision[..., 1:, 0], a.precision[..., 1:, 1:], held)


def marginal(a, b, x, cov):
    k = x.shape[-1] // 2
    root = jnp.linalg.cholesky(a.precision[..., k:, k:])
    white = solve_triangular(root, jnp.concatenate([a.precision[..., k:, :k], a.info[..., k:, None]], -1), lower=True)
    drop = einsum("...ki,...kj->...ij", white, white)
    scale = a.scale + 0.5 * (drop[..., k, k] + root.shape[-1] * LOG_2PI) - half_logdet(root)
    return Plain(a.info[..., :k] - drop[..., :k, k], a.precision[..., :k, :k] - drop[..., :k, :k], scale)


def clamp(a, b, x, cov):
    unit = eye(x)[0]
    return a.add(Plain(unit, jnp.outer(unit, unit), -0.5 * (1 + LOG_2PI)))


def predicted(mean, cov, x):
    return times(matrix(x), mean), einsum("ij,...jk,lk->...il", matrix(x), cov, matrix(x)) + eye(x)


def kl_divergence(a, b, x, cov):
    (mean, _, root), (other, _, its) = a.solve(), b.solve()
    trace = (solve_triangular(root, its, lower=True) ** 2).sum((-2, -1)) - x.shape[-1]
    return 0.5 * (trace + dot(mean - other, times(b.precision, mean - other))) + half_logdet(root) - half_logdet(its)


def distance(a, b, x, cov):
    mode, change = a.add(b).solve()[0], a.add(b, 1, -1)
    root = jnp.sqrt(0.5 * einsum("...ii->...i", a.precision + b.precision))
    of_precision = jnp.abs(change.precision / root[..., None] / root[..., None, :]).max((-2, -1))
    return jnp.maximum(of_precision, jnp.abs((change.info - times(change.precision, mode)) / root).max(-1))


def gate(a, b, x, cov):
    statistic = sum(sign * dot(c.solve()[0], c.info) for sign, c in ((1, a), (1, b), (-1, a.add(b))))
    return jnp.where(gammaincc(x.shape[-1] / 2, jax.lax.stop_gradient(statistic) / 2) >= 0.01, statistic, 0)


def our_gate(a, b, x, cov):
    passed, statistic, _ = jg.gate(a, b, details=True)
    return jnp.where(passed, statistic, 0)


def cloud(x):
    return x[..., None, :] * jnp.linspace(-1, 1, STEPS, dtype=x.dtype)[:, None]


def several(a):
    return Plain(a.info[..., None, :], a.precision[..., None, :, :], a.scale[..., None])


def samples(a, b, x, cov):
    logs = several(a).log_value(cloud(x))
    return (jax.nn.softmax(logs)[..., None] * cloud(x)).sum(-2), logsumexp(logs, -1) - np.log(STEPS)


def our_samples(a, b, x, cov):
    result = jg.Samples(cloud(x)) * a
    return result.mean, result.log_evidence


def components(make, x, cov):
    return make(cloud(x), jnp.broadcast_to(cov[..., None, :, :], (*cloud(x).shape, x.shape[-1])))


def mixture(a, b, x, cov):
    parts = components(normal, x, cov).add(several(a))
    (means, covs), weights = parts.moments(), jax.nn.softmax(parts.solve()[1])[..., None]
    gaps = means - (mean := (weights * means).sum(-2))[..., None, :]
    return mean, (weights[..., None] * (covs + gaps[..., None] * gaps[..., None, :])).sum(-3)


def our_mixture(a, b, x, cov):
    result = jg.moment_match(jg.Mixture(components(lambda m, c: jg.Gaussian.from_moments(m, cov=c), x, cov)) * a)
    return result.mean, result.cov


def energy(u, x):
    return (jnp.cosh(u - x) + 0.5 * u * u).sum()


def newton(a, b, x, cov):
    def step(_, u):
        return u - jnp.linalg.solve(jax.hessian(energy)(u, x), jax.grad(energy)(u, x))

    u = jax.lax.fori_loop(0, STEPS, step, 0 * x)
    return u, whiten(jax.hessian(energy)(u, x))[1]


def gauss_newton(a, b, x, cov):
    def step(_, u):
        jacobian = jax.jacfwd(jnp.sinh)(u)
        return u + cho_solve((jnp.linalg.cholesky(jacobian.T @ jacobian), True), jacobian.T @ (x - jnp.sinh(u)))

    jacobian = jax.jacfwd(jnp.sinh)(u := jax.lax.fori_loop(0, STEPS, step, 0 * x))
    return u, whiten(jacobian.T @ jacobian)[1]


def moments(result):
    belief = getattr(result, "belief", result)
    return belief.mean, belief.cov


def kalman(a, b, x, cov):
    def step(carry, y):
        posterior = normal(*carry).add(likelihood(y))
        return predicted(*posterior.moments(), x), posterior.solve()[1]

    return jax.lax.scan(step, a.moments(), cloud(x))[1].sum()


def ring(a, b, x, cov):
    """The evidence of readings on a ring of variables, by one dense matrix."""
    links = 2 * np.eye(STEPS) - np.roll(np.eye(STEPS), 1, 0) - np.roll(np.eye(STEPS), -1, 0)
    own = components(normal, x, cov)
    precision = jnp.kron(links, eye(x)) + jnp.kron(np.eye(STEPS), own.precision[0])
    return Plain(own.info.ravel(), precision, own.scale.sum() - 0.5 * own.info.size * LOG_2PI).solve()[:2]


def our_ring(x, cov):
    ids = np.arange(STEPS)[:, None]
    link = jg.LinearGaussian(jnp.hstack([-eye(x), eye(x)]), var=1.0).likelihood(0 * x)
    factors = [jg.Factor(ids, jg.measurement(cloud(x), cov=cov)), jg.Factor(np.c_[ids, np.roll(ids, 1)], link)]
    return jg.FactorGraph(factors, len(x))


# name: (ours, plain)
BATCHED = {
    "from_moments": (lambda a, b, x, c: jg.Gaussian.from_moments(x, cov=c), lambda a, b, x, c: normal(x, c)),
    "measurement": (lambda a, b, x, c: jg.measurement(x, cov=c), lambda a, b, x, c: normal(x, c)),
    "from_canonical": (
        lambda a, b, x, c: jg.Gaussian.from_canonical(x, c),
        lambda a, b, x, c: Plain(x + 0, 0.5 * (c + c.mT), 0 * x[..., 0]),
    ),
    "mean": (lambda a, *_: a.mean, lambda a, *_: a.solve()[0]),
    "cov": (lambda a, *_: a.cov, lambda a, *_: a.moments()[1]),
    "std": (lambda a, *_: a.std, lambda a, *_: jnp.sqrt((whiten(a.precision)[0] ** 2).sum(-2))),
    "log_evidence": (lambda a, *_: a.log_evidence, lambda a, *_: a.solve()[1]),
    "log_partition": (lambda a, *_: a.log_partition, lambda a, *_: a.solve()[1] - a.scale),
    "entropy": (
        lambda a, *_: a.entropy(),
        lambda a, b, x, c: 0.5 * x.shape[-1] * (1 + LOG_2PI) - half_logdet(jnp.linalg.cholesky(a.precision)),
    ),
    "log_value": (lambda a, b, x, c: a.log_value(x), lambda a, b, x, c: a.log_value(x)),
    "log_prob": (lambda a, b, x, c: a.log_prob(x), log_prob),
    "mahalanobis_sq": (lambda a, b, x, c: a.mahalanobis_sq(x), lambda a, b, x, c: squared(a, x)[0]),
    "sample": (lambda a, *_: a.sample(KEY), sample),
    "product": (lambda a, b, *_: a * b, lambda a, b, *_: a.add(b)),
    "quotient": (lambda a, b, *_: a / b, lambda a, b, *_: a.add(b, 1, -1)),
    "power": (lambda a, *_: a**0.5, lambda a, *_: Plain(*(0.5 * part for part in a))),
    "damp": (lambda a, b, *_: jg.damp(a, b, 0.25), lambda a, b, *_: a.add(b, 0.75, 0.25)),
    "where": (
        lambda a, b, x, c: jg.where(x[..., 0] > 0, a, b),
        lambda a, b, x, c: jax.tree.map(lambda p, q: jnp.where(x[..., 0].T > 0, p.T, q.T).T, a, b),
    ),
    "condition": (lambda a, b, x, c: a.condition([0], 1), condition),
    "marginal": (lambda a, b, x, c: a.marginal(slice(x.shape[-1] // 2)), marginal),
    "clamp": (lambda a, b, x, c: a.clamp([0], 1, var=1.0), clamp),
    "predict": (lambda a, b, x, c: a.predict(model(x)), lambda a, b, x, c: normal(*predicted(*a.moments(), x))),
    "likelihood": (lambda a, b, x, c: model(x).likelihood(x), lambda a, b, x, c: likelihood(x)),
    "update": (lambda a, b, x, c: a.update(model(x), x), lambda a, b, x, c: a.add(likelihood(x))),
    "fuse": (
        lambda a, b, x, c: jg.fuse(components(lambda z, c: jg.measurement(z, cov=c), x, c), -1),
        lambda a, b, x, c: jax.tree.map(lambda part: part.sum(x.ndim - 1), components(normal, x, c)),
    ),
    "kl_divergence": (lambda a, b, *_: jg.kl_divergence(a, b), kl_divergence),
    "distance": (lambda a, b, *_: jg.distance(a, b), distance),
    "gate": (our_gate, gate),
    "Dirac": (lambda a, b, x, c: (jg.Dirac(x) * a).log_evidence, lambda a, b, x, c: a.log_value(x)),
    "Samples": (our_samples, samples),
    "Mixture": (our_mixture, mixture),
}
# These take one problem, so a batch of them is always a vmap.
SINGLE = {
    "fuse_by": (
        lambda a, b, x, c: jg.fuse_by(jg.measurement(cloud(x), cov=c), np.arange(STEPS) % 2, 2)[0],
        lambda a, b, x, c: jax.tree.map(
            lambda part: jax.ops.segment_sum(part, np.arange(STEPS) % 2, 2)[0], components(normal, x, c)
        ),
    ),
    "laplace_at": (
        lambda a, b, x, c: jg.laplace_at(energy, x, args=(x,)).cov,
        lambda a, b, x, c: whiten(jax.hessian(energy)(x, x))[1],
    ),
    "laplace": (lambda a, b, x, c: moments(jg.laplace(energy, 0 * x, args=(x,))), newton),
    "laplace_root": (lambda a, b, x, c: moments(jg.laplace_root(jax.grad(energy), 0 * x, args=(x,))), newton),
    "laplace_least_squares": (
        lambda a, b, x, c: moments(jg.laplace_least_squares(jnp.sinh, 0 * x, x, var=1)),
        gauss_newton,
    ),
    "linearize": (
        lambda a, *_: jg.linearize(jnp.sinh, a, var=1).matrix,
        lambda a, *_: jax.jacfwd(jnp.sinh)(a.solve()[0]),
    ),
    "kalman_filter": (lambda a, b, x, c: jg.kalman_filter(a, model(x), model(x), cloud(x)).log_evidence, kalman),
    "solve": (lambda a, b, x, c: our_ring(x, c).solve().log_evidence, lambda *x: ring(*x)[1]),
    "propagate": (lambda a, b, x, c: our_ring(x, c).propagate().belief().mean.ravel(), lambda *x: ring(*x)[0]),
}
