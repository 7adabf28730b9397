"""A calibration as a table."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .._core import digits, printable, table

if TYPE_CHECKING:
    from .calibration import Calibration


def _columns(result: "Calibration") -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """What was learned of each sensor, with its errors."""
    learned = ["var", *(name for name in ("bias", "gain") if result._options[name])]
    columns = {name: (getattr(result, name), getattr(result, f"{name}_se")) for name in learned}
    for kind, covariates in (("bias_slope", result.bias_covariates), ("noise_slope", result.noise_covariates)):
        slopes, errors = getattr(result, kind), getattr(result, f"{kind}_se")
        columns |= {f"{kind}[{printable(name)}]": (slopes[..., k], errors[..., k]) for k, name in enumerate(covariates)}
    return columns


def _outliers(result: "Calibration") -> np.ndarray:
    """How many each sensor has."""
    flags, found = result.outliers.sum(0) if result._row_items is None else result.outliers, np.zeros_like(result.count)
    np.add.at(found, result._row_sensors, flags)
    return found


def _cells(value: Any, error: Any, held: str) -> list[str]:
    if np.isnan(value):
        return ["", ""]
    return [digits(value, error), "at zero" if np.isnan(error) else f"{error:.2g}" if error else held]


def summary(result: "Calibration") -> str:
    columns, counts = _columns(result), {"readings": result.count}
    counts |= {"outliers": _outliers(result)} if result._options["robust"] else {}
    rows = [["sensor", *counts, *(title for name in columns for title in (name, "s.e."))]]
    for index in np.ndindex(result.var.shape):
        row = [printable(result.sensors[index[0]]) + "".join(f"[{k}]" for k in index[1:])]
        row += [str(count[index]) for count in counts.values()]
        for name, (values, errors) in columns.items():
            known = result._given_var[index] and name.startswith(("var", "noise"))
            row += _cells(values[index], errors[index], "known" if known else "reference")
        rows.append(row)
    lines = table(rows)
    if result.shared:
        rows = [["shared by", "var", "s.e."]]
        for index in np.ndindex(result.shared_var.shape):
            label = ", ".join(map(printable, result.shared[index[0]])) + "".join(f" [{k}]" for k in index[1:])
            rows.append([label, *_cells(result.shared_var[index], result.shared_var_se[index], "")])
        lines += table(rows)
    for name, centres in (("bias", result.bias_covariates), ("var", result.noise_covariates)):
        if centres:
            lines.append(f"{name} is at " + ", ".join(f"{printable(k)} = {x:.6g}" for k, x in centres.items()))
    state = "converged" if result.converged else "not converged"
    lines.append(
        f"{len(result.items)} items, log evidence {result.log_evidence:.2f}, {state} after {result.steps} steps"
    )
    return "\n".join(lines + [f"Note: {note}" for note in result.notes])


def frame(result: "Calibration") -> Any:
    import pandas as pd  # only those who ask for a DataFrame need it

    found = {"count": result.count, "outliers": _outliers(result), "at_zero": result.at_zero}
    always = {name: (getattr(result, name), getattr(result, f"{name}_se")) for name in ("var", "bias", "gain")}
    for name, (values, errors) in (always | _columns(result)).items():
        kind, bracket, covariate = name.partition("[")
        found |= {name: values, f"{kind}_se{bracket}{covariate}": errors}
    index = pd.Index(result.sensors, name="sensor", tupleize_cols=False)
    if result.var.ndim > 1:
        coordinates = result.coordinates or range(result.var.shape[1])
        index = pd.MultiIndex.from_product([index, coordinates], names=["sensor", "coordinate"])
    return pd.DataFrame({name: values.ravel() for name, values in found.items()}, index)
