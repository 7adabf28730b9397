"""The optional parts of a calibration. All data is simulated."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgauss as jg

VAR = np.array([0.25, 0.5, 1.0, 2.0, 1.5])
BIAS, GAIN = np.array([0, 1.0, -2.0, 0.5, 3.0]), np.array([1, 0.8, 1.3, 1.1, 0.6])
BIAS_SLOPE, NOISE_SLOPE = np.array([0, 0.05, -0.02, 0, 0.01]), np.array([0, 0.01, 0, -0.015, 0])
GROUPS, SHARED = [(1, 2), (2, 3)], np.array([0.8, 0.5])
MEMBERS = np.array([[s in group for group in GROUPS] for s in range(5)])


def field(rng, items, gain=True, gaps=0.1, draw=None):
    """The truth, the readings, and every option but robust and pool."""
    draw, humidity = draw or rng.standard_normal, rng.uniform(20, 100, (items, 1))
    away = humidity - 60
    truth = 20 + 0.05 * away + 3 * rng.normal(size=(items, 1))
    z = (GAIN if gain else 1) * (truth + (draw((items, 2)) * SHARED**0.5) @ MEMBERS.T) + BIAS + BIAS_SLOPE * away
    z += draw((items, 5)) * np.sqrt(VAR * np.exp(NOISE_SLOPE * away))
    options = {"known_var": {0: 0.25}, "shared": GROUPS, "bias_covariates": humidity, "noise_covariates": humidity}
    return truth, np.where(rng.random(z.shape) < gaps, np.nan, z), options | {"gain": gain}


def covered(fused, truth):
    return np.mean(np.abs(fused.mean - truth) < 1.96 * fused.std)


@pytest.mark.parametrize("gain", [True, False])
def test_the_estimates_maximise_a_dense_likelihood(rng, gain):
    _, z, options = field(rng, 250, gain)
    result = jg.calibrate(z, **options)
    away = options["bias_covariates"][:, 0] - result.bias_covariates[0]

    def evidence(x):
        var, bias, gains, of_bias, of_noise = np.c_[[0.25, 0, 1, 0, 0], x[:20].reshape(5, 4)]
        gains, (shared, (mean, prior_var, slope)), total = gains if gain else np.ones(5), np.split(x[20:], [2]), 0
        for row, c in zip(z, away, strict=True):
            cov = np.diag(var * np.exp(of_noise * c)) + np.outer(gains, gains) * ((MEMBERS * shared) @ MEMBERS.T)
            seen, y = ~np.isnan(row), row - bias - of_bias * c - gains * (mean + slope * c) * gain
            view = np.eye(5)[seen] if gain else np.diff(np.eye(5)[seen], axis=0)
            cov = view @ (cov + prior_var * np.outer(gains, gains) * gain) @ view.T
            total += stats.multivariate_normal(cov=cov).logpdf(view @ np.nan_to_num(y)) if len(view) else 0
        return total

    parts = result.var, result.bias, result.gain, result.bias_slope[:, 0], result.noise_slope[:, 0]
    prior = [result.prior_mean, result.prior_var, *result.prior_slope] if gain else [0, 0, 0]
    x = np.r_[np.array(parts)[:, 1:].ravel(), result.shared_var, prior]
    assert_allclose(result.log_evidence, evidence(x), atol=1e-7)
    assert_allclose(result.fused.log_evidence.sum(), result.log_evidence, atol=1e-7)
    assert_allclose(optimize.approx_fprime(x, evidence, 1e-9), 0, atol=0.01)


@pytest.mark.parametrize("tails", ["Gaussian", "Student"])
def test_intervals_cover_every_kind_of_parameter(rng, tails):
    draw, scores = None if tails == "Gaussian" else lambda shape: rng.standard_t(6, shape) * (4 / 6) ** 0.5, {}
    for _ in range(60):
        _, z, options = field(rng, 2000, draw=draw)
        result = jg.calibrate(z, **options)
        away = result.bias_covariates[0] - 60
        truths = {"var": VAR * np.exp(NOISE_SLOPE * away), "bias": BIAS + BIAS_SLOPE * away, "gain": GAIN}
        for name, truth in (
            truths | {"bias_slope": BIAS_SLOPE, "noise_slope": NOISE_SLOPE, "shared_var": SHARED}
        ).items():
            errors = getattr(result, f"{name}_se").ravel()
            scores.setdefault(name, []).extend((getattr(result, name).ravel() - truth)[errors > 0] / errors[errors > 0])
    for name, own in scores.items():
        assert 0.92 <= np.mean(np.abs(own) < 1.96) <= 0.98, name


def test_a_known_reference_makes_two_sensors_enough(rng):
    z = pd.DataFrame(rng.normal(0, 5, (500, 1)) + rng.normal(size=(500, 2)) * [1.5, 0.5], columns=["cheap", "ref"])
    result = jg.calibrate(z, known_var={"ref": 0.25})
    assert result.reference == "ref" and "known" in str(result)
    assert_allclose(result.var, [np.var(z.cheap - z.ref) - 0.25, 0.25], rtol=1e-6)


def test_each_readings_own_covariate_gives_the_reference_a_slope(rng):
    distance, truth = rng.uniform(0, 1e5, (3000, 3)), rng.normal(0, 5, (3000, 1))
    z = truth + distance * [2e-5, -1e-5, 0] + rng.normal(size=(3000, 3)) * np.exp(0.5e-5 * distance)
    result = jg.calibrate(z, bias_covariates={"range": distance}, noise_covariates=distance[..., None])
    assert (np.abs(result.bias_slope[:, 0] - [2e-5, -1e-5, 0]) < 4 * result.bias_slope_se[:, 0]).all()
    assert (np.abs(result.noise_slope - 1e-5) < 4 * result.noise_slope_se).all()
    model = result.model(distance[..., None], distance[..., None])
    assert_allclose(model.likelihood(z).mean, result.fused.mean, atol=1e-9)


@pytest.mark.parametrize("gain", [True, False])
def test_a_gap_in_a_covariate_widens_the_belief(rng, gain):
    truth, z, options = field(rng, 8000, gain, gaps=0)
    gaps = np.arange(8000) % 2 == 0
    options["bias_covariates"][gaps] = np.nan
    result = jg.calibrate(z, **options)
    assert_allclose(
        result.var, jg.calibrate(z[~gaps], **options | {k: options[k][~gaps] for k in options if "cov" in k}).var
    )
    assert 0.935 < covered(result.fused[gaps], truth[gaps]) < 0.965


def test_covariates_as_users_hold_them(rng):
    _, z, options = field(rng, 300, gain=False, gaps=0)
    humidity, times = options["bias_covariates"][:, 0], pd.date_range("2024-01-01", periods=300, freq="6h", tz="UTC")
    want = jg.calibrate(z, bias_covariates=np.c_[humidity, np.arange(300) / 4])
    wide, weather = pd.DataFrame(z, times), pd.DataFrame({"humidity": humidity, "time": times}, times)
    long = wide.melt(ignore_index=False).sample(frac=1, random_state=0)
    labels = {"sensor": long.variable, "item": long.index}
    for got in [
        jg.calibrate(wide, bias_covariates=weather[::-1]),
        jg.calibrate(z.tolist(), bias_covariates={"humidity": humidity.tolist(), "time": times}),
        jg.calibrate(long.value, **labels, bias_covariates=weather.sample(frac=1, random_state=1)),
        jg.calibrate(long.value, **labels, bias_covariates=weather.loc[long.index]),
    ]:
        assert list(got.bias_covariates) == ["humidity", "time"]
        assert_allclose(np.c_[got.var, got.bias_slope], np.c_[want.var, want.bias_slope], rtol=1e-5)


@pytest.mark.parametrize("share", [0.005, 0.1, 0.25])
@pytest.mark.parametrize("gain", [True, False])
def test_robust_estimates_and_beliefs_ignore_spikes(rng, share, gain):
    truth, z, options = field(rng, 4000, gain, gaps=0.15)
    spikes = (rng.random(4000) < share) & ~np.isnan(z[:, 3])
    want = jg.calibrate(np.where(spikes[:, None] & (np.arange(5) == 3), np.nan, z), **options)
    z[spikes, 3] += 30
    assert "sensor 3 are outliers" in " ".join(jg.calibrate(z, **options).notes)
    got = jg.calibrate(z, robust=True, **options)
    assert (np.abs(got.var - want.var) <= 0.7 * want.var_se).all() and not got.notes
    assert got.outliers[spikes, 3].mean() > 0.98 and got.outliers.sum() < spikes.sum() + 10
    read = ~np.isnan(z).all(1)
    assert 0.935 < covered(got.fused[read], truth[read]) < 0.965
    again = got.fuse(z, **{name: options[name] for name in ("bias_covariates", "noise_covariates")})
    assert_allclose(again[read].mean, got.fused[read].mean, rtol=1e-12)


def test_one_wild_reading_among_very_many_is_dropped(rng):
    z = rng.normal(size=(20_000, 3))
    z[5, 1] = 1e6
    result = jg.calibrate(z, robust=True)
    assert result.outliers[5].tolist() == [False, True, False]
    assert_allclose(result.var, 1, rtol=0.06)


def test_robust_fusion_under_jit_follows_the_same_rule(dtype, rng):
    z = rng.normal(0, 5, (2000, 1)) + rng.normal(size=(2000, 5)) * VAR**0.5
    z = np.where(rng.random(z.shape) < 0.3, np.nan, z + (rng.random(z.shape) < 0.03) * rng.normal(0, 30, z.shape))
    z = z[~np.isnan(z).all(1)]
    result = jg.calibrate(z, robust=True)
    result.outlier_rate[:] = 0.03  # as `fuse` takes every reading to be as likely an outlier as the next
    want, (item, sensor) = result.fuse(z), np.nonzero(~np.isnan(z))

    @jax.jit
    def fused(z, item):
        readings = jg.measurement(z[..., None], var=result.var[:, None])
        ragged = jg.fuse_by(readings[item, sensor], item, len(z), robust=True)
        return jg.fuse(readings, axis=1, robust=True), ragged, jg.outliers(readings, axis=1)

    *beliefs, flags = fused((z - result.bias).astype(dtype), item)
    for got in beliefs:
        assert_allclose(got.mean, want.mean, atol=1e-4)
        assert_allclose(got.std, want.std, rtol=1e-4)
    assert 0.015 < np.mean(flags) < 0.03


def test_two_readings_that_disagree_give_a_belief_that_covers_both(dtype):
    readings = jg.measurement([[0.0, 0.0], [20.0, 0.0]], var=1.0)
    assert jg.outliers(readings).all()
    fused = jg.fuse(readings, robust=True)
    assert_allclose([fused.mean[0], fused.std[0]], [10, 101**0.5], rtol=1e-6)
    slope = jax.grad(lambda z: jg.fuse(jg.measurement(z[:, None], var=1.0), robust=True).mean[0])
    assert_allclose(slope(np.array([1, 2, 50], dtype)), [0.5, 0.5, 0])


def test_notes_name_the_trouble_and_its_cure(rng):
    z = pd.DataFrame(rng.normal(0, 5, (3000, 1)) + rng.normal(size=(3000, 5)), columns=list("abcde"))
    assert not jg.calibrate(z).notes and "stuck" not in str(jg.calibrate((z / 20).round()))
    common = rng.normal(size=3000)
    (note,) = jg.calibrate(tied := z.assign(b=z.b + common, d=z.d + common)).notes
    assert "shared=[('b', 'd')]" in note and not jg.calibrate(tied, shared=[("b", "d")]).notes
    stuck = z.assign(c=z.c.mask((z.index > 500) & (z.index <= 900), 3.0))
    assert any("sensor 'c' got stuck" in note and "400 times" in note for note in jg.calibrate(stuck).notes)


@pytest.mark.parametrize("gain", [True, False])
def test_pooling_brings_rare_sensors_nearer_the_truth(rng, gain):
    var, bias, share = np.exp(rng.normal(0, 0.4, 80)), rng.normal(0, 0.5, 80), np.r_[[100] * 10, rng.uniform(2, 8, 70)]
    sensor, item = np.r_[0:80, 0:80, rng.choice(80, 1440, p=share / share.sum())], rng.permutation(1600) // 5
    z = rng.normal(0, 5, 320)[item] + bias[sensor] + rng.normal(size=1600) * var[sensor] ** 0.5
    with pytest.warns(RuntimeWarning, match="is zero.*pool=True"):
        plain = jg.calibrate(z, sensor=sensor, item=item)
    pooled = jg.calibrate(z, sensor=sensor, item=item, pool=True, gain=gain)
    assert plain.converged and (plain.at_zero == (plain.var < 1e-6)).all() and pooled.converged
    assert np.mean((pooled.var - var) ** 2) < 0.7 * np.mean((plain.var - var) ** 2)
    assert np.std(pooled.bias - bias) < 0.8 * np.std(plain.bias - bias)
    assert np.mean(np.abs(pooled.var - var) < 1.96 * pooled.var_se) > 0.85


def test_a_sensor_that_reads_only_some_coordinates(rng):
    z = rng.normal(0, 5, (500, 1, 2)) + rng.normal(size=(500, 4, 2))
    z[:, 0, 1] = np.nan
    result = jg.calibrate(z, gain=True)
    assert result.reference == 1 and np.isnan(result.var).sum() == np.isnan(result.var[0, 1]) == 1
    assert_allclose(result.var[1:, 1], jg.calibrate(z[:, 1:, 1], gain=True).var, rtol=1e-6)
    assert result.to_frame().loc[(0, 1)].isna()["var"] and len(str(result).splitlines()) == 10
    with pytest.raises(ValueError, match="nothing of sensor 0 in coordinate 1"):
        result.fuse(np.ones((1, 4, 2)))


def test_xarray_keeps_its_labels(rng):
    xr = pytest.importorskip("xarray")
    z, times = rng.normal(0, 5, (200, 1)) + rng.normal(size=(200, 3)), pd.date_range("2024-01-01", periods=200)
    array = xr.DataArray(z, {"time": times, "sensor": ["a", "b", "c"]})
    warmth = xr.DataArray(rng.normal(size=200), {"time": times}, name="warmth")
    want = jg.calibrate(z, bias_covariates=warmth.values)
    for held in (array, array.T, array.to_dataset("sensor")):
        got = jg.calibrate(held, bias_covariates=warmth[::-1])
        assert got.sensors == ["a", "b", "c"] and (got.items == times).all() and list(got.bias_covariates) == ["warmth"]
        assert_allclose(got.bias_slope, want.bias_slope)


def test_bad_options(rng):
    _, z, options = field(rng, 200, gaps=0)
    twice = np.c_[options["bias_covariates"], 2 * options["bias_covariates"]]
    for error, message, given in [
        (jg.BeliefError, r"shared error of group \(1, 2, 3, 4\)", {"shared": [(1, 2, 3, 4)]}),
        (jg.BeliefError, "shared error", {"shared": [range(5)]}),
        (jg.BeliefError, "bias slope in 1 of sensors 1, 2", {"bias_covariates": twice}),
        (jg.BeliefError, "noise slope in 0", {"noise_covariates": twice}),
        (jg.BeliefError, "'wind' of bias_covariates, which never", {"bias_covariates": {"wind": [3] * 200}}),
        (ValueError, "each of the 200 items", {"bias_covariates": np.arange(7)}),
        (ValueError, "'lidar'", {"known_var": {"lidar": 1}}),
        (ValueError, "'lidar'", {"shared": [(1, "lidar")]}),
        (ValueError, "above zero", {"known_var": {0: 0}}),
        (TypeError, "must map", {"known_var": 0.25}),
        (TypeError, "list of groups", {"shared": (1, 2)}),
    ]:
        with pytest.raises(error, match=message):
            jg.calibrate(z, **given)
    with pytest.raises(jg.BeliefError, match="variance of sensors 0, 1"):
        jg.calibrate(z[:, :2], pool=True)


@pytest.mark.parametrize("gain", [True, False])
def test_new_readings_by_label_from_a_saved_calibration_and_under_jit(rng, tmp_path, gain):
    _, z, options = field(rng, 400, gain, gaps=0)
    z = pd.DataFrame(z, pd.date_range("2024-01-01", periods=400, tz="UTC"), list("abcde"))
    weather = pd.DataFrame({"humidity": options["bias_covariates"][:, 0], "unused": 0.0}, z.index)
    given = {"bias_covariates": weather[["humidity"]], "noise_covariates": weather.humidity}
    result = jg.calibrate(z, gain=gain, known_var={"a": 0.25}, shared=[("b", "c"), ("c", "d")], **given)
    jg.save(tmp_path / "saved.npz", {"site": result})
    back, want = jg.load(tmp_path / "saved.npz")["site"], result.fused
    assert str(back) == str(result) and (back.items == result.items).all()
    assert back.to_frame().equals(result.to_frame()) and back.to_frame().loc["b", "var"] == result.var[1]

    long, given = z[:30].melt(ignore_index=False).sample(frac=1, random_state=0), dict.fromkeys(given, weather)
    for got in (
        back.fuse(z[list("edcba")][:30], **given),
        back.fuse(long.value, sensor=long.variable, item=long.index, **given),
    ):
        assert_allclose([got.mean, got.std], [want.mean[:30], want.std[:30]], rtol=1e-10)
    assert_allclose(back.fuse(z[["c", "b"]], **given).mean, back.fuse(z.assign(a=None, d=None, e=None), **given).mean)

    def fused(row, humidity):
        likelihood = back.model(humidity, humidity).likelihood(row)
        if not gain:
            return likelihood
        mean = back.prior_mean + back.prior_slope * (humidity - back.bias_covariates["humidity"])
        return likelihood * jg.Gaussian.from_moments(mean, var=back.prior_var)

    with jax.numpy_rank_promotion("allow"):
        got = jax.jit(fused)(z.to_numpy(), weather[["humidity"]].to_numpy())
    assert_allclose([got.mean[:, 0], got.log_evidence], [want.mean[:, 0], want.log_evidence], rtol=1e-9)
    with pytest.raises(ValueError, match="lidar"):
        back.fuse(z.rename(columns={"b": "lidar"}), **given)
    with pytest.raises(ValueError, match="bias_covariates must hold.*humidity"):
        back.fuse(z)


def test_a_file_of_version_1_opens():
    """The file is of simulated readings, with every option on. It is never written again."""
    saved = jg.load(Path(__file__).with_name("version_1.npz"))
    result, given = saved["calibration"], dict.fromkeys(("bias_covariates", "noise_covariates"), saved["humidity"])
    assert result.sensors == list("abcde") and result.shared == [("b", "c")] and result.outliers[3, 4]
    for fused in (result.fused, result.fuse(saved["readings"], **given)):
        assert_allclose(np.c_[fused.mean, fused.std], saved["moments"], rtol=1e-9)
    assert "noise_slope[0]" in result.summary() and len(result.to_frame()) == 5


def gauges(seed=0, gain=(1, 1, 1, 1), truth=None):
    rng = np.random.default_rng(seed)
    truth = rng.normal(20, 5, 1000) if truth is None else truth
    noise = rng.normal(size=(1000, 4)) * [0.5, 1, 2, 1]
    return rng, pd.DataFrame(truth[:, None] * gain + [0, 1, -2, 0.5] + noise, columns=["ref", "a", "b", "c"])


@pytest.mark.parametrize("fault", ["scattered", "three at once", "all at once", "real events"])
@pytest.mark.parametrize("seed", [0, 2])
def test_wild_values_do_not_decide_the_gains(fault, seed):
    gain = [1, 2, 0.7, 1]
    rng, wide = gauges(seed, gain, 200.0 * (np.arange(1000) % 5 == 0) if fault == "real events" else None)
    if fault == "scattered":
        wide = wide.mask(rng.random(wide.shape) < 0.03, -9999.0)
    elif fault != "real events":
        wide.iloc[:10, int(fault == "three at once") :] = -999.0
    result = jg.calibrate(wide, gain=True, robust=True)
    assert (np.abs(result.gain - gain) <= 4 * result.gain_se).all() and result.gain_se.max() < 0.03
    assert (np.abs(result.var - [0.25, 1, 4, 1]) < 4 * result.var_se).all()


def test_labels_are_matched_or_refused_and_never_taken_in_the_wrong_order():
    rng, wide = gauges()
    wide.index = pd.date_range("2020", periods=1000, freq="h")
    weather = pd.DataFrame({"wet": rng.normal(size=1000), "time": wide.index}, wide.index)
    wide["b"] += 3 * weather.wet
    result = jg.calibrate(wide, bias_covariates=weather)
    one, want = wide.b.sample(frac=1, random_state=1), result.fuse(wide[["b"]], bias_covariates=weather).mean
    assert_allclose(
        result.fuse(one.to_numpy(), sensor=["b"] * 1000, item=one.index, bias_covariates=weather).mean, want, rtol=1e-5
    )
    model = result.model(bias_covariates=weather[["time", "wet"]])
    assert_allclose(model.likelihood(wide.to_numpy()).mean, result.fused.mean, rtol=1e-5)

    with pytest.raises(ValueError, match="could be those of the items or of the table's rows"):
        order = rng.permutation(1000)
        result.fuse(one.to_numpy(), sensor=["b"] * 1000, item=order, bias_covariates=weather.reset_index(drop=True))
    long = wide.reset_index().melt("index")
    with pytest.raises(ValueError, match="same index in different orders"):
        jg.calibrate(long.value[::-1], sensor=long.variable, item=long["index"])


def test_coordinates_are_matched_by_label():
    values = np.stack([gauges(0)[1], 3 * gauges(1)[1]], -1)
    readings = xr.DataArray(values, {"sensor": list("pqrs"), "axis": ["x", "y"]}, ("item", "sensor", "axis"))
    result = jg.calibrate(readings)
    assert result.coordinates == ["x", "y"]
    assert_allclose(result.fuse(readings.sel(axis=["y", "x"])).mean, result.fused.mean, rtol=1e-5)
    assert_allclose(result.fuse(readings.sel(axis=["y"])).marginal([1]).mean, result.fused.mean[:, 1:], rtol=1e-5)
    with pytest.raises(ValueError, match="coordinates must be among"):
        result.fuse(readings.assign_coords(axis=["x", "z"]))
