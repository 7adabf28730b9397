"""What every kind of belief shares: a stored form with batch axes, which can be indexed and checked."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .indexing import take
from .refusal import Checkable, of_shape, refuse

if TYPE_CHECKING:
    from .linear import LinearGaussian


class Belief(Checkable):
    _form: Any  # a named tuple of arrays, each of which starts with the batch shape of its `fault`

    @classmethod
    def _of(cls, form: Any) -> Self:
        """Wrap a form without equinox's construction checks, which cost as much as a small product."""
        belief = object.__new__(cls)
        object.__setattr__(belief, "_form", form)
        return belief

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The axes that count beliefs."""
        return self._form.fault.shape

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return self._form.fault.dtype

    def __getitem__(self, index: Any) -> Self:
        """Index the batch axes as NumPy would. A traced index that is out of range gives a refused member."""
        return self._of(take(self._form, index if isinstance(index, tuple) else (index,)))

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError("cannot iterate over a belief that has no batch axes.")
        return (self[i] for i in range(self.batch_shape[0]))

    def _describe(self, *fields: str) -> str:
        """A repr from static facts alone."""
        if not hasattr(self._form.fault, "shape"):  # a tree of something else, such as vmap's in_axes
            return f"{type(self).__name__}({self._form})"
        facts = (f"{name}={getattr(self, name)}" for name in (*fields, "batch_shape", "dtype"))
        return f"{type(self).__name__}({', '.join(facts)})"

    def _check(self, proper: bool) -> None:
        refuse("belief", None, of_shape(self._form.fault))
        for name in ("mean", "log_evidence") if proper else ():
            getattr(self, name)


def form_of(name: str, belief: Any, kind: type[Belief]) -> Any:
    if not isinstance(belief, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__}, got {type(belief).__name__}. Wrap readings in measurement, and "
            "turn other beliefs into a Gaussian with moment_match."
        )
    return belief._form


def require_model(model: Any) -> "LinearGaussian":
    if not hasattr(model, "_predict"):
        raise TypeError(f"model must be a LinearGaussian, got {type(model).__name__}.")
    return model
