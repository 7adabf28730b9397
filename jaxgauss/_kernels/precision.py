"""The working precision: the dtype that the library computes in, whatever the dtype of the program around it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.core import eval_context
from jax.extend.core import get_opaque_trace_state

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")

_chosen = jax.make_user_context(default_value=None)  # part of the key of every jit cache

with eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def working_precision(dtype: Any) -> AbstractContextManager:
    """A context in which float32 programs compute in `dtype`, which is "float32" or "float64".

    The default is float64, except on TPU and Metal, which have none. In float32 the same code runs in half the memory,
    and refuses more. float64 data is always computed in float64.

    >>> with jg.working_precision("float32"):
    ...     jg.fuse(jg.measurement([[1.0], [3.0]], var=1.0)).mean.tolist()
    [2.0]
    """
    if dtype is None or np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise ValueError(f"the working precision must be float32 or float64, got {dtype}.")
    return _chosen(np.dtype(dtype).name)


def has_float64() -> bool:
    return jax.default_backend().lower() not in ("tpu", "metal")


def working_dtype(dtype: Any = FLOAT32) -> np.dtype:
    """The dtype in which answers of `dtype` are computed."""
    wide = has_float64() if _chosen.value is None else _chosen.value == "float64"
    return FLOAT64 if wide or dtype == FLOAT64 else FLOAT32


def needs_x64(leaves: Sequence[Any]) -> bool:
    """Whether a call on these arrays may use float64. If not, x64 stays off, and no float64 reaches the hardware."""
    given = (getattr(x, "dtype", None) == FLOAT64 for x in leaves)
    return working_dtype() == FLOAT64 or jax.config.jax_enable_x64 or any(given)  # pyright: ignore[reportAttributeAccessIssue]


def on_device(x: Any) -> Any:
    """A NumPy array as a JAX array with all its digits, even while x64 is off. Anything else is returned as it is."""
    if not isinstance(x, np.ndarray):
        return x
    # JAX remembers by identity the narrowed copy of an array that it has seen, so it is shown a new view.
    with jax.enable_x64(True), eval_context():
        return jax.device_put(x.view())


def rounded(x: Any, dtype: Any) -> Any:
    """`x` in a narrower dtype. XLA may drop a cast that is followed by its inverse, but it keeps this rounding."""
    return jax.lax.reduce_precision(x, np.finfo(dtype).nexp, np.finfo(dtype).nmant).astype(dtype)


def tracing() -> bool:
    """Whether this is inside any JAX transformation."""
    return get_opaque_trace_state() != _NOT_TRACING


def call_whole[T](f: Callable[[list[Any]], T], leaves: list[Any]) -> T:
    """`f(leaves)` for a jitted `f`, in such a way that NumPy's float64 arrays are not narrowed on the way in."""
    x64 = needs_x64(leaves)
    if tracing():
        # A trace would hold a NumPy array as a constant and narrow it later. And x64 must stay as it is, since a tracer
        # of vmap may stand for a NumPy array that it has yet to narrow.
        return f([on_device(x) for x in leaves] if x64 else leaves)
    with jax.enable_x64(x64):
        return f([x.view() if type(x) is np.ndarray else x for x in leaves])
