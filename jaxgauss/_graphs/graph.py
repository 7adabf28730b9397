"""Factor graphs as users call them."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .. import _kernels as la
from .._core import Checkable, Data, Inputs, of_shape, refuse
from .._laplace import MAX_STEPS, step_limit
from .._optimize import SearchFault
from .exact import infer
from .factor import Factor
from .faults import GraphFault
from .nonlinear import Fits, Part, Sparse, infer_at_mode, linearised
from .plan import Plan, plan_of
from .propagation import MAX_SWEEPS, propagate
from .results import PropagateResult, SolveResult
from .structure import Integers, Structure, integers, structure_of

MAX_BYTES = 4 * 2**30


class FactorGraph(Checkable):
    """The product of `factors`, over variables numbered from 0. `dims` is one size for all, or one for each.

    The structure is analysed once and reused, so build a graph wherever its numbers change, inside `jit`, `vmap`
    and `grad` too. Every variable needs a factor.

    >>> ends = jg.Factor([[0], [2]], jg.measurement([[0.0], [4.5]], var=[[1.0], [0.5]]))
    >>> steps = jg.Factor([[0, 1], [1, 2]], jg.LinearGaussian([[-1, 1]], var=0.25).likelihood([[2.0], [2.0]]))
    >>> jg.FactorGraph([ends, steps], dims=1).solve().belief(1)
    Gaussian(mean=[2.3125], std=[0.684653], log_evidence=-1.32801)
    """

    _parts: list[Part]
    _structure: Structure = eqx.field(static=True)
    _answers_in: np.dtype = eqx.field(static=True)

    def __init__(self, factors: Factor | Sequence[Factor], dims: int | Data) -> None:
        factors = [factors] if isinstance(factors, Factor) else list(factors)
        if not factors or not all(isinstance(factor, Factor) for factor in factors):
            kinds = sorted({type(factor).__name__ for factor in factors})
            raise TypeError(f"factors must be one or more of Factor(variables, potential), got {kinds}.")
        structure = structure_of(tuple(f._variables for f in factors), Integers.of(integers("dims", dims)))
        dtype = Inputs(*(dtype for factor in factors for dtype in factor._dtypes), zero=0).dtype
        self._parts = [factors[group.source]._part(group, dtype) for group in structure.groups]
        self._structure, self._answers_in = structure, dtype

    def solve(
        self,
        x0: Data = None,
        *,
        max_steps: int = MAX_STEPS,
        allow_unconverged: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> SolveResult:
        """Every marginal and the evidence, by sparse elimination. They are exact on any Gaussian graph.

        With function factors, Levenberg-Marquardt finds the mode from `x0`, and the answers are Laplace's, with
        Gauss-Newton curvature. `x0` is (variables, d), a list with a vector for each variable, or their concatenation.
        Refused if the graph is under-constrained, or if its fill needs more than `max_bytes`.
        """
        start = self._point(x0, "solve(x0)") if self._nonlinear or x0 is not None else None
        start = start if self._nonlinear else None
        plan = plan_of(self._structure, la.working_dtype(self._dtype).itemsize, int(min(max_bytes, 2**62)))
        options = self._dtype, bool(allow_unconverged)
        result = _solve(self._structure, plan, *options, self._parts, start, step_limit(max_steps))
        return _accepted("solve", result)

    def propagate(
        self,
        damping: Data = 0.0,
        *,
        start: PropagateResult | None = None,
        tolerance: float | None = None,
        max_steps: int | None = None,
        allow_unconverged: bool = False,
    ) -> PropagateResult:
        """Belief propagation, with every message updated in each sweep. `damping` is the weight on the old one.

        It stops when no message moves by a `distance` above `tolerance`, by default eps^¾. `start` is an earlier
        result on the same structure. The beliefs are refused if it diverges, or unless `allow_unconverged` if it
        reaches `max_steps`: by default 10,000, and on a tree as many more as there are variables.
        """
        if self._nonlinear:
            raise TypeError("propagate needs Gaussian potentials. Call linearize(x) first, or use solve(x0).")
        if start is not None and not (
            isinstance(start, PropagateResult) and start._structure == self._structure and not start.steps.shape
        ):
            raise ValueError("start must be one result of propagate, on a graph with the same variables and dims.")
        if max_steps is None:
            max_steps = MAX_SWEEPS + len(self._structure.dims) * self._structure.is_forest
        inputs = Inputs(
            damping=damping, tolerance=np.finfo(self._dtype).eps ** 0.75 if tolerance is None else tolerance
        )
        options = [inputs.rounded(name).astype(self._dtype) for name in ("damping", "tolerance")]
        if any(option.ndim for option in options):
            raise ValueError("damping and tolerance must each be one number.")
        messages = None if start is None else start._found.messages  # pyright: ignore[reportAttributeAccessIssue]
        found, converged, steps = propagate(
            self._structure, bool(allow_unconverged), self._parts, messages, *options, step_limit(max_steps)
        )
        return _accepted("propagate", PropagateResult(converged, steps, found, self._structure, None))

    def linearize(self, x: Data) -> "FactorGraph":
        """The graph with each function factor replaced by its Gauss-Newton expansion at `x`, shaped like an `x0`."""
        forms = _linearised(self._structure, self._parts, self._point(x, "linearize(x)"))
        return eqx.tree_at(lambda graph: graph._parts, self, forms)._accepted("linearize")

    @property
    def _nonlinear(self) -> bool:
        return any(isinstance(part, Fits) for part in self._parts)

    @property
    def _dtype(self) -> np.dtype:
        fault = self._parts[0].fault
        if fault.ndim > 1:
            raise ValueError(f"this is a batch of graphs, of shape {fault.shape[:-1]}. Call its methods under vmap.")
        return self._answers_in

    def _point(self, x: Data, call: str) -> Array:
        dims, size = self._structure.dims, self._structure.size
        if x is None:
            raise TypeError(f"a graph with function factors needs a guess at every variable: call {call}.")
        if isinstance(x, list | tuple) and len(x) == len(dims) and len(self._structure.members) > 1:
            vectors = [Inputs(x=part).rounded("x") for part in x]
            vectors = [part if part.ndim else part[None] for part in vectors]
            for v in np.flatnonzero([part.shape != (dim,) for part, dim in zip(vectors, dims, strict=True)])[:1]:
                raise ValueError(f"{call} needs {dims[v]} numbers for variable {v}, got shape {vectors[v].shape}.")
            x = (np if all(isinstance(part, np.ndarray) for part in vectors) else jnp).concatenate(vectors)
        array = Inputs(x=x).rounded("x")
        array = array if array.ndim else array[None]
        if array.shape != (size,) and not (
            array.ndim == 2 and len(array) == len(dims) and (dims == array.shape[1]).all()
        ):
            raise ValueError(
                f"{call} needs a row for each of the {len(dims)} variables, of dimensions "
                f"{list(self._structure.members)}, or all {size} numbers in one vector; got shape {array.shape}."
            )
        return array.astype(self._dtype).ravel()

    def _accepted(self, what: str) -> "FactorGraph":
        for part, group in zip(self._parts, self._structure.groups, strict=True):
            refuse(f"{what} of factors[{group.source}]", None, _shape_fault(part.fault))
        return self

    def _check(self, proper: bool) -> None:
        self._accepted("a member")

    def __repr__(self) -> str:
        count = sum(len(group.variables) for group in self._structure.groups)
        return f"FactorGraph(variables={len(self._structure.dims)}, factors={count})"


def _accepted(what: str, result: Any) -> Any:
    """Bad input is refused at once. An iteration that failed still reports, and is refused when it is read."""
    fault = result._found.evidence.fault
    return result._refuse(what, result, _at_once(fault))


@la.compiled()
def _at_once(fault: Array) -> Array:
    reported = (
        SearchFault.STEP_LIMIT,
        SearchFault.STALLED,
        SearchFault.CURVATURE,
        SearchFault.BAD_START,
        GraphFault.SWEEP_LIMIT,
        GraphFault.DIVERGED,
    )
    return jnp.where(jnp.isin(fault, np.array(reported, fault.dtype)), 0, of_shape(fault))


@la.compiled_wide()
def _shape_fault(fault: Array) -> Array:
    return la.wide(of_shape, fault)


_linearised = la.compiled(0)(linearised)


@la.compiled(0, 1, 2, 3)
def _solve(
    structure: Structure, plan: Plan, dtype: np.dtype, lenient: bool, parts: list, start: Array | None, max_steps: Array
) -> SolveResult:
    if start is None:
        found = infer(structure, plan, parts, jnp.zeros((), dtype))
        last, converged, steps = None, of_shape(found.evidence.fault) == 0, jnp.int32(0)
    else:
        found, last, converged, steps = infer_at_mode(Sparse(dtype, parts, structure, plan), start, max_steps, lenient)
    return SolveResult(converged, steps, found, structure, plan, last)
