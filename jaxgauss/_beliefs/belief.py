"""What every kind of belief shares: leaves that start with batch axes, which are handled as an array's are."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Array

from .._core import Checkable, Data, Inputs, of_shape, refuse, require_last_axis
from . import batches
from .operation import Vectors, apply

if TYPE_CHECKING:
    from .linear import LinearGaussian


class Belief(Checkable):
    _stored: Any  # a named tuple of arrays, each of which starts with the batch shape of its `fault`

    @classmethod
    def _of(cls, stored: Any) -> Self:
        """Wrap leaves without equinox's construction checks, which cost as much as a small product."""
        belief = object.__new__(cls)
        object.__setattr__(belief, "_stored", stored)
        return belief

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes that count beliefs."""
        return self._stored.fault.shape

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.batch_shape

    @property
    def dim(self) -> int:
        """The length d of the state."""
        return self._stored.dim

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its answers: float32 or float64."""
        return self._stored.fault.dtype

    @property
    def _dtypes(self) -> list[np.dtype]:
        return [self.dtype]

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("a belief that has no batch axes has no length. The length of its state is dim.")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """Index the batch axes as NumPy would. A traced index that is out of range gives a refused member."""
        return self._of(batches.take(self._stored, index))

    @property
    def at(self) -> "_Indexer[Self]":
        """`b.at[index].set(other)` is a copy of the batch with `other`, which broadcasts, at those members.

        As in JAX, a traced index that is out of range sets nothing.

        >>> tracks = jg.Gaussian.from_moments([[1.0], [2.0]], std=1.0)
        >>> tracks.at[1].set(jg.measurement(7.0, std=1.0)).mean.tolist()
        [[1.0], [7.0]]
        """
        return _Indexer(self)

    def reshape(self, *batch_shape: int | Sequence[int]) -> Self:
        """The same members in another batch shape, in which one length may be −1.

        >>> jg.Gaussian.flat(2, 6).reshape(-1, 3).batch_shape
        (2, 3)
        """
        return self._of(batches.reshape(self._stored, batch_shape))

    def _describe(self, *fields: str) -> str:
        """A repr from static facts alone."""
        if not hasattr(self._stored.fault, "shape"):  # a tree of something else, such as vmap's in_axes
            return f"{type(self).__name__}({self._stored})"
        facts = (f"{name}={getattr(self, name)}" for name in (*fields, "batch_shape", "dtype"))
        return f"{type(self).__name__}({', '.join(facts)})"

    def _check(self, proper: bool) -> None:
        refuse("belief", None, of_shape(self._stored.fault))
        for name in ("mean", "log_evidence") if proper else ():
            getattr(self, name)


class _Indexer[B: "Belief"]:
    def __init__(self, belief: B, index: Any = ()) -> None:
        self._belief, self._index = belief, index

    def __getitem__(self, index: Any) -> "_Indexer[B]":
        return _Indexer(self._belief, index)

    def set(self, other: B) -> B:
        stored = stored_of("the new members", other, type(self._belief))
        return self._belief._of(batches.put(self._belief._stored, self._index, stored))


def read(belief: Belief, formula: Callable[..., Any], *options: Any) -> Any:
    return apply(formula, belief.dtype, *options, belief=belief._stored)


def at_points(belief: Belief, formula: Callable[..., Any], x: Data) -> Any:
    inputs = Inputs(belief.dtype, x=x)
    require_last_axis("x", x := inputs.vector("x"), belief.dim)
    return apply(formula, inputs.dtype, belief=belief._stored, x=Vectors(x))


def drawn(belief: Belief, formula: Callable[..., Any], shape: tuple[int, ...], **random: Any) -> Array:
    """Samples of shape `shape` + batch + (d,). Every draw has its member's fault, so the first is judged."""
    draws, fault = apply(formula, belief.dtype, belief=belief._stored, **random)
    return refuse("sample", draws, fault[(0,) * len(shape)] if shape and fault.size else fault)


def stored_of(name: str, belief: Any, kind: type[Belief]) -> Any:
    if not isinstance(belief, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, got {type(belief).__name__}. Wrap readings in measurement, and "
            "turn other beliefs into a Gaussian with moment_match."
        )
    return belief._stored


def joint_dtype(*beliefs: Any) -> np.dtype:
    """The dtype of the answers about beliefs over one state."""
    if len(dims := {belief.dim for belief in beliefs}) > 1:
        raise ValueError(f"beliefs must have the same dimension, got {sorted(dims)}.")
    return np.result_type(*(belief.dtype for belief in beliefs))


def require_model(model: Any) -> "LinearGaussian":
    if not hasattr(model, "_predict"):
        raise TypeError(f"model must be a LinearGaussian, got {type(model).__name__}.")
    return model
