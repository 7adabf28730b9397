"""A program gives the same answers under every schedule as member by member."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, covariances
from jax import lax

from jaxgauss import _kernels as la
from jaxgauss._kernels import widening
from jaxgauss._kernels.schedules import Target


def program(matrix, x, shared):
    """Every kind of operation that has a rule, and some that have none."""
    solved = la.invert(matrix, x)
    halved = lax.while_loop(lambda v: jnp.abs(v).sum() > 0.1, lambda v: v / 2, x)
    (count, total), rows = lax.scan(lambda c, row: ((c[0] + 1, c[1] + row * c[0]), c[1]), (0.0, shared), matrix)
    rare = lax.cond(la.everywhere(x[0] < 2), lambda: x * 1, lambda: jnp.where(x[0] < 2, x, x + 0))
    own = lax.cond(x[0] > 0, lambda: jnp.sort(x), lambda: shared)
    moved = lax.fori_loop(0, 3, lambda k, m: lax.dynamic_update_index_in_dim(m, m[k] * x[k], 2 - k, 0), matrix)
    mixed = jnp.concatenate([jnp.stack([x, shared]).T.ravel()[::2], jnp.cumsum(x), matrix @ x, x[x.argmax(), None]])
    return solved.solution, la.matmul(solved.matrix, moved), halved, count, total, rows, rare, own, mixed, 2 * shared


@pytest.mark.parametrize("batch", [(3,), (41,), (2, 1051)])
def test_tiles_agree_with_vmap(batch, rng):
    args, plain = (covariances(rng, batch, 3), rng.normal(size=(*batch, 3)), rng.normal(size=3)), program
    for _ in batch:
        plain = jax.vmap(plain, (0, 0, None))
    assert_close(jax.jit(lambda *x: la.memberwise(program, x, (batch, batch, ())))(*args), jax.jit(plain)(*args))


def scans(matrix, rows):
    """A carry with entries that are never read, constant or boolean; rows that pass through; and a map."""

    def step(carry, row):
        square = la.matmul(matrix, la.matmul(la.mirrored(carry[0]), matrix.T)) + row[:, None] * row[None]
        return (la.mirrored(square), jnp.ones(2), carry[2] | (row[0] > 1)), (la.invert(square).logdet, row, row > 0)

    end, (logdets, *rest) = lax.scan(step, (jnp.eye(3), jnp.zeros(2), False), rows, reverse=True)
    return *end, *rest, lax.map(jnp.exp, logdets), la.once(la.matmul, matrix, end[0])


@pytest.mark.parametrize(("cpu", "large"), [(True, 99), (False, 99), (False, 1)])
def test_written_out_scans_agree_with_plain_ones(cpu, large, rng, monkeypatch):
    """The accelerators' schedule runs on a CPU too."""
    monkeypatch.setattr(widening, "Target", lambda *_: Target(cpu, 1))
    monkeypatch.setattr("jaxgauss._kernels.scans._LARGE", large)
    args = 0.5 * rng.normal(size=(2, 3, 3)), rng.normal(size=(5, 6, 3))

    def table(f):
        return jax.jit(jax.vmap(jax.vmap(f, (None, 0)), (0, None)))(*args)

    for got, want in zip(table(lambda *x: la.looping(scans, x, (), 3)), table(scans), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(np.asarray(got, float), np.asarray(want, float), rtol=1e-10)
