"""Users' functions, traced into pytrees whose leaves are all the arrays that the function can see."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, subjaxprs
from jaxtyping import Array, Float

from .. import _kernels as la
from .casts import require_closed_over_digits, without_overflow
from .errors import is_traced
from .inputs import host_array, require_digits


def is_data(node: Any) -> bool:
    """Whether a node of a pytree is one array written as a list of numbers."""
    if not isinstance(node, list) or not node:
        return False
    return all(isinstance(x, int | float) or x is None or getattr(x, "shape", None) == () or is_data(x) for x in node)


def as_arguments(args: Any) -> tuple:
    """The extra arguments of a function, with lists of numbers and pandas objects as arrays."""

    def convert(leaf: Any) -> Any:
        if is_data(leaf) and is_traced(leaf):
            return jnp.asarray(leaf)
        if not (is_data(leaf) or hasattr(leaf, "to_numpy") or isinstance(leaf, np.ndarray)):
            return leaf
        array = (
            np.asarray(leaf)
            if getattr(getattr(leaf, "dtype", None), "kind", "f") in "cUS"
            else host_array("args", leaf)
        )
        require_digits("args", array, jax.dtypes.canonicalize_dtype(array.dtype))
        return array

    return jax.tree.map(convert, args if isinstance(args, tuple) else (args,), is_leaf=is_data)


def as_leaf(f: Any) -> Any:
    """A function as a node of a pytree with no leaf of its own, so that its holder can be an argument of jit."""
    return f if isinstance(f, eqx.Module | jax.tree_util.Partial) or not callable(f) else jax.tree_util.Partial(f)


def float_dtypes(tree: Any) -> list[np.dtype]:
    """The dtypes that the arrays in a pytree insist on."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: hasattr(node, "_dtypes"))  # beliefs and models have wider leaves
    arrays = [x.dtype for x in nodes if eqx.is_inexact_array(x) and not getattr(x, "weak_type", False)]
    return arrays + [dtype for node in nodes for dtype in getattr(node, "_dtypes", ())]


_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")  # of custom derivatives, made anew by every trace


def _text(node: Any) -> Any:
    """A jaxpr, or a parameter of an operation, in a form that compares by content."""
    if isinstance(node, tuple | list):
        return [_text(part) for part in node]
    if not hasattr(node, "eqns"):
        return (node.dtype, node.shape, node.tobytes()) if isinstance(node, np.ndarray) else node
    jaxpr, numbers = getattr(node, "jaxpr", node), {}

    def names(variables: Any) -> list:
        return [
            (v.aval, np.asarray(v.val).tobytes() if isinstance(v, Literal) else numbers.setdefault(v, len(numbers)))
            for v in variables
        ]

    def params(equation: Any) -> dict:
        custom = equation.primitive.name.startswith("custom_")
        return {name: _text(x) for name, x in equation.params.items() if not (custom and name in _RULES)}

    consts = [id(x) if isinstance(x, jax.Array) else _text(np.asarray(x)) for x in getattr(node, "consts", ())]
    text = [consts, names(jaxpr.constvars), names(jaxpr.invars)]
    return (
        text
        + [(e.primitive, params(e), names(e.invars), names(e.outvars)) for e in jaxpr.eqns]
        + [names(jaxpr.outvars)]
    )


