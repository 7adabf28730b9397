"""How bad values are refused: an error when they are concrete, NaN in value and gradient when traced."""

from collections.abc import Callable
from enum import IntEnum
from functools import reduce, update_wrapper
from types import MethodType
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Bool, Float

from .. import _kernels as la

_EXPLANATIONS: dict[int, str] = {}


class BeliefError(ValueError):
    """A value was refused. The message gives the cause, the batch index and the cure."""


class Cause(IntEnum):
    """Why a batch member is refused. Each layer lists its own causes in a subclass, as a code and an explanation.

    Where causes meet, the larger code stands, so root causes come last. Codes below 10 spoil only the scale of a
    belief. Saved files hold the codes, so a code never changes its meaning. In an explanation, {float64} stands for the
    advice to enable x64 and {working} for the advice to work in float64, and each is left out for those who already do.
    """

    def __new__(cls, code: int, explanation: str = "") -> Self:
        cause = int.__new__(cls, code)
        cause._value_ = code
        if _EXPLANATIONS.setdefault(code, explanation) != explanation:
            raise ValueError(f"two causes have the code {code}.")
        return cause


def explain(code: int) -> str:
    enable = ' Or use float64, with jax.config.update("jax_enable_x64", True).'
    widen = ' Or compute in float64, with working_precision("float64"), on a device that has it.'
    return _EXPLANATIONS.get(code, "its leaves were changed, so it is no longer a belief.").format(
        float64="" if jax.config.jax_enable_x64 else enable,  # pyright: ignore[reportAttributeAccessIssue]
        working="" if la.working_dtype() == np.float64 else widen,
    )


def flag(bad: Bool[Array, "*batch"], cause: int, dtype: Any = np.float32) -> Float[Array, "*batch"]:
    """A fault code for each member. Codes are floats so that a belief's leaves can all be differentiated."""
    return lax.select(bad, jnp.full_like(bad, int(cause), dtype), jnp.zeros_like(bad, dtype))


def worst(*faults: Float[Array, "..."]) -> Float[Array, "*batch"]:
    dtype = np.result_type(*(fault.dtype for fault in faults))
    return reduce(lax.max, jnp.broadcast_arrays(*(lax.stop_gradient(fault).astype(dtype) for fault in faults)))


def of_shape(fault: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """The fault as it bears on everything but the scale."""
    return jnp.where(fault < 10, 0, fault)


def poison(value: Float[Array, "..."], fault: Float[Array, "*batch"]) -> Float[Array, "..."]:
    """NaN for the members at fault. Multiplying, unlike selecting, makes their gradient NaN too."""
    factor = jnp.where(fault == 0, jnp.ones((), value.dtype), jnp.nan)
    return value * factor.reshape(factor.shape + (1,) * (value.ndim - factor.ndim))


def answer(value: Float[Array, "..."], *faults: Float[Array, "..."]) -> tuple[Array, Array]:
    """A value that is NaN where there is a fault, and that fault, ready for `refuse`."""
    fault = worst(*faults)
    return poison(value, fault), fault


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def refuse[T](what: str, value: T, fault: Float[Array, "*batch"], detail: Callable[[tuple], str] | None = None) -> T:
    """Return `value`, or raise for the first member at fault if the values are concrete. `detail` takes its index."""
    if isinstance(fault, Tracer):
        return value
    codes = np.asarray(fault)
    if not np.count_nonzero(codes) or is_traced(value):
        return value
    bad = np.argwhere(codes != 0)
    index = tuple(bad[0].tolist())
    place = f" at batch index {list(index)} ({len(bad)} of {codes.size} members)" if index else ""
    raise BeliefError(f"{what} refused{detail(index) if detail else ''}{place}: {explain(codes[index].item())}")


def remembered[T](result: Any, key: Any, compute: Callable[[], T]) -> T:
    """An answer that a result computes when it is first asked. It may be traced, so it is kept only for that trace."""
    if la.tracing() and not is_traced(result):  # it will outlive the trace
        return compute()
    known, trace = getattr(result, "_known", {}), get_opaque_trace_state()
    object.__setattr__(result, "_known", known)
    if key not in known or known[key][0] != trace:
        known[key] = trace, compute()
    return known[key][1]


class Checkable(eqx.Module):
    """A belief, model or result that `check` can examine."""

    __slots__ = ("_known",)  # for `remembered`; one more entry in its __dict__ would change its tree structure

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            """A public method is a pytree, as in equinox, whose own way of binding one takes 50 µs."""
            found = object.__getattribute__(self, name)
            if type(found) is not MethodType or name[0] == "_" or found.__self__ is not self:
                return found
            return update_wrapper(jax.tree_util.Partial(found.__func__, self), found, updated=())

    def _check(self, proper: bool) -> None:
        raise NotImplementedError

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        """The axes that every leaf starts with."""
        raise TypeError(f"a {type(self).__name__} has no batch axes to choose or stack along.")

    @staticmethod
    def _alike(members: list) -> list:
        """Objects of this kind, with the static fields that they must share to make one batch."""
        return members

    def __getstate__(self) -> dict[str, Any]:
        """JAX would narrow float64 leaves as it unpickled them with x64 off, so they travel as NumPy arrays."""

        def pack(x: Any) -> Any:
            return (
                _Whole(np.asarray(x)) if isinstance(x, jax.Array) and not is_traced(x) and x.dtype == np.float64 else x
            )

        return _map_own(pack, vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_map_own(lambda x: la.on_device(x.array) if isinstance(x, _Whole) else x, state))


class _Whole:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def _map_own(f: Callable[[Any], Any], fields: Any) -> Any:
    return jax.tree.map(f, fields, is_leaf=lambda node: isinstance(node, Checkable))


def check[T](result: T, *, proper: bool = False) -> T:
    """Raise the `BeliefError` that `jit`, `vmap` or `grad` could not; otherwise return `result`.

    `result` is a belief, a model, a result object or any pytree of them. Plain arrays in it are refused if
    they hold NaN. An improper belief is legal and passes, unless `proper=True`, which also asks that its
    moments and evidence exist. Traced values cannot be examined, and pass.

    >>> bad = jax.jit(lambda var: jg.measurement(1.0, var=var))(-1.0)
    >>> jg.check(bad)
    Traceback (most recent call last):
    jaxgauss.BeliefError: belief refused: a variance or standard deviation is negative, ...
    """
    parts = jax.tree.leaves(result, is_leaf=lambda part: isinstance(part, Checkable))
    parts = [part for part in parts if not is_traced(part)]
    for part in parts:
        if isinstance(part, Checkable):
            part._check(proper)
    for part in parts:  # after the beliefs, which know the cause
        if eqx.is_inexact_array_like(part) and np.isnan(part).any():
            raise BeliefError(
                f"array refused: it holds NaN at index {np.argwhere(np.isnan(part))[0].tolist()}. To see "
                "why, return the belief that it came from and call check(belief, proper=True)."
            )
    return result


BeliefError.__module__ = "jaxgauss"
