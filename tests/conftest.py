"""Tests run in float64 unless they take the `dtype` fixture, and with strict dtype and rank promotion."""

import gc
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or two workers' threads spin against each other

import jax
import numpy as np
import pytest

import jaxgauss as jg


@pytest.fixture(autouse=True)
def _strict_jax(request):
    x64 = "dtype" not in request.fixturenames or request.getfixturevalue("dtype") == np.float64
    strict = not request.node.get_closest_marker("as_a_user")
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("raise" if strict else "allow"),
        jax.numpy_dtype_promotion("strict" if strict else "standard"),
    ):
        yield


@pytest.fixture(params=[np.float32, pytest.param(np.float64, marks=pytest.mark.slow)], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(params=["float64", "float32"], ids=lambda name: f"{name} inside")
def working(request, dtype):
    """The working precision of a float32 program."""
    if dtype == np.float64 and request.param == "float32":
        pytest.skip("float64 data is always computed in float64")
    with jg.working_precision(request.param):
        yield np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _compiler_effort(request):
    """Compiling is most of the suite's time, so only modules about rounding get XLA's usual optimisation."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("optimised"))


@pytest.fixture(autouse=True, scope="session")
def _compile_once(tmp_path_factory):
    """Modules and workers share what they compile, and trace with less overhead."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.getbasetemp().parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)  # tracing makes many small objects
