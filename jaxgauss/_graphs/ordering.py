"""The order of elimination, and the tree of dense fronts that it gives.

A front eliminates a few variables, its pivots, and leaves a dense update on its border: the later variables that
they touch. Fronts are sorted into classes by size, and a front's class is never above its parent's.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pymetis
from scipy import sparse

from .structure import Structure

_CLASS_RATIO = 1.6
_WORTH_A_CLASS = 400_000  # entries of padding that take less time than compiling one more class


class Front(NamedTuple):
    pivots: list[int]
    border: list[int]
    parent: int  # −1 for a root; children come before their parents
    size_class: int


def _later_neighbours(structure: Structure) -> tuple[np.ndarray, Any]:
    """The order, by nested dissection, and in that numbering each variable's later neighbours."""
    links = structure.incidence()
    upper = sparse.triu(links.T @ links, 1, "csr")
    both, order = (upper + upper.T).tocsr(), np.arange(len(structure.dims))
    if both.nnz:
        adjacency = pymetis.CSRAdjacency(*(x.astype(pymetis.zero_copy_dtype()) for x in (both.indptr, both.indices)))
        order = np.asarray(pymetis.nested_dissection(adjacency)[0])
    return order, sparse.triu(both[order][:, order], 1, "csr")


def _borders(later: Any) -> Iterator[tuple[int, set[int], int]]:
    """Each variable with its border and its parent. The set is then used for the parent."""
    starts, neighbours = later.indptr.tolist(), later.indices.tolist()
    inherited: dict[int, set[int]] = {}
    for v in range(len(starts) - 1):
        border = inherited.pop(v, set())
        border.discard(v)
        border.update(neighbours[starts[v] : starts[v + 1]])
        parent = min(border, default=-1)
        yield v, border, parent
        small, large = sorted((inherited.get(parent, set()), border), key=len)
        large |= small
        inherited[parent] = large


def _classes(sizes: np.ndarray, dims: np.ndarray) -> tuple[list[int], list[int], list[int]]:
    """Each variable's class, and each class's room for pivots and its entries for one front."""
    rungs = np.unique(np.ceil(np.log(sizes) / np.log(_CLASS_RATIO)), return_inverse=True)[1]
    classes, rooms, costs = np.empty_like(rungs), [], []
    for rung in range(rungs.max(), -1, -1):
        own = rungs == rung
        largest, dim = int(sizes[own].max()), int(dims[own].max())
        if not rooms or dim > rooms[-1] or dims[own].sum() * costs[-1] / rooms[-1] > _WORTH_A_CLASS:
            rooms.append(dim * max(1, round(np.clip(largest / 2, 8, 96) / dim)))
            costs.append((rooms[-1] + largest) ** 2)
        classes[own] = len(rooms) - 1
    return (len(rooms) - 1 - classes).tolist(), rooms[::-1], costs[::-1]


def fronts_of(structure: Structure, require_room: Callable[[int], None]) -> list[Front]:
    """`require_room(entries)` raises if that many are too many. It hears of the fill as soon as that is known."""
    order, later = _later_neighbours(structure)
    dims, alike = structure.dims[order].tolist(), len(structure.members) == 1
    parents, sizes, fill = [], list(dims), 0
    for v, border, parent in _borders(later):
        width = dims[v] + (dims[v] * len(border) if alike else sum(map(dims.__getitem__, border)))
        fill, sizes[v] = fill + 4 * width * dims[v], max(sizes[v], width)
        require_room(max(fill, width * width))
        parents.append(parent)
        if parent >= 0:
            sizes[parent] = max(sizes[parent], sizes[v])
    classes, rooms, costs = _classes(np.array(sizes), structure.dims[order])

    # From the leaves up, a variable takes in its children's open fronts while there is room, smallest first.
    closed: list[tuple[list[int], int, int]] = []  # pivots, the variable above them, and the class
    waiting: dict[int, list[tuple[int, int, list[int]]]] = {}
    for v, parent in enumerate(parents):
        own, room = classes[v], rooms[classes[v]]
        weights, bins = [dims[v]], [[v]]
        for weight, size_class, pivots in sorted(waiting.pop(v, ()), key=lambda child: child[0]):
            fits = weights[-1] + weight <= room
            if fits and weight * costs[own] <= room * costs[size_class]:
                weights[-1] += weight
                bins[-1] += pivots
            elif size_class == own:  # siblings that do not fit share a front
                weights.append(weight)
                bins.append(pivots)
            else:
                closed.append((pivots, v, size_class))
        closed += [(pivots, v, own) for pivots in bins[1:]]
        if parent < 0:
            closed.append((bins[0], -1, own))
        else:
            waiting.setdefault(parent, []).append((weights[0], own, bins[0]))

    owner = {v: i for i, (pivots, _, _) in enumerate(closed) for v in pivots} | {-1: -1}
    borders: list[set[int]] = [set() for _ in closed]
    for v, border, parent in _borders(later):
        if owner[parent] != owner[v]:
            borders[owner[v]] |= border
    names = order.tolist()
    return [
        Front([names[v] for v in pivots], [names[v] for v in sorted(border)], owner[above], size_class)
        for (pivots, above, size_class), border in zip(closed, borders, strict=True)
    ]
