"""Multifrontal Cholesky elimination: solves, the log-determinant, and covariances by Takahashi's recursion."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .. import _kernels as la
from .plan import Place, Plan, Stage
from .sparse import Blocks, opaque, rows_of, spread, times
from .structure import Structure


class Eliminated(NamedTuple):
    """For each front with pivot block A and coupling B, the root U with UUᵀ = A⁻¹, and UᵀB."""

    stages: list[tuple[Float[Array, "tasks fronts p p"], Float[Array, "tasks fronts p b"]]]
    diagonal: Float[Array, " N"]  # of the pivot blocks
    logdet: Float[Array, ""]
    definite: Bool[Array, ""]


def _entries(place: Place) -> Array:
    return cast(Array, place.rows[..., None] + place.columns[..., None, :])


def _add(x: Array, index: Array, values: Array) -> Array:
    return x.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


@partial(jax.jit, static_argnums=0)
def eliminate(plan: Plan, blocks: Blocks, added: Float[Array, " N"]) -> Eliminated:
    """Factor the sum of the blocks and a diagonal."""
    buffer, added = jnp.zeros(plan.entries, added.dtype), jnp.append(added, jnp.ones(1, added.dtype))
    for place, block in zip(opaque(plan.factors), blocks, strict=True):
        buffer = _add(buffer, _entries(place), block)

    def task(buffer: Array, tables: Stage) -> tuple[Array, tuple]:
        (count, p), b = tables.pivots.shape, tables.border.shape[-1]
        front = lax.dynamic_slice(buffer, (tables.starts,), (count * (p + b) ** 2,)).reshape(count, p + b, p + b)
        own = la.symmetrise(front[:, :p, :p]) + la.diagonal_matrix(rows_of(added, tables.pivots))
        inverse = la.invert(own, jnp.zeros_like(own[:, 0]), root=True)
        root = cast(Array, inverse.root)
        white = la.matmul(root.mT, front[:, :p, p:])
        update = front[:, p:, p:] - la.matmul(white.mT, white)
        return _add(buffer, _entries(tables.update), update), (
            root,
            white,
            inverse.logdet,
            inverse.condition,
            la.diagonal(own),
        )

    found, diagonal = [], jnp.zeros_like(added)
    for stage in opaque(plan.stages):
        buffer, results = lax.scan(task, buffer, stage)
        found.append(results)
        diagonal = _add(diagonal, stage.pivots, results[4])
    logdets, conditions = (jnp.concatenate([results[i].ravel() for results in found]) for i in (2, 3))
    return Eliminated(
        [results[:2] for results in found], diagonal[:-1], la.pairwise_sum(logdets, 0), conditions.max() < jnp.inf
    )


@partial(jax.jit, static_argnums=0)
def substitute(plan: Plan, eliminated: Eliminated, x: Float[Array, "N k"]) -> Float[Array, "N k"]:
    """Λ⁻¹x."""

    def down(x: Array, task: tuple) -> tuple[Array, Array]:
        tables, (root, white) = task
        own = la.matmul(root.mT, rows_of(x, tables.pivots))
        return _add(x, tables.border, -la.matmul(white.mT, own)), own

    def up(x: Array, task: tuple) -> tuple[Array, None]:
        (tables, (root, white)), own = task
        return _add(x, tables.pivots, la.matmul(root, own - la.matmul(white, rows_of(x, tables.border)))), None

    x, passed = jnp.pad(x, ((0, 1), (0, 0))), []
    for stage in zip(opaque(plan.stages), eliminated.stages, strict=True):
        x, own = lax.scan(down, x, stage)
        passed.append((stage, own))
    x = jnp.zeros_like(x)
    for stage in reversed(passed):
        x, _ = lax.scan(up, x, stage, reverse=True)
    return x[:-1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def covariances(plan: Plan, blocks: Blocks, eliminated: Eliminated) -> tuple[Blocks, dict[int, Array]]:
    """The blocks of Λ⁻¹ over each factor, and over the variables of each dimension."""

    def task(buffer: Array, task: tuple) -> tuple[Array, None]:
        tables, (root, white) = task
        outer, follow = rows_of(buffer, _entries(tables.update)), la.matmul(root, white)
        cross = -la.matmul(follow, outer)
        own = la.matmul(root, root.mT) - la.matmul(cross, follow.mT)
        front = jnp.concatenate([jnp.concatenate([own, cross], 2), jnp.concatenate([cross.mT, outer], 2)], 1)
        return lax.dynamic_update_slice(buffer, front.ravel(), (tables.starts,)), None

    buffer = jnp.zeros(plan.entries, blocks[0].dtype)
    for stage in reversed(list(zip(opaque(plan.stages), eliminated.stages, strict=True))):
        buffer, _ = lax.scan(task, buffer, stage, reverse=True)
    return jax.tree.map(
        lambda place: la.symmetrise(rows_of(buffer, _entries(place))),
        opaque((plan.factors, plan.variables)),
        is_leaf=lambda node: isinstance(node, Place),
    )


@covariances.defjvp
def _covariances_jvp(plan: Plan, primals: tuple, tangents: tuple) -> tuple:
    def afresh(blocks: Blocks) -> tuple[Blocks, dict[int, Array]]:
        return covariances.fun(plan, blocks, eliminate(plan, blocks, jnp.zeros_like(plan.crowding[0], blocks[0].dtype)))

    return jax.jvp(afresh, primals[:1], tangents[:1])


def solve(structure: Structure, plan: Plan, blocks: Blocks, eliminated: Eliminated, x: Array) -> Float[Array, "N ..."]:
    """Λ⁻¹x for a vector or for columns, with derivatives in the blocks."""
    apply, columns = partial(times, structure, blocks), x.reshape(len(x), -1)
    found = lax.custom_linear_solve(apply, columns, lambda _, x: substitute(plan, eliminated, x), symmetric=True)
    return found.reshape(x.shape)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def solution(
    structure: Structure, plan: Plan, blocks: Blocks, gradient: Array, eliminated: Eliminated, x: Array
) -> Array:
    """`x`, which is Λ⁻¹ gradient, with the derivatives of that."""
    return x


@solution.defjvp
def _solution_jvp(structure: Structure, plan: Plan, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, (blocks, _, eliminated, _) = solution(structure, plan, *primals), primals
    return x, solve(structure, plan, blocks, eliminated, tangents[1] - times(structure, tangents[0], x[:, None])[:, 0])


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_volume(
    structure: Structure, plan: Plan, blocks: Blocks, gradient: Array, eliminated: Eliminated, x: Array
) -> Float[Array, ""]:
    """½ (gradientᵀx − log det Λ), where x is Λ⁻¹ gradient."""
    return 0.5 * (la.pairwise_sum(gradient * x, 0) - eliminated.logdet)


@log_volume.defjvp
def _log_volume_jvp(structure: Structure, plan: Plan, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, (covs, _) = solution(structure, plan, *primals), covariances(plan, primals[0], primals[2])
    parts = zip(covs, spread(structure, x), tangents[0], strict=True)
    spent = sum(((cov + own[:, :, None] * own[:, None]) * change).sum() for cov, own, change in parts)
    return log_volume(structure, plan, *primals), (x * tangents[1]).sum() - 0.5 * spent
