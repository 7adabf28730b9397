"""One sweep of belief propagation. All messages are about one fixed point for each variable, and have no scale."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _kernels as la
from .._beliefs import Fault, Form, blocks, within
from .sparse import opaque, rows_of, summing
from .structure import Structure

_RESIDUE = 3  # ulps of a precision's size that rounding may leave of it


class Message(NamedTuple):
    gradient: Float[Array, "... d"]
    precision: Float[Array, "... d d"]

    def moved(self, step: Array) -> "Message":
        return Message(self.gradient - la.matvec(self.precision, step), self.precision)


class Edges(NamedTuple):
    """The slots of one dimension in one group of factors. Their messages are (slots, F, ...)."""

    group: int
    dim: int
    slots: list[int]
    ids: np.ndarray  # (slots, F), among the variables of that dimension


def edges_of(structure: Structure, unary: bool = False) -> list[Edges]:
    return [
        Edges(i, dim, slots, structure.among_members(group.variables.T[slots], dim))
        for i, group in enumerate(structure.groups)
        if (len(group.dims) == 1) == unary
        for dim in sorted(set(group.dims))
        if (slots := [slot for slot, size in enumerate(group.dims) if size == dim])
    ]


def at_edges(edges: Edges, values: dict[int, Any]) -> Any:
    """Each edge's variable's value."""
    ids = opaque(edges.ids)
    return jax.tree.map(lambda x: rows_of(x, ids), values[edges.dim])


def _send(dim: int, form: Form) -> Form:
    """Integrate out all but the first variable. A message that has no integral is flat, and keeps the fault."""
    message, fault = blocks.marginal(tuple(range(dim)), form)
    still = lax.stop_gradient(message)
    size, eps = still.rounding.size, jnp.finfo(fault.dtype).eps
    error = still.rounding.scale + eps * la.fold(jnp.add, still.gradient**2 / jnp.where(size > 0, size, 1))
    proper = within(still.rounding.of_variance(la.invert(still.precision)))

    # Around a loop, a residue that looks like knowledge would grow at every sweep, so flat stays exactly flat.
    def without_residue() -> tuple[Array, Message]:
        keep, _, flat, _ = la.reveal_rank(still.precision, _RESIDUE * still.rounding.diagonal)
        inverse = la.invert(still.precision, still.gradient, keep)
        precision = la.symmetrise(la.matmul(still.precision, la.matmul(inverse.matrix, still.precision)))
        explained = la.matvec(still.precision, inverse.solution)
        level_too = jnp.abs(still.gradient - explained) <= 16 * jnp.sqrt(eps * size * error[..., None])
        return flat & ~proper, Message(jnp.where(level_too, explained, still.gradient), precision)

    as_it_is = jnp.zeros_like(proper), Message(still.gradient, still.precision)
    flat, clean = lax.cond(la.everywhere(proper), lambda: as_it_is, without_residue)
    failed = fault == int(Fault.DIVERGENT)
    return message._replace(
        gradient=jnp.where(failed[..., None], 0, la.patch(flat[..., None], clean.gradient, message.gradient)),
        precision=jnp.where(
            failed[..., None, None], 0, la.patch(flat[..., None, None], clean.precision, message.precision)
        ),
        rounding=still.rounding._replace(scale=error),
        fault=fault,
    )


class Network(eqx.Module):
    forms: list[Form]  # of each group, about the variables' points
    structure: Structure = eqx.field(static=True)

    def gathering(self) -> Callable[[list[Message]], dict[int, Message]]:
        """A function from messages to beliefs. A factor of one variable needs no message, and is added once."""

        def adding(all_edges: list[Edges]) -> Callable[[dict[int, Message], list[Message]], dict[int, Message]]:
            sums = [summing(edges.ids, len(self.structure.members[edges.dim])) for edges in all_edges]

            def add(beliefs: dict[int, Message], messages: list[Message]) -> dict[int, Message]:
                for edges, total, message in zip(all_edges, sums, messages, strict=True):
                    beliefs = beliefs | {
                        edges.dim: jax.tree.map(lambda x, y, f=total: x + f(y), beliefs[edges.dim], message)
                    }
                return beliefs

            return add

        unary = edges_of(self.structure, unary=True)
        own = [
            Message(self.forms[edges.group].gradient[None], self.forms[edges.group].precision[None]) for edges in unary
        ]
        flat = {dim: self.flat((len(ids),), dim) for dim, ids in self.structure.members.items()}
        return partial(adding(edges_of(self.structure)), adding(unary)(flat, own))

    def flat(self, batch: tuple[int, ...], dim: int) -> Message:
        dtype = self.forms[0].scale.dtype
        return Message(jnp.zeros((*batch, dim), dtype), jnp.zeros((*batch, dim, dim), dtype))

    def with_cavities(self, messages: list[Message], beliefs: dict[int, Message]) -> dict[int, Form]:
        """Each group's potentials, times all that their variables hear from other factors."""
        found: dict[int, Form] = {}
        for edges, message in zip(edges_of(self.structure), messages, strict=True):
            dims, belief = self.structure.groups[edges.group].dims, at_edges(edges, beliefs)
            size = lax.stop_gradient(jnp.abs(la.diagonal(belief.precision)) + jnp.abs(la.diagonal(message.precision)))
            cavity, form = jax.tree.map(jnp.subtract, belief, message), found.get(edges.group, self.forms[edges.group])
            pads = [(sum(dims[:slot]), sum(dims[slot + 1 :])) for slot in edges.slots]

            def add(x: Array, parts: Array, pads: list = pads) -> Array:
                padded = (jnp.pad(part, [(0, 0)] + [pad] * (x.ndim - 1)) for part, pad in zip(parts, pads, strict=True))
                return reduce(jnp.add, padded, x)

            found[edges.group] = form._replace(
                gradient=add(form.gradient, cavity.gradient),
                precision=add(form.precision, cavity.precision),
                rounding=form.rounding._replace(size=add(form.rounding.size, size)),
            )
        return found

    def sweep(self, messages: list[Message], beliefs: dict[int, Message]) -> list[Form]:
        """The next messages, with their rounding."""
        whole, sent = self.with_cavities(messages, beliefs), []
        for edges in edges_of(self.structure):
            dims, bare, full = self.structure.groups[edges.group].dims, self.forms[edges.group], whole[edges.group]
            turned = []
            for slot in edges.slots:
                own = np.repeat(np.arange(len(dims)), dims) == slot
                form = full._replace(
                    gradient=jnp.where(own[None], bare.gradient, full.gradient),
                    precision=jnp.where(own[None, None], bare.precision, full.precision),
                    rounding=full.rounding._replace(size=jnp.where(own[None], bare.rounding.size, full.rounding.size)),
                )
                turned.append(blocks.restrict(form, tuple(np.argsort(~own, kind="stable").tolist())))
            forms = jax.tree.map(lambda *x: jnp.stack(x), *turned)
            sent.append(la.memberwise(partial(_send, edges.dim), [forms], [forms.scale.shape]))
        return sent
