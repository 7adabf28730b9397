"""Measures one row: compares the answers, then times both sides in turn."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np


@dataclass
class Case:
    """Two functions that give the same answers for `args`. With `jit`, both are compiled first."""

    ours: Callable
    peer: Callable | None
    args: tuple
    jit: bool = True
    expected: object = None  # the answer, where there is no peer
    tolerance: float | None = None  # relative to the largest entry of each answer
    compared: int | None = None  # how many of our answers the peer gives too; all by default


class Row(NamedTuple):
    name: str
    build: Callable[..., Case]  # takes a factor on the batch size
    target: float | None = None  # the peer's time over ours
    default: bool = True  # whether it runs when no row is named


class Side(NamedTuple):
    call: Callable
    answer: object
    first_call: float
    peak_bytes: int


def _prepare(function, case):
    began = time.perf_counter()
    if case.jit:
        function = jax.jit(function).lower(*case.args).compile()
        seconds, memory = time.perf_counter() - began, function.memory_analysis()
        peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        return Side(function, jax.block_until_ready(function(*case.args)), seconds, peak)
    answer = jax.block_until_ready(function(*case.args))
    seconds = time.perf_counter() - began
    tracemalloc.start()
    function(*case.args)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Side(function, answer, seconds, peak)


def median_times(calls, turns=5, seconds_per_turn=0.2):
    """The sides take turns, so that a slow spell of the machine falls on both."""
    times = [[] for _ in calls]
    for _ in range(turns):
        for call, found in zip(calls, times, strict=True):
            deadline = time.perf_counter() + seconds_per_turn
            while (began := time.perf_counter()) < deadline:
                jax.block_until_ready(call())
                found.append(time.perf_counter() - began)
    return [float(np.median(found)) for found in times]


def measure(case):
    sides = [_prepare(function, case) for function in (case.ours, case.peer) if function is not None]
    ours, expected = sides[0], sides[1].answer if case.peer else case.expected
    tolerance = case.tolerance or (1e-9 if jax.config.jax_enable_x64 else 1e-3)
    for got, want in zip(jax.tree.leaves(ours.answer)[: case.compared], jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(), equal_nan=False)
    return {
        "seconds": median_times([partial(side.call, *case.args) for side in sides]),
        "first_call": [side.first_call for side in sides],
        "peak_bytes": ours.peak_bytes,
        "data_bytes": sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves((case.args, ours.answer))),
    }