class Program:
    """A jaxpr that equals any other with the same operations, and the same `derivative` if it has custom rules.

    So a function is traced at every call, and never sees a stale global, but is compiled only once.
    """

    def __init__(self, closed: Any, derivative: Any = None) -> None:
        # What the function closes over becomes its first arguments, so that no cache holds on to those values.
        jaxpr = closed.jaxpr
        names = jaxpr.debug_info._replace(arg_names=None)
        self.jaxpr = Jaxpr([], [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
        self._derivative = derivative  # kept, since the text knows its constants by identity
        self._text = _text(self.jaxpr), _text(derivative)

    def __hash__(self) -> int:
        return hash(tuple(equation.primitive for equation in self.jaxpr.eqns))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._text == other._text


def _largest(jaxpr: Jaxpr) -> int:
    sizes = [getattr(v.aval, "size", 0) for e in jaxpr.eqns for v in e.invars]
    return max([0, *sizes, *map(_largest, subjaxprs(jaxpr))])


class Function(eqx.Module):
    """A function from a vector to an array."""

    closed_over: list[Array]
    arguments: Any
    program: Program = eqx.field(static=True)

    @staticmethod
    def trace(f: Callable[..., Any], x: jax.ShapeDtypeStruct, args: tuple) -> "Function":
        """Trace `f(x, *args)`. Floats and JAX arrays in `args` are data, and everything else is fixed."""
        data, fixed = eqx.partition(args, lambda leaf: isinstance(leaf, jax.Array) or eqx.is_inexact_array_like(leaf))
        data = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf), data)

        def call(x: Array, data: tuple, fixed: tuple) -> Array:
            # Integer arrays of NumPy become JAX's only here, so that the function can index them with its data.
            rest = jax.tree.map(lambda leaf: jnp.asarray(leaf) if _is_numbers(leaf) else leaf, fixed)
            value = f(x, *eqx.combine(data, rest))
            try:
                value = jnp.asarray(value)
            except (TypeError, ValueError) as error:
                raise TypeError(f"the function must return one array, got {type(value).__name__}.") from error
            if value.dtype.kind == "c":
                raise TypeError("the function must return real numbers. Stack the real and imaginary parts.")
            return value.astype(x.dtype)

        with _exact_products():
            fixed = without_overflow(lambda fixed: la.record(partial(call, fixed=fixed), x, data).jaxpr, fixed)
            closed = la.record(partial(call, fixed=fixed), x, data)
        require_closed_over_digits(f, closed.consts)
        function = Function(list(closed.consts), jax.tree.leaves(data), Program(closed))
        if not any(la.uses(name, closed) for name in ("custom_jvp_call", "custom_vjp_call")):
            return function

        def derivative(x: Array, closed_over: list[Array], arguments: Any) -> Any:
            f = Function(closed_over, arguments, function.program)
            return jax.jvp(f, (x,), (x,)) if f.forward else f.gradient(x, f(x))

        try:
            rules = la.record(derivative, x, function.closed_over, function.arguments)
        except (ValueError, NotImplementedError):  # it has no derivative, which sigma points do not need
            return function
        return Function(function.closed_over, function.arguments, Program(closed, rules))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.jaxpr.outvars[0].aval.shape  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def dtype(self) -> np.dtype:
        return self.program.jaxpr.outvars[0].aval.dtype  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def largest(self) -> int:
        """The entries of the largest array that it works on."""
        return _largest(self.program.jaxpr)

    @property
    def forward(self) -> bool:
        """Whether forward mode works."""
        return not la.uses("custom_vjp_call", self.program.jaxpr)

    @property
    def reversible(self) -> bool:
        """Whether reverse mode is sure to work, which it does not through a bare `while_loop`."""
        return not self.forward or not la.uses("while", self.program.jaxpr)

    def with_arguments(self, arguments: Any) -> "Function":
        return Function(self.closed_over, arguments, self.program)

    def __call__(self, x: Float[Array, " d"]) -> Array:
        return la.replay(self.program.jaxpr, *self.closed_over, x, *self.arguments)[0]

    def with_jacobian(self, x: Float[Array, " d"], of: Callable[[Array], Array] | None = None) -> tuple[Array, Array]:
        """The value and Jacobian of this function, or `of` one built on it, in a mode that this one supports."""
        with _exact_products():
            # A gradient may allow forward mode though the function does not, as under `jax.hessian`.
            forward = self.forward or (of is not None and _allows_forward(of, x))
            jacobian = jax.jacfwd if forward else jax.jacrev
            return jacobian(lambda x: ((of or self)(x),) * 2, has_aux=True)(x)[::-1]

    def gradient(self, x: Float[Array, " d"], cotangent: Array) -> Float[Array, " d"]:
        """The gradient of the sum of the values times `cotangent`, in a mode that this function supports."""
        with _exact_products():
            return (jax.grad if self.reversible else jax.jacfwd)(lambda x: (self(x) * cotangent).sum())(x)


def _allows_forward(f: Callable[[Array], Array], x: Array) -> bool:
    try:
        return not la.uses("custom_lin", jax.make_jaxpr(lambda x: jax.jvp(f, (x,), (x,)))(x))
    except TypeError:  # which of the two happens depends on the version of JAX
        return False


def _exact_products() -> Any:
    """Without this, an accelerator multiplies float32 matrices in TF32 or bfloat16."""
    return jax.default_matmul_precision("highest")


def _is_numbers(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf"
