"""Random inputs, and dense float64 answers that share no code with the library."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree


def covariances(rng, shape, dim):
    root = rng.normal(size=(*shape, dim, dim))
    return root @ root.swapaxes(-1, -2) / dim + 0.5 * np.eye(dim)


def dense_posterior(factors):
    """Mean, covariance and log evidence of a flat prior times N(y; H x, R) for each (H, y, R); NaN is missing."""
    rows, targets, log_scale = [], [], 0.0
    for matrix, y, cov in factors:
        matrix, y, cov = (np.asarray(x, float) for x in (matrix, y, cov))
        seen = ~np.isnan(y)
        root = np.linalg.cholesky(cov[np.ix_(seen, seen)])
        rows.append(np.linalg.solve(root, matrix[seen]))
        targets.append(np.linalg.solve(root, y[seen]))
        log_scale -= np.log(np.sqrt(2 * np.pi) * np.diag(root)).sum()
    design, target = np.vstack(rows), np.concatenate(targets)
    q, r = np.linalg.qr(design)
    mean, root = np.linalg.solve(r, q.T @ target), np.linalg.inv(r)
    volume = np.log(np.sqrt(2 * np.pi) / np.abs(np.diag(r))).sum()
    return mean, root @ root.T, log_scale - 0.5 * ((target - design @ mean) ** 2).sum() + volume


def answers(belief):
    return belief.mean, belief.cov, belief.log_evidence


def assert_close(got, want, dtype=np.float64):
    tolerance = 2e-4 if dtype == np.float32 else 1e-10
    for a, b in zip(got, want, strict=True):
        assert a.dtype == dtype
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_derivatives(f, *args):
    """The gradient and a Hessian-vector product of a random mix of f's results agree with finite differences."""
    rng, (x, unravel) = np.random.default_rng(1), ravel_pytree(args)

    def mixed(x):
        results = ravel_pytree(f(*unravel(x)))[0]
        return results @ np.random.default_rng(2).normal(size=len(results))

    along = jax.jit(lambda x, v: jax.jvp(jax.value_and_grad(mixed), (x,), (v,)))
    for v in rng.normal(size=(3, len(x))):
        (_, grad), (slope, curvature) = along(x, v)
        (ahead, _), (behind, _) = along(x + 1e-6 * v, v), along(x - 1e-6 * v, v)
        for got, i in ((slope, 0), (grad @ v, 0), (curvature, 1)):
            np.testing.assert_allclose(got, (ahead[i] - behind[i]) / 2e-6, rtol=1e-5, atol=1e-6, equal_nan=False)
