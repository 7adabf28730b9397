"""Running a program that scans over small matrices.

It is written with plain `lax.scan`, so JAX prunes and differentiates it as usual. Only at lowering is each scan given a
schedule of its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from . import lanes
from .primitive import uses
from .scans import Scan
from .schedules import Program, Shape, Target, batches_of, in_lanes, mapped
from .tiles import in_tiles
from .widening import call, pruned, record_wide

_FEW_MEMBERS = 64  # which leave most of an accelerator idle
_WRITTEN_DIM = 5  # above this, some steps are too long to write out, and a CPU runs a batch in lanes
_LONGEST_DERIVATIVE = 500  # operations; a derivative has many scans, which would take a minute to compile
_TILE_ENTRIES = 2**14  # of a program's largest arrays in one tile


def looping[T](
    f: Callable[..., T], args: Sequence[Any], batch: Shape, dim: int, parallel: Callable[..., T] | None = None
) -> T:
    """As `memberwise`, for an `f` that scans over matrices up to size `dim`. Results that nothing reads are pruned.

    `parallel` gives the same results in fewer steps. An accelerator runs it in place of `f` when the batch is small.
    """
    structure = jax.tree.structure(tuple(args))
    flat = parallel and (lambda *operands: jax.tree.leaves(parallel(*structure.unflatten(operands))))
    return call(f, args, [len(batch)] * structure.num_leaves, _Looping(dim, flat))


def once[T](f: Callable[..., T], *args: Any) -> T:
    """`f(*args)` as a scan of one step, so that inside `looping` it is written out as one kernel too."""
    return jax.tree.map(lambda x: x[0], lax.map(lambda _: f(*args), jnp.zeros(1)))


@dataclass(frozen=True)
class _Looping:
    dim: int
    parallel: Callable[..., list[Array]] | None
    longest: float = math.inf  # of the steps that are written out, in operations

    def keeping(self, wanted: Sequence[bool]) -> "_Looping":
        """The schedule for some of the program's results."""
        whole = self.parallel
        return replace(self, parallel=whole and (lambda *operands: list(compress(whole(*operands), wanted))))

    @property
    def of_derivatives(self) -> "_Looping":
        return replace(self, parallel=None, longest=_LONGEST_DERIVATIVE)

    def __call__(self, target: Target, program: Program, *operands: Array) -> list[Array]:
        batches = batches_of(program, operands)
        batch = np.broadcast_shapes(*batches)
        if self.parallel and not target.cpu and math.prod(batch) <= _FEW_MEMBERS:
            program = record_wide(self.parallel, program.in_avals)[0]
        if target.one_cpu and _WRITTEN_DIM < self.dim <= lanes.SHORT and math.prod(batch) > 1:
            return in_lanes(self.dim, 4 * self.dim**2, program, *operands)
        program = pruned(jax.make_jaxpr(jax.jit(partial(_with_loops, self.longest, program)))(*program.in_avals))
        own = [i for i, shape in enumerate(batches) if len(shape) == len(batch) > 0 and shape[0] > 1]
        if not (target.one_cpu and own):
            return mapped(program, *operands)

        def tile(*parts: Array) -> list[Array]:
            given = dict(zip(own, parts, strict=True))
            return mapped(program, *(given.get(i, x) for i, x in enumerate(operands)))

        # What one loop stores for the next should stay in the cache.
        size = max(t.size for t in program.in_avals) * self.dim * math.prod(batch[1:])
        tiles = math.ceil(batch[0] * size / _TILE_ENTRIES)
        if self.dim > _WRITTEN_DIM:  # each tile repeats any work that members share, which costs as `dim` of them do
            tiles = math.ceil(batch[0] / (2 * self.dim))
        return in_tiles(tile, math.ceil(batch[0] / tiles), *(operands[i] for i in own))


def _with_loops(longest: float, program: Program, *operands: Array) -> list[Array]:
    """Evaluate a program, with each scan as a call that gets its own schedule."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*getattr(program, "consts", ()), *operands), strict=True))

    def read(variables: Sequence[Any]) -> list[Array]:
        return [jnp.asarray(v.val, v.aval.dtype) if isinstance(v, Literal) else known[v] for v in variables]  # pyright: ignore[reportAttributeAccessIssue]

    for equation in jaxpr.eqns:
        name, params, given = equation.primitive.name, equation.params, read(equation.invars)
        inner = params.get("jaxpr") or params.get("call_jaxpr")
        if name == "scan" and Scan.of(equation).suits(longest):
            results = call(partial(lanes.bind, equation), given, [0] * len(given), Scan.of(equation))
        elif name in ("jit", "closed_call", "custom_jvp_call", "remat2") and uses("scan", inner):
            results = _with_loops(longest, inner, *given)
        elif name == "cond" and "branches_platforms" not in params:
            results = lax.switch(given[0], [partial(_with_loops, longest, x) for x in params["branches"]], *given[1:])
        else:
            results = lanes.bind(equation, *given)
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
