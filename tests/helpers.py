"""Random inputs, and dense float64 answers that share no code with the library."""

import numpy as np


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
