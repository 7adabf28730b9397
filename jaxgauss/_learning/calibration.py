"""The result of `calibrate`: estimates, fused beliefs and a summary table."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._beliefs import Form, Gaussian, Noise, Scalars, Vectors, apply, normal, rescale, wrap
from .._core import BeliefError, Checkable, Inputs, flag
from .faults import LearningFault
from .identify import names
from .readings import Readings
from .tables import digits, table

PerSensor = Float[np.ndarray, "sensors *dim"]


class Coordinate(NamedTuple):
    """What was learned about one coordinate of the readings."""

    var: Any
    var_se: Any
    bias: Any
    bias_se: Any
    gain: Any
    gain_se: Any
    count: Any
    prior_mean: Any
    prior_var: Any
    item_mean: Any
    item_var: Any
    item_log_evidence: Any
    converged: Any
    steps: Any


class Calibration(Checkable):
    """What `calibrate` learned. Print it for a table.

    Estimates are float64 NumPy arrays in the order of `sensors`: (sensors,) for scalar readings, and
    (sensors, dim) for vectors. Each has a standard error from the Fisher information, as in `var_se`. Where
    `at_zero`, the variance is exactly 0 and its standard error is NaN; `notes` gives the likely cause.
    """

    sensors: list
    items: np.ndarray
    reference: Any
    count: Int[np.ndarray, "sensors *dim"]
    var: PerSensor
    var_se: PerSensor
    bias: PerSensor
    bias_se: PerSensor
    gain: PerSensor
    gain_se: PerSensor
    prior_mean: Float[np.ndarray, "*dim"] | None  # of the items, with gain=True
    prior_var: Float[np.ndarray, "*dim"] | None
    log_evidence: float
    converged: bool
    steps: int
    _by_item: tuple[np.ndarray, np.ndarray, np.ndarray]
    _learned: tuple[str, ...]
    _allow_unconverged: bool

    def __init__(
        self,
        table: Readings,
        coordinates: list[Coordinate],
        reference: int,
        bias: bool,
        gain: bool,
        allow_unconverged: bool,
    ) -> None:
        stacked = Coordinate(*(np.stack(field, -1) for field in zip(*coordinates, strict=True)))
        found = coordinates[0] if table.scalar else stacked
        self.sensors, self.items, self.reference = table.sensors, table.items, table.sensors[reference]
        self.var, self.var_se, self.bias, self.bias_se, self.gain, self.gain_se, self.count = found[:7]
        self.prior_mean, self.prior_var = (found.prior_mean, found.prior_var) if gain else (None, None)
        self.log_evidence = stacked.item_log_evidence.sum()
        self.converged, self.steps = bool(stacked.converged.all()), int(stacked.steps.max())
        self._by_item = stacked.item_mean, stacked.item_var, stacked.item_log_evidence.sum(-1)
        self._learned = ("var",) + ("bias",) * bias + ("gain",) * gain
        self._allow_unconverged = allow_unconverged

    @property
    def at_zero(self) -> Bool[np.ndarray, "sensors *dim"]:
        """Where the best variance is zero."""
        return self.var == 0

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the estimates. `calibrate` also gives each as a warning."""
        notes = []
        if not self.converged:
            notes.append(
                f"calibrate did not converge in {self.steps} steps. Raise max_steps; if that does not help, "
                "the readings barely determine some parameter."
            )
        if self.at_zero.any():
            zero = self.at_zero.reshape(len(self.sensors), -1).any(1)
            gains = "" if "gain" in self._learned else " gains that differ (try gain=True);"
            notes.append(
                f"the best variance of {names(self.sensors, zero)} is zero, which no real sensor has. Likely "
                f"causes: errors that are correlated between sensors, or copied readings;{gains} or too few "
                "readings to resolve a sensor much better than the rest. The other variances absorb the misfit."
            )
        return notes

    @property
    def fused(self) -> Gaussian:
        """A belief for each of `items`, in the reference sensor's units and JAX's default dtype.

        Each carries its item's evidence, and treats the estimates as exact. An item with no reading is flat, or
        has the learned prior. An item read by a sensor `at_zero` is a refused member.
        """
        if not self._allow_unconverged:
            self._check(False)
        mean, var, log_evidence = self._by_item
        inputs = Inputs(mean=mean, var=var, log_evidence=log_evidence)
        moments = {name: Vectors(inputs.exact(name)) for name in ("mean", "var")}
        return wrap(apply(_item, inputs.dtype, **moments, log_evidence=Scalars(inputs.exact("log_evidence"))))

    def summary(self) -> str:
        """A table of the estimates and their standard errors."""
        header = ["sensor", "readings", *(title for name in self._learned for title in (name, "s.e."))]
        rows = [header]
        for index in np.ndindex(self.var.shape):
            label = self.sensors[index[0]]
            text = str(label) if str(label).isprintable() else repr(label)
            row = [text + "".join(f"[{k}]" for k in index[1:]), str(self.count[index])]
            for name in self._learned:
                value, error = getattr(self, name)[index], getattr(self, f"{name}_se")[index]
                fixed = name != "var" and label == self.reference
                row += [
                    digits(value, error),
                    "reference" if fixed else "at zero" if np.isnan(error) else f"{error:.2g}",
                ]
            rows.append(row)
        lines = table(rows)
        state = "converged" if self.converged else "not converged"
        lines.append(f"{len(self.items)} items, log evidence {self.log_evidence:.2f}, {state} after {self.steps} steps")
        return "\n".join(lines + [f"Note: {note}" for note in self.notes])

    def __repr__(self) -> str:
        return self.summary()

    def _check(self, proper: bool) -> None:
        if not self.converged:
            raise BeliefError(f"{self.notes[0]} To use its beliefs anyway, pass allow_unconverged=True.")


def _item(mean: Array, var: Array, log_evidence: Array) -> Form:
    form = normal(True, mean, Noise(jnp.where(var > 0, var, 1), "var").opened(var.dtype, var.dtype))
    return rescale(form, log_evidence, flag((var == 0).any(), LearningFault.ZERO_VARIANCE))
