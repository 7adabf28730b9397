"""What a search for a mode returns."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .. import _kernels as la
from .._beliefs import Gaussian
from .._core import Checkable, Data, Inputs, require_last_axis
from .layout import Layout


class LaplaceResult(Checkable):
    """A belief about a mode, and how the search for it went. After `vmap`, every field has the batch axes.

    `belief` is over the free coordinates. If the search failed, all its answers are refused, and say why.
    """

    belief: Gaussian
    converged: Bool[Array, "*batch"]
    steps: Int[Array, "*batch"]
    _last: Float[Array, "*batch d"]
    _held: Float[Array, "*batch h"]
    _layout: Layout = eqx.field(static=True)

    @property
    def mean(self) -> Any:
        """The mode, as a pytree like `x0`."""
        return self._layout.build(self.belief.mean, self._held)

    @property
    def std(self) -> Any:
        """Standard deviations, as a pytree like `x0`. Those of held coordinates are zero."""
        return self._layout.build(self.belief.std, jnp.zeros_like(self._held))

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        return self.belief.log_evidence

    @property
    def last(self) -> Any:
        """Where the search ended, as a pytree like `x0`. It is never refused, and has no gradient."""
        return self._layout.build(self._last, self._held)

    def unflatten(self, x: Data) -> Any:
        """Vectors (..., d) over the free coordinates, such as samples of the belief, as a pytree like `x0`."""
        vector = jnp.atleast_1d(Inputs(self._held.dtype, x=x).rounded("x"))
        require_last_axis("x", vector, self.belief.dim)
        return self._layout.build(vector, la.broadcast_batch(self._held, vector.shape[:-1], 1).astype(vector.dtype))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.converged.shape

    def _check(self, proper: bool) -> None:
        self.belief._check(proper)

    def __repr__(self) -> str:
        return f"LaplaceResult({self.belief!r}, converged={self.converged}, steps={self.steps})"
