"""What `solve` and `propagate` return."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .. import _kernels as la
from .._beliefs import Gaussian, Logarithm, closed, wrap
from .._core import MAX_DIM, Checkable, answer, is_traced, of_shape, refuse, remembered
from .exact import Elimination
from .faults import GraphFault
from .plan import Plan
from .propagation import Propagation
from .structure import Structure, integers

_MOST_ENTRIES = 2**27  # of the solves behind a joint belief


class Marginals(Checkable):
    """After `vmap`, every answer starts with the batch axes."""

    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    _found: Elimination | Propagation
    _structure: Structure = eqx.field(static=True)
    _plan: Plan | None = eqx.field(static=True)

    def belief(self, ids: Any = None) -> Gaussian:
        """The marginals of some variables of one dimension, or of all. Their scale is the graph's evidence."""
        structure, dims = self._structure, list(self._structure.members)
        if is_traced(ids) and len(dims) == 1:
            ids = jnp.where(jnp.asarray(ids) < 0, len(structure.dims), jnp.asarray(ids))
        elif ids is not None:
            ids = self._variables(ids)
            dims = np.unique(structure.dims[ids]).tolist() or dims[:1]
            ids = structure.among_members(ids, dims[0])
        if len(dims) > 1:
            raise ValueError(f"these variables have dimensions {dims}. Ask belief(ids) for one dimension at a time.")
        self._refuse("belief", None, of_shape(self._found.evidence.fault))
        forms = remembered(self, "marginals", lambda: _each(structure, self._plan, "marginals", self._found))
        chosen = wrap(forms[dims[0]]) if ids is None else wrap(forms[dims[0]])[..., ids]
        return refuse("belief", chosen, of_shape(chosen._stored.fault))

    @property
    def mean(self) -> Float[Array, "*batch n d"]:
        """Of every variable, if they have one dimension."""
        return self.belief().mean

    @property
    def cov(self) -> Float[Array, "*batch n d d"]:
        return self.belief().cov

    @property
    def std(self) -> Float[Array, "*batch n d"]:
        return self.belief().std

    def _variables(self, ids: Any) -> np.ndarray:
        count = len(self._structure.dims)
        picks = isinstance(ids, slice) or (not is_traced(ids) and np.asarray(ids).dtype == bool)
        ids = np.arange(count)[ids] if picks else integers("ids", ids)
        for stray in ids[ids >= count][:1]:
            raise ValueError(f"variable {stray} is out of range: the graph has {count} variables.")
        return ids

    def _refuse(self, what: str, value: Any, fault: Array) -> Any:
        def culprit(index: tuple[int, ...]) -> str:
            if fault[index] != int(GraphFault.UNDER_CONSTRAINED):
                return ""
            return f" for variable {np.searchsorted(self._structure.offsets, self._found.weakest[index], 'right') - 1}"

        return refuse(what, value, fault, culprit)

    def _log_evidence(self, what: str) -> Array:
        return self._refuse(what, *_answer(self._found.evidence))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.converged.shape

    def _check(self, proper: bool) -> None:
        self._refuse("graph", None, of_shape(self._found.evidence.fault))
        for ids in self._structure.members.values():
            self.belief(ids)._check(proper)

    def __repr__(self) -> str:
        facts = f"variables={len(self._structure.dims)}, converged={self.converged}, steps={self.steps}"
        return f"{type(self).__name__}({facts}, exact={self.exact})"

    @property
    def exact(self) -> bool:
        raise NotImplementedError


class SolveResult(Marginals):
    """Every marginal and the evidence. Marginals are computed when they are first asked for."""

    _last: Float[Array, "*batch N"] | None

    @property
    def exact(self) -> bool:
        """True unless the graph has function factors, for which this is Laplace's approximation."""
        return self._last is None

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """The log of the integral of the product of all factors."""
        return self._log_evidence("log_evidence")

    def joint(self, ids: Any) -> Gaussian:
        """One belief over the concatenation of some distinct variables, with their correlations. `ids` is static."""
        structure, ids = self._structure, self._variables(ids).ravel()
        size, most = int(structure.dims[ids].sum()), min(MAX_DIM, _MOST_ENTRIES // structure.size)
        if len(set(ids.tolist())) < len(ids) or not 0 < size <= most:
            raise ValueError(f"joint takes distinct variables with 1 to {most} coordinates in all, got {ids}.")
        self._refuse("joint", None, of_shape(self._found.evidence.fault))
        coordinates = np.concatenate([structure.coordinates(v, int(structure.dims[v])) for v in ids])
        form = _each(structure, self._plan, "together", self._found, coordinates)
        return wrap(refuse("joint", form, of_shape(form.fault)))

    @property
    def last(self) -> Array:
        """Where the search ended, as an `x0` for the next. It is never refused, and has no gradient."""
        x, dtype = self._last, self._found.evidence.fault.dtype
        x = la.wide(lambda x: x.astype(dtype), self._found.mode.anchor) if x is None else x  # pyright: ignore[reportAttributeAccessIssue]
        dims = list(self._structure.members)
        return x.reshape(*x.shape[:-1], len(self._structure.dims), dims[0]) if len(dims) == 1 else x


class PropagateResult(Marginals):
    """The beliefs at a fixed point of belief propagation. Their means are exact; see `exact` for the rest."""

    @property
    def exact(self) -> bool:
        """Whether the graph has no loop. With loops, the variances and the free energy are approximations."""
        return self._structure.is_forest

    @property
    def bethe_free_energy(self) -> Float[Array, "*batch"]:
        """Minus the log evidence if `exact`, and otherwise Bethe's estimate of that."""
        return -self._log_evidence("bethe_free_energy")


@la.compiled_wide(0, 1, 2)
def _each(structure: Structure, plan: Any, method: str, found: Elimination | Propagation, *args: Any) -> Any:
    """The beliefs that a method gives, for each member of a batch of graphs."""

    def one(found: Elimination | Propagation, *args: Any) -> Any:
        return closed(getattr(found, method)(structure, plan, *args), found.evidence.fault.dtype)

    return la.wide(la.over_batch(one, found.evidence.value.shape, (0, *[None] * len(args))), found, *args)


@la.compiled_wide()
def _answer(evidence: Logarithm) -> tuple[Array, Array]:
    return la.wide(lambda x: answer(x.value.astype(x.fault.dtype), x.fault), evidence)
