"""The result of `calibrate`, and its use on new readings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._beliefs import Form, Gaussian, LinearGaussian, Noise, Scalars, Vectors, apply, normal, rescale, saveable, wrap
from .._core import BeliefError, Checkable, Data, Inputs, flag
from . import report
from .covariates import Scales, in_order, read_covariates
from .diagnostics import diagnose
from .estimating import Learned
from .faults import CalibrationFault
from .fusing import Fleet, Screened, Sensors, screen
from .identify import names
from .readings import Column, Readings, read
from .system import squared

PerSensor = Float[np.ndarray, "sensors *dim"]
Slopes = Float[np.ndarray, "sensors *dim covariates"]

_WITH_ERRORS = ("var", "bias", "gain", "bias_slope", "noise_slope", "shared_var")


class _Items(NamedTuple):
    mean: Float[np.ndarray, "items *dim"]  # NaN where nothing is known
    var: Float[np.ndarray, "items *dim"]
    log_evidence: Float[np.ndarray, "items *dim"]


@saveable
class Calibration(Checkable):
    """What `calibrate` learned. Print it for a table.

    Estimates are float64 NumPy arrays in the order of `sensors`: (sensors,) for scalar readings, and (sensors, dim) for
    vectors, with NaN for a coordinate that a sensor does not read. Slopes have a further axis for the covariates, and
    `shared_var` follows the groups in `shared`. Each has a standard error, as in `var_se`, which holds for heavy tails.
    Where `at_zero`, the variance is exactly 0 and its standard error is NaN.
    """

    sensors: list
    items: np.ndarray
    coordinates: list | None  # the labels of a vector reading's entries, if it had any
    reference: Any
    shared: list[tuple]
    count: Int[np.ndarray, "sensors *dim"]
    var: PerSensor
    var_se: PerSensor
    bias: PerSensor
    bias_se: PerSensor
    gain: PerSensor
    gain_se: PerSensor
    bias_slope: Slopes
    bias_slope_se: Slopes
    noise_slope: Slopes
    noise_slope_se: Slopes
    shared_var: Float[np.ndarray, "groups *dim"]
    shared_var_se: Float[np.ndarray, "groups *dim"]
    prior_mean: Float[np.ndarray, "*dim"] | None  # of the items, with gain=True
    prior_var: Float[np.ndarray, "*dim"] | None
    prior_slope: Float[np.ndarray, "*dim covariates"] | None
    outlier_rate: PerSensor
    residuals: np.ndarray  # these two are shaped like the readings
    outliers: np.ndarray
    log_evidence: float
    converged: bool
    steps: int
    _row_sensors: Int[np.ndarray, " n"]  # the sensor of each column of a wide table, or of each row of a long one
    _row_items: Int[np.ndarray, " n"] | None
    _given_var: Bool[np.ndarray, "sensors *dim"]
    _members: Bool[np.ndarray, "sensors groups"]
    _of_bias: dict[str, Any]  # the fields of `Scales`
    _of_noise: dict[str, Any]
    _by_item: dict[str, np.ndarray]  # those of `_Items`
    _options: dict[str, bool]
    _remarks: list[str]

    @staticmethod
    def _of(
        table: Readings,
        covariates: list[np.ndarray],
        learned: list[Learned],
        reference: int,
        known: np.ndarray,
        groups: list[tuple],
        members: np.ndarray,
        scales: list[Scales],
        options: dict[str, Any],
    ) -> "Calibration":
        def stacked(parts: Any, axis: int = 1) -> Any:
            return parts[0][()] if table.scalar else np.stack(parts, axis)

        sensors, errors = (Sensors(*zip(*part, strict=True)) for part in zip(*(x[:2] for x in learned), strict=True))
        residuals, outliers = np.full(table.values.shape, np.nan), np.zeros(table.values.shape, bool)
        items, remarks = [], []
        for k, own in enumerate(learned):
            column, rows = table.column(k, *covariates)
            fleet = Fleet(own.sensors, members, scales[0], scales[1], own.outlier_rate)
            screened = screen(fleet, column, wary=not options["robust"])
            residuals[rows, k], outliers[rows, k] = screened[:2]
            items.append(_fused(fleet, column, len(table.items), screened if options["robust"] else None))
            remarks += diagnose(table.sensors, fleet, column, screened, options["robust"], table.where(k))
        prior: Any = {
            name: stacked(getattr(sensors, name), 0) if options["gain"] else None for name in Sensors._fields[6:]
        }
        return Calibration(
            sensors=table.sensors,
            items=table.items,
            coordinates=table.coordinates,
            reference=table.sensors[reference],
            shared=groups,
            count=stacked(table.counts.T),
            **{name: stacked(getattr(sensors, name)) for name in _WITH_ERRORS},
            **{f"{name}_se": stacked(getattr(errors, name)) for name in _WITH_ERRORS},
            **prior,
            outlier_rate=stacked([own.outlier_rate for own in learned]),
            residuals=table.like_given(residuals, np.nan),
            outliers=table.like_given(outliers, False),
            log_evidence=sum(own.log_evidence for own in learned),
            converged=all(own.converged for own in learned),
            steps=max(own.steps for own in learned),
            _row_sensors=table.given_sensors,
            _row_items=table.given_items,
            _given_var=stacked(~np.isnan(known.T)),
            _members=members,
            _of_bias=scales[0]._asdict(),
            _of_noise=scales[1]._asdict(),
            _by_item=_Items(*(np.stack(part, 1) for part in zip(*items, strict=True)))._asdict(),
            _options={name: bool(value) for name, value in options.items()},
            _remarks=remarks,
        )

    @property
    def at_zero(self) -> Bool[np.ndarray, "sensors *dim"]:
        """Where the best variance is zero."""
        return self.var == 0

    @property
    def bias_covariates(self) -> dict[Any, float]:
        """The names of the bias's covariates, each with the value at which a sensor has its `bias`."""
        return dict(zip(self._of_bias["names"], self._of_bias["centre"].tolist(), strict=True))

    @property
    def noise_covariates(self) -> dict[Any, float]:
        """The names of the noise's covariates, each with the value at which a sensor has its `var`."""
        return dict(zip(self._of_noise["names"], self._of_noise["centre"].tolist(), strict=True))

    @property
    def _warnings(self) -> list[str]:
        notes = []
        if not self.converged:
            notes.append(
                f"calibrate did not converge in {self.steps} steps. Raise max_steps; if that does not help, "
                "the readings barely determine some parameter, and pool=True may."
            )
        if self.at_zero.any():
            zero = self.at_zero.reshape(len(self.sensors), -1).any(1)
            gains = "" if self._options["gain"] else " gains that differ (try gain=True);"
            rounded = " readings rounded more coarsely than their noise (try robust=False);" * self._options["robust"]
            notes.append(
                f"the best variance of {names(self.sensors, zero)} is zero, which no real sensor has. Likely causes: "
                f"errors that are correlated between sensors (try shared=), or copied readings;{gains}{rounded} or "
                "too few readings to resolve it (try pool=True or known_var=). The other variances absorb the misfit."
            )
        return notes

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the estimates, each with the option that deals with it."""
        return self._warnings + self._remarks

    @property
    def fused(self) -> Gaussian:
        """A belief for each of `items`, in the reference sensor's units and JAX's default dtype.

        Each carries its item's evidence, and treats the estimates as exact. An item with no reading is flat, or
        has the learned prior. An item read by a sensor `at_zero` is a refused member.
        """
        self._require_converged()
        return _beliefs(_Items(**self._by_item))

    def fuse(
        self,
        readings: Data,
        *,
        sensor: Data = None,
        item: Data = None,
        bias_covariates: Data = None,
        noise_covariates: Data = None,
    ) -> Gaussian:
        """As `fused`, for new readings by any of the same sensors. It runs on the host; under `jit`, use `model`.

        The arguments are as for `calibrate`. Sensors and covariates are matched by label, and by position if they have
        none. The beliefs follow a wide table's rows, or a long one's item labels in sorted order.

        >>> rng = np.random.default_rng(0)
        >>> z = rng.normal(size=(5000, 1)) + [0.0, 1.0, -1.0] + rng.normal(size=(5000, 3))
        >>> print(jg.calibrate(z, sensor=["a", "b", "c"]).fuse({"c": [4.0, 9.0]}).mean.round(0).ravel())
        [ 5. 10.]
        """
        self._require_converged()
        table = read(readings, sensor, item, self.sensors, self.coordinates)
        if table.values.shape[1] != (dim := self.var[0].size):
            raise ValueError(
                f"the readings must have {dim} coordinates, as the calibration has, got {table.values.shape[1]}."
            )
        if (unread := (table.counts > 0) & (self.count.reshape(-1, dim) == 0)).any():
            k = int(unread.any(0).argmax())
            raise ValueError(f"the calibration knows nothing of {names(self.sensors, unread[:, k])}{table.where(k)}.")
        given = (
            ("bias_covariates", bias_covariates, self._of_bias),
            ("noise_covariates", noise_covariates, self._of_noise),
        )
        covariates = [read_covariates(name, x, table, own["names"])[1] - own["centre"] for name, x, own in given]
        items = []
        for k in range(dim):
            fleet, column = self._fleet(k), table.column(k, *covariates)[0]
            items.append(
                _fused(fleet, column, len(table.items), screen(fleet, column) if self._options["robust"] else None)
            )
        return _beliefs(_Items(*(np.stack(part, 1) for part in zip(*items, strict=True))))

    def model(self, bias_covariates: Data = None, noise_covariates: Data = None) -> LinearGaussian:
        """All the sensors as one linear model of an item, for `likelihood`, `update` and chains, under `jit` too.

        Its reading is a row of the wide table, in the order of `sensors`, flattened if the readings are vectors. The
        covariates are a DataFrame or dict of named ones, or an array (..., covariates) in the calibration's order, with
        times in days since 1970. Where it learned from each reading's own, they are (..., sensors, covariates). They
        may be traced. It has no prior and drops no outlier.
        """
        self._require_converged()
        if self.at_zero.any():
            raise BeliefError(f"model refused: {self._warnings[-1]}")
        count, dim = len(self.sensors), self.var[0].size
        bias = self._shifted("bias_covariates", bias_covariates, self._of_bias, self.bias_slope)
        noise = self._shifted("noise_covariates", noise_covariates, self._of_noise, self.noise_slope)
        matrix = (np.nan_to_num(self.gain).reshape(count, dim, 1) * np.eye(dim)).reshape(-1, dim)
        offset = np.nan_to_num(self.bias).ravel() + bias
        var = np.nan_to_num(self.var, nan=1).ravel() * (jnp if isinstance(noise, jax.Array) else np).exp(noise)
        if not self.shared:
            return LinearGaussian(matrix, offset, var=var)
        stds = np.sqrt(np.nan_to_num(self.shared_var)).reshape(-1, dim)
        shares = (matrix.reshape(count, dim, 1, dim) * self._members[:, None, :, None] * stds).reshape(count * dim, -1)
        return LinearGaussian(matrix, offset, cov=shares @ shares.T + var[..., None] * np.eye(count * dim))

    def _shifted(self, argument: str, given: Data, scales: dict[str, Any], slopes: np.ndarray) -> Any:
        """The slopes times the covariates, for each entry of a row."""
        count, size = len(self.sensors), len(scales["names"])
        if given is None and not size:
            return np.zeros(self.var.size)
        tail = (count, size) if scales["within"].any() else (size,)
        given = np.zeros(()) if given is None else in_order(argument, given, scales["names"])
        values = Inputs(np.dtype(float), **{argument: given}).exact(argument)
        if values.shape[-len(tail) :] != tail:
            raise ValueError(f"{argument} must end in the shape {tail}, for {scales['names']}; got {values.shape}.")
        values = values[..., None, :] if len(tail) == 2 else values[..., None, None, :]
        slopes, centre = np.nan_to_num(slopes).reshape(count, -1, size), scales["centre"]
        shift = (
            (values - centre.reshape((1,) * (values.ndim - 1) + (size,))) * slopes[(None,) * (values.ndim - 3)]
        ).sum(-1)
        return shift.reshape(*shift.shape[:-2], -1)

    def _fleet(self, k: int) -> Fleet:
        def own(x: np.ndarray, axis: int = 1) -> np.ndarray:
            return x if self.var.ndim == 1 else np.take(x, k, axis)

        prior = self.prior_mean, self.prior_var, self.prior_slope
        flat = np.zeros(()), np.array(np.inf), np.zeros(self.bias_slope.shape[-1])
        prior = [fallback if x is None else own(x, 0) for x, fallback in zip(prior, flat, strict=True)]
        sensors = Sensors(*(own(getattr(self, name)) for name in _WITH_ERRORS), *prior)
        return Fleet(sensors, self._members, Scales(**self._of_bias), Scales(**self._of_noise), own(self.outlier_rate))

    def summary(self) -> str:
        """A table of the estimates and their standard errors, and the notes."""
        return report.summary(self)

    def to_frame(self) -> Any:
        """The estimates and their standard errors as a pandas DataFrame, with a row for each sensor and coordinate."""
        return report.frame(self)

    def __repr__(self) -> str:
        return self.summary()

    def _require_converged(self) -> None:
        if not self._options["allow_unconverged"]:
            self._check(False)

    def _check(self, proper: bool) -> None:
        if not self.converged:
            raise BeliefError(f"{self.notes[0]} To use its beliefs anyway, pass allow_unconverged=True.")


def _fused(fleet: Fleet, column: Column, count: int, screened: Screened | None) -> _Items:
    """One coordinate of `count` items. Those with no reading have the prior, over all that the covariates may be."""
    s, widening = fleet.sensors, 1.0
    mean = np.full(count, s.prior_mean + s.prior_slope @ fleet.of_bias.mean if s.prior_var < np.inf else np.nan)
    items = _Items(mean, np.full(count, s.prior_var + s.prior_slope**2 @ fleet.of_bias.std**2), np.zeros(count))
    if screened is not None:
        kept = np.flatnonzero(screened.widening < np.inf)
        column, widening = column.take(kept), screened.widening[kept]
    if len(column.values):
        system, posterior = fleet.posterior(column, True, widening)
        read = len(system.items)
        items.mean[system.items], items.log_evidence[system.items] = posterior.mean[:read], posterior.log_evidence
        items.var[system.items] = squared(posterior.root).sum(0)[:read]
        items.var[column.item[s.var[column.sensor] == 0]] = 0
    return items


def _beliefs(items: _Items) -> Gaussian:
    inputs = Inputs(mean=items.mean, var=items.var, log_evidence=items.log_evidence.sum(1))
    moments = {name: Vectors(inputs.exact(name)) for name in ("mean", "var")}
    return wrap(apply(_item, inputs.dtype, **moments, log_evidence=Scalars(inputs.exact("log_evidence"))))


def _item(mean: Array, var: Array, log_evidence: Array) -> Form:
    form = normal(True, mean, Noise(jnp.where(var > 0, var, 1), "var").opened(var.dtype, var.dtype))
    return rescale(form, log_evidence, flag((var == 0).any(), CalibrationFault.ZERO_VARIANCE))
