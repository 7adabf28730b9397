"""Index tables for an elimination: where each front lies in one buffer, and what is added where.

Each class of fronts is a stage, padded to one shape. It runs as a loop over tasks, and a task is a batch of fronts
that do not depend on one another. So the code grows with the number of classes, not with the graph.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from .ordering import Front, fronts_of
from .structure import Structure

_TASK_ENTRIES = 2**18  # at most, so that a task stays in the cache
_TASK_OVERHEAD = 5000  # entries that take as long as one turn of the loop
_COPIES = 3  # of the buffer: the fronts, their factors with the tables, and their covariances
_SHORT_SUM = 8  # terms that round no worse than the entry that they make


class Place(NamedTuple):
    """Square blocks in the buffer. Entry (i, j) of one is at rows[i] + columns[j]."""

    rows: np.ndarray
    columns: np.ndarray


class Stage(NamedTuple):
    """Arrays are (tasks, fronts, ...). Padding is the coordinate after the last, and adds zeros."""

    starts: np.ndarray  # of each task in the buffer
    pivots: np.ndarray  # coordinates
    border: np.ndarray
    update: Place  # of the border in the parent


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    entries: int
    stages: list[Stage]
    factors: list[Place]  # for each group
    variables: dict[int, Place]  # for each dimension
    crowding: np.ndarray  # (2, N): how many times over a coordinate's running sums round, in borders and as a pivot


def _table(structure: Structure, lists: list[list[int]]) -> np.ndarray:
    """The coordinates of each list's variables, as padded rows."""
    variables = np.fromiter(chain.from_iterable(lists), int)
    dims = structure.dims[variables]
    row = np.repeat(np.repeat(np.arange(len(lists)), [len(part) for part in lists]), dims)
    running = np.arange(len(row))
    column = running - np.searchsorted(row, row)
    table = np.full((len(lists), column.max(initial=0) + 1), structure.size, np.int32)
    table[row, column] = running + np.repeat(structure.offsets[variables] - (np.cumsum(dims) - dims), dims)
    return table


def _tasks(levels: np.ndarray, entries: int) -> np.ndarray:
    """Deal fronts into tasks of one level each, of the batch size that wastes least. Padding is −1."""
    counts = np.bincount(levels)
    sizes = np.unique(np.geomspace(1, max(1, min(counts.max(), _TASK_ENTRIES // entries)), 40).round().astype(int))
    size = min(sizes, key=lambda size: (-(-counts // size)).sum() * (size * entries + _TASK_OVERHEAD))
    by_level = np.split(np.argsort(levels, kind="stable"), np.cumsum(counts)[:-1])
    return np.concatenate([np.pad(x, (0, -len(x) % size), constant_values=-1) for x in by_level]).reshape(-1, size)


def _levels(fronts: list[Front]) -> np.ndarray:
    levels = [0] * len(fronts)
    for i, front in enumerate(fronts):
        if front.parent >= 0 and fronts[front.parent].size_class == front.size_class:
            levels[front.parent] = max(levels[front.parent], levels[i] + 1)
    return np.array(levels)


@lru_cache(maxsize=8)
def plan_of(structure: Structure, itemsize: int, max_bytes: int) -> Plan:
    most, size = min(max_bytes // (_COPIES * itemsize), 2**31 - 1), structure.size

    def require_room(entries: int) -> None:
        if entries > most:
            raise ValueError(
                f"solve refused: eliminating this graph fills in more than {most * _COPIES * itemsize:,} bytes of "
                "memory. Use propagate, which needs no fill, or raise max_bytes."
            )

    fronts = fronts_of(structure, require_room)
    levels, (parents, classes) = _levels(fronts), np.array([front[2:] for front in fronts]).T
    # The extra front at the end stands for padding and for a root's parent.
    base, stride, home = np.zeros(len(fronts) + 1, int), np.zeros(len(fronts) + 1, int), np.zeros(size + 1, int)
    entries, layouts, keys, positions = 0, [], [], []
    for size_class in np.unique(classes):
        own = np.flatnonzero(classes == size_class)
        pivots, border = (_table(structure, [fronts[i][part] for i in own] + [[]]) for part in (0, 1))  # pyright: ignore[reportArgumentType]
        both = np.hstack([pivots, border])
        width, tasks = both.shape[1], _tasks(levels[own], both.shape[1] ** 2)
        ids = np.append(own, -1)
        starts = entries + width**2 * np.arange(tasks.size).reshape(tasks.shape)
        base[ids[tasks]], stride[own], home[pivots], entries = (
            starts,
            width,
            ids[:, None],
            entries + tasks.size * width**2,
        )
        require_room(entries)
        row, column = np.nonzero(both < size)
        keys.append(own[row] * size + both[row, column])
        positions.append(column)
        layouts.append(
            (starts[:, 0].astype(np.int32), pivots[tasks], border[tasks], np.append(parents[own], -1)[tasks])
        )
    base[-1], by_key = 0, np.argsort(keys := np.concatenate(keys))
    keys, positions, added = keys[by_key], np.concatenate(positions)[by_key], np.zeros(len(keys), int)

    def place(front: np.ndarray, coordinates: np.ndarray) -> Place:
        real = coordinates < size
        found = np.searchsorted(keys, (front[..., None] * size + coordinates)[real])
        added[:] += np.bincount(found, minlength=len(keys))
        columns = np.zeros_like(coordinates)
        columns[real] = positions[found]
        return Place((base[front][..., None] + stride[front][..., None] * columns).astype(np.int32), columns)

    def first_front(coordinates: np.ndarray) -> Place:
        return place(home[coordinates].min(-1), coordinates)

    stages = [Stage(starts, pivots, border, place(above, border)) for starts, pivots, border, above in layouts]
    factors, crowding = [first_front(group.coordinates) for group in structure.groups], np.ones((2, size))
    np.maximum.at(crowding, ((home[keys % size] == keys // size).astype(int), keys % size), added / _SHORT_SUM)
    variables = {dim: first_front(structure.coordinates(ids, dim)) for dim, ids in structure.members.items()}
    return Plan(entries, stages, factors, variables, crowding)
