"""Beliefs on disk: a NumPy .npz of plain arrays with a JSON description, and no pickle.

The format is described in docs/beliefs.md. It does not follow the leaves, so those are free to change.
"""

import datetime
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import _kernels as la
from .._core import is_traced
from . import stored as storage
from .affine import Linear
from .dirac import Dirac, Point
from .form import Form
from .gaussian import Gaussian
from .linear import LinearGaussian
from .mixture import Mixture, WeightedSum
from .noise import Noise
from .rounding import Rounding
from .samples import Particles, Samples

VERSION = 1

_KINDS = {"Dirac": (Dirac, Point), "Samples": (Samples, Particles), "Mixture": (Mixture, WeightedSum)}
_SEQUENCES = {"list": list, "tuple": tuple}


_SAVEABLE: dict[str, type] = {}


def saveable[T: type](kind: T) -> T:
    """Let `save` write a dataclass of a later layer, field by field. Its name and theirs become part of the format."""
    _SAVEABLE[kind.__name__] = kind
    return kind


def save(path: str | os.PathLike, value: Any) -> None:
    """Write beliefs, linear models and calibrations to `path`, with all their digits. Later releases can `load` it.

    `value` is one of them, or lists, tuples and dicts of them, which may also hold arrays, numbers, strings and None.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jg.save(f"{folder}/tracks.npz", {"car": jg.measurement(3.0, std=2.0)})
    ...     jg.load(f"{folder}/tracks.npz")
    {'car': Gaussian(mean=[3], std=[2], log_evidence=...)}
    """
    arrays: dict[str, Any] = {}
    description = json.dumps({"format": "jaxgauss", "version": VERSION, "value": _describe(value, arrays)})
    contents = io.BytesIO()  # so that a failure leaves an older file as it was
    np.savez(contents, allow_pickle=False, description=np.array(description), **arrays)
    Path(path).write_bytes(contents.getbuffer())


def load(path: str | os.PathLike) -> Any:
    """What `save` wrote to `path`. Arrays beside the beliefs come back as NumPy arrays.

    Beliefs that answered in float64 answer in float32 while x64 is off, and lose no digit inside.
    """
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            description = json.loads(arrays["description"].item())
            if description["version"] <= VERSION:
                return _rebuild(description["value"], arrays)
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)!r} was not written by jaxgauss.save, or is damaged: {error}") from error
    raise ValueError(
        f"the file has version {description['version']}, and this release reads up to {VERSION}. Upgrade jaxgauss."
    )


def _describe(value: Any, arrays: dict[str, Any]) -> Any:
    """A JSON value. Arrays go into `arrays`, and are named by their keys there."""

    def fields(parts: dict[str, Any]) -> dict[str, Any]:
        return {name: _describe(part, arrays) for name, part in parts.items()}

    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _SAVEABLE.values():
        return {"kind": type(value).__name__, "fields": fields(vars(value))}
    if isinstance(value, datetime.date):  # pandas' Timestamp too
        return {"kind": "datetime" if isinstance(value, datetime.datetime) else "date", "text": value.isoformat()}
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        return {"kind": "labels", "items": [_describe(item, arrays) for item in value]}
    if isinstance(value, np.ndarray | np.generic | jax.Array) and not np.ma.isMaskedArray(value):
        if is_traced(value):
            raise TypeError(
                "save runs on the host. Return the beliefs from jit, vmap or grad, and save them afterwards."
            )
        array = np.asarray(value)
        arrays[key := str(len(arrays))] = array.astype(np.float32) if array.dtype == jax.numpy.bfloat16 else array
        return {"kind": "scalar" if isinstance(value, np.generic) else "array", "key": key}
    if type(value) in _SEQUENCES.values():
        return {"kind": type(value).__name__, "items": [_describe(item, arrays) for item in value]}
    if type(value) is dict:
        return {"kind": "dict", "items": [[_describe(part, arrays) for part in item] for item in value.items()]}
    if isinstance(value, Gaussian | storage.Stored):
        stored = value._stored if isinstance(value, Gaussian) else value
        form = _whole(stored) if la.has_float64() else storage.unpack(stored)
        parts = form._asdict() | {"rounding": fields(form.rounding._asdict()), "fault": stored.fault}
        return {"kind": "Gaussian", "rounding": parts.pop("rounding"), **fields(parts)}
    if isinstance(value, LinearGaussian):
        noise, dtype = value._parts.noise, None if value._dtype is None else value._dtype.name
        parts = value._parts._asdict() | {
            "noise": noise and noise.value,
            "noise_kind": noise and noise.kind,
            "dtype": dtype,
        }
        return {"kind": "LinearGaussian", **fields(parts)}
    if isinstance(value, Dirac | Samples | Mixture):
        return {"kind": type(value).__name__, **fields(value._stored._asdict())}
    raise TypeError(
        "save takes beliefs, linear models, calibrations, arrays, numbers, strings and dates, and plain lists, tuples "
        f"and dicts of them; got {type(value).__name__}. From a result, save the beliefs and arrays that you need."
    )


@la.compiled_wide()
def _whole(stored: storage.Stored) -> Form:
    with la.working_precision(np.float64):
        return la.wide(lambda stored: storage.load(stored, np.float64), stored)


@la.compiled_wide()
def _split(form: Form) -> storage.Stored:
    return la.wide(lambda form: storage.store(form, form.fault.dtype), form)


def _rebuild(node: Any, arrays: Any) -> Any:
    if not isinstance(node, dict):
        return node
    kind = node["kind"]
    if kind in ("array", "scalar"):
        return arrays[node["key"]] if kind == "array" else arrays[node["key"]][()]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_rebuild(item, arrays) for item in node["items"])
    if kind == "labels":
        return np.fromiter((_rebuild(item, arrays) for item in node["items"]), object)
    if kind in ("date", "datetime"):
        return getattr(datetime, kind).fromisoformat(node["text"])
    if kind in _SAVEABLE:
        return _SAVEABLE[kind](**{name: _rebuild(part, arrays) for name, part in node["fields"].items()})
    if kind == "dict":
        return {_rebuild(key, arrays): _rebuild(item, arrays) for key, item in node["items"]}

    def leaves(names: Any, node: Any = node) -> list:
        return [_leaf(name, _rebuild(node[name], arrays)) for name in names]

    if kind == "Gaussian":
        *parts, fault = leaves(name for name in Form._fields if name != "rounding")
        return Gaussian._of(_split(Form(*parts, Rounding(*leaves(Rounding._fields, node["rounding"])), fault)))  # pyright: ignore[reportCallIssue]
    if kind == "LinearGaussian":
        *mean, noise = leaves(Linear._fields)
        dtype = node["dtype"] and jax.dtypes.canonicalize_dtype(node["dtype"])
        return LinearGaussian._of(dtype, *mean, None if noise is None else Noise(noise, node["noise_kind"]))
    belief, parts = _KINDS[kind]
    return belief._of(parts(*leaves(parts._fields)))


def _leaf(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return getattr(value, "_stored", value)
    narrow = name == "fault" or not la.has_float64()
    return la.on_device(value.astype(jax.dtypes.canonicalize_dtype(value.dtype)) if narrow else value)
