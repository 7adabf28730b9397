"""All data here is simulated, but for the Grunfeld panel, which comes with statsmodels."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgauss as jg

STD, BIAS, GAIN = np.array([0.5, 1.0, 0.7, 1.5]), np.array([0, 2.0, -1.0, 0.3]), np.array([1, 0.6, -1.4, 2.0])


def simulate(rng, items=400, gain=1.0, gaps=0.25, bias=BIAS):
    z = gain * rng.normal(5, 3, (items, 1)) + bias + STD * rng.normal(size=(items, 4))
    return np.where(rng.random(z.shape) < gaps, np.nan, z)


def long_form(z):
    item, sensor = np.nonzero(~np.isnan(z))
    return z[item, sensor], sensor, item


def dense_evidence(z, var, bias, gain=None, mean=0.0, prior_var=None):
    """By SciPy, for each pattern of gaps: the readings' density, or for a flat prior that of their differences."""
    total = 0.0
    for seen in np.unique(~np.isnan(z), axis=0):
        rows, noise = (z - bias)[(~np.isnan(z) == seen).all(1)][:, seen], np.diag(var[seen])
        if gain is not None and seen.any():
            cov = noise + prior_var * np.outer(gain[seen], gain[seen])
            total += stats.multivariate_normal(gain[seen] * mean, cov).logpdf(rows).sum()
        elif seen.sum() > 1:
            contrasts = np.diff(np.eye(seen.sum()), axis=0)
            total += stats.multivariate_normal(cov=contrasts @ noise @ contrasts.T).logpdf(rows @ contrasts.T).sum()
    return total


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("gain", [True, False])
def test_the_estimates_maximise_an_independent_likelihood(rng, bias, gain):
    z = simulate(rng, gain=GAIN if gain else 1.0, bias=BIAS * bias)
    result = jg.calibrate(z, bias=bias, gain=gain)

    def loss(x):
        prior = (np.r_[1, x[7:10]], x[10], x[11]) if gain else ()
        return -dense_evidence(z, x[:4], np.r_[0, x[4:7]] * bias, *prior)

    x = np.r_[result.var, result.bias[1:], result.gain[1:], [result.prior_mean, result.prior_var] if gain else []]
    assert result.converged and result.steps < 40
    assert_allclose(result.log_evidence, -loss(x), atol=1e-7)
    assert_allclose(optimize.approx_fprime(x, loss, 1e-7), 0, atol=5e-3)
    assert_allclose(result.fused[~np.isnan(z).all(1)].log_evidence.sum(), result.log_evidence, atol=1e-7)


@pytest.mark.parametrize("gain", [True, False])
def test_standard_errors_match_the_scatter_of_estimates(rng, gain):
    results = [jg.calibrate(simulate(rng, 1000, GAIN if gain else 1.0), gain=gain) for _ in range(150)]
    for name, truth in [("var", STD**2), ("bias", BIAS), ("gain", GAIN)][: 2 + gain]:
        first = int(name != "var")
        scores = np.array([(getattr(r, name) - truth)[first:] / getattr(r, f"{name}_se")[first:] for r in results])
        assert_allclose(scores.mean(0), 0, atol=0.3)
        assert_allclose(scores.std(0), 1, atol=0.2)


def test_it_agrees_with_fit_on_the_fused_evidence(rng):
    z = simulate(rng, gaps=0)

    def loss(params):
        readings = jg.measurement((z - jnp.r_[0.0, params["bias"]][None])[..., None], var=params["var"][:, None])
        return -jg.fuse(readings, axis=1).log_evidence.sum()

    fitted, result = jg.fit(loss, {"bias": [0, 0, 0], "var": jg.Positive(np.ones(4))}), jg.calibrate(z)
    assert_allclose(fitted.params["var"], result.var, rtol=1e-5)
    assert_allclose(fitted.params["bias"], result.bias[1:], rtol=1e-5)


def test_real_data_agrees_with_factor_analysis():
    import statsmodels.api as sm

    panel = sm.datasets.grunfeld.load_pandas().data
    panel = panel[panel.firm.isin(["Chrysler", "Goodyear", "US Steel", "Union Oil", "Westinghouse"])]
    result = jg.calibrate(panel.invest, sensor=panel.firm, item=panel.year, gain=True)
    wide = panel.pivot(index="year", columns="firm", values="invest")[result.sensors]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        peer = sm.multivariate.Factor(wide, method="ml").fit()
    assert_allclose(result.var / wide.var(ddof=0), peer.uniqueness, rtol=2e-3)


def test_every_way_to_hold_the_readings_gives_one_answer(rng):
    z = simulate(rng).round(0)
    want, letters = jg.calibrate(z), np.array(list("abcd"))
    frame = pd.DataFrame(z, columns=letters, index=pd.date_range("2020-01-01", periods=len(z)))
    values, sensor, item = (part[np.random.default_rng(1).permutation(len(part))] for part in long_form(z))
    for got in [
        jg.calibrate(frame),
        jg.calibrate(frame.astype("Int64")),
        jg.calibrate(frame.to_dict("list")),
        jg.calibrate(np.ma.masked_equal(np.nan_to_num(z, nan=-999), -999)),
        jg.calibrate([[None if np.isnan(x) else int(x) for x in row] for row in z]),
        jg.calibrate(jnp.asarray(z, jnp.float32), sensor=letters),
        jg.calibrate(values, sensor=letters[sensor], item=7.5 * item),
        jg.calibrate(list(values), sensor=list(sensor), item=[(i % 7, str(i)) for i in item]),
        jg.calibrate(pd.Series(values), sensor=pd.Series(letters[sensor], dtype="category"), item=frame.index[item]),
    ]:
        assert_allclose(np.r_[got.var, got.bias, got.log_evidence], np.r_[want.var, want.bias, want.log_evidence], 1e-6)
    assert jg.calibrate(frame).sensors == list("abcd") and (jg.calibrate(frame).items == frame.index).all()


@pytest.mark.parametrize("gain", [True, False])
def test_results_follow_units_and_origin_whatever_jax_computes_in(dtype, rng, gain):
    z = simulate(rng, gaps=0)
    want = jg.calibrate(z, gain=gain)
    for scale, origin in [(1e-9, 0), (0.02, 6.4e6), (1e9, -1e9)]:
        got = jg.calibrate(z * scale + origin, gain=gain)
        assert got.var.dtype == np.float64 and got.fused.dtype == dtype
        assert_allclose(got.var / scale**2, want.var, rtol=1e-5)
        mean = np.asarray(want.fused.mean, float) * scale + origin
        assert_allclose(got.fused.mean, mean, rtol=2 * np.finfo(dtype).eps, atol=1e-4 * scale)
        assert_allclose(np.asarray(got.fused.log_evidence, float).sum(), got.log_evidence, rtol=1e-4)


def test_fused_beliefs_weigh_the_corrected_readings(rng):
    z = simulate(rng)
    z[3] = np.nan
    result = jg.calibrate(z, reference=2)
    weights = ~np.isnan(z) / result.var
    read = weights.any(1)
    assert result.bias[2] == 0 and (result.fused.is_proper() == read).all()
    assert_allclose(
        result.fused[read].mean[:, 0], np.nansum(weights * (z - result.bias), 1)[read] / weights.sum(1)[read]
    )
    assert_allclose(result.fused.precision[:, 0, 0], weights.sum(1))


def test_vector_readings_with_gaps_entry_by_entry(rng):
    parts = simulate(rng), 100 * simulate(rng)
    result = jg.calibrate(np.stack(parts, -1))
    assert result.var.shape == (4, 2) and result.fused.dim == 2
    assert_allclose(result.var.T, [jg.calibrate(part).var for part in parts], rtol=1e-6)
    assert "3[1]" in str(result)


def overlapping(rng, *groups, repeats=1):
    sensor = np.concatenate([np.tile(np.repeat(list(group), repeats), 200) for group in groups])
    item = np.concatenate([200 * k + np.repeat(np.arange(200), repeats * len(g)) for k, g in enumerate(groups)])
    return {"readings": 5 * np.sin(item) + rng.normal(size=len(item)), "sensor": sensor, "item": item}


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        (["AB"], {}, "variance of sensors 'A', 'B'\\."),
        (["AB"], {"gain": True}, "variance of sensors 'A', 'B'"),
        (["AB", "BC"], {}, "variance of sensors 'A', 'B', 'C'"),
        (["AB", "BC", "CD", "DA"], {}, "variance of sensors 'A', 'B', 'C', 'D'"),
        (["ABC", "DEF"], {}, "bias of sensors 'D', 'E', 'F'"),
        (["ABC", "DEF"], {"gain": True}, "sensors 'D', 'E', 'F'"),
        (["ABC", "DE"], {"bias": False}, "variance of sensors 'D', 'E'\\."),
        (["ABC", "D"], {"bias": False}, "variance of sensor 'D'"),
    ],
)
def test_what_cannot_be_identified_is_refused_by_name(rng, groups, options, message):
    with pytest.raises(jg.BeliefError, match=message):
        jg.calibrate(**overlapping(rng, *groups), **options)


@pytest.mark.parametrize(
    ("groups", "repeats", "bias"),
    [
        (["AB"], 2, True),
        (["A"], 3, True),
        (["AB", "BC", "CA"], 1, True),
        (["ABC", "CD"], 1, True),
        (["ABC", "DEF"], 1, False),
    ],
)
def test_what_can_be_identified_is(rng, groups, repeats, bias):
    result = jg.calibrate(**overlapping(rng, *groups, repeats=repeats), bias=bias)
    assert result.converged and (np.abs(result.var - 1) < 4 * result.var_se).all() and (result.var_se < 0.4).all()


@pytest.mark.parametrize("gain", [True, False])
def test_a_variance_whose_optimum_is_zero_is_reported_as_such(rng, gain):
    noise = rng.normal(size=(500, 3))
    z = (
        rng.normal(0, 5, (500, 1))
        + np.c_[noise[:, 0] + 0.6 * noise[:, 2], 0.1 * noise[:, 1], noise[:, 1] - noise[:, 2]]
    )
    z[0, 1] = np.nan
    with pytest.warns(RuntimeWarning, match="sensor 'b' is zero.*correlated"):
        result = jg.calibrate(z, sensor=list("abc"), gain=gain)
    assert result.converged and result.at_zero.tolist() == [False, True, False]
    assert result.var[1] == 0 and np.isnan(result.var_se[1]) and "at zero" in str(result)
    if not gain:  # then the others are simply measured against it
        assert_allclose(result.var[[0, 2]], (z[1:, [0, 2]] - z[1:, [1]]).var(0), rtol=5e-3)
    assert result.fused[0].is_proper()
    with pytest.raises(jg.BeliefError, match="variance is zero"):
        _ = result.fused.mean


@pytest.mark.parametrize("gain", [True, False])
def test_a_copied_column_is_at_zero(rng, gain):
    z = simulate(rng, gaps=0)
    with pytest.warns(RuntimeWarning, match="sensors 1, 4 is zero.*copied"):
        result = jg.calibrate(np.c_[z, z[:, 1] + 0.1], gain=gain)
    assert result.at_zero.tolist() == [False, True, False, False, True]


@pytest.mark.parametrize("gain", [True, False])
@pytest.mark.parametrize(("spread", "std"), [(5, [1e3, 1e-4, 2e-4, 1e-4]), (1e5, [0.01, 0.02, 0.03, 0.01])])
def test_sharp_sensors_among_large_numbers_are_not_zero(rng, gain, spread, std):
    result = jg.calibrate(spread * rng.normal(size=(2000, 1)) + std * rng.normal(size=(2000, 4)), gain=gain)
    assert result.converged and (np.abs(result.var - np.square(std)) < 4 * result.var_se).all()
    assert (np.abs(result.bias) <= 4 * result.bias_se).all() and (np.abs(result.gain - 1) <= 4 * result.gain_se).all()
    of_means = np.hypot(result.gain[1] * std[0], std[1]) / 2000**0.5
    assert_allclose(result.bias_se[1], np.hypot(of_means, (result.prior_mean or 0) * result.gain_se[1]), rtol=0.1)


def test_a_very_good_sensor_with_repeats_is_not_zero(rng):
    std = np.array([1e-4, 1e-4, 1, 30])
    result = jg.calibrate(rng.normal(size=(500, 1)) + std * rng.normal(size=(500, 4)), sensor=list("aabc"))
    assert_allclose(result.var, std[1:] ** 2, rtol=0.2)


@pytest.mark.parametrize("bias", [True, False])
def test_gains_need_items_that_differ(rng, bias):
    z = np.array([100.0, 200.0, -50.0]) + np.linalg.qr(np.c_[np.ones(50), rng.normal(size=(50, 3))])[0][:, 1:]
    with pytest.raises(jg.BeliefError, match="cannot identify the gain"):
        jg.calibrate(z, gain=True, bias=bias)


def test_an_unconverged_calibration_refuses_its_beliefs(rng):
    z = simulate(rng)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        strict, lenient = jg.calibrate(z, max_steps=1), jg.calibrate(z, max_steps=1, allow_unconverged=True)
    assert not strict.converged and lenient.fused.batch_shape == (len(z),)
    for use in (lambda: strict.fused, lambda: jg.check(strict)):
        with pytest.raises(jg.BeliefError, match="allow_unconverged"):
            use()


def test_the_summary_keeps_labels_as_text(rng):
    lines = str(jg.calibrate(simulate(rng), sensor=["{a}", "%s", "two\nlines", "\x1b[31m"])).splitlines()
    assert [line.split()[0] for line in lines[:5]] == ["sensor", "{a}", "%s", r"'two\nlines'", r"'\x1b[31m'"]
    assert lines[1].endswith("reference") and len(lines) == 6


def test_bad_tables(rng):
    z = simulate(rng)
    values, sensor, item = long_form(z)
    for error, message, call in [
        (ValueError, "sensor= and item=", lambda: jg.calibrate(values)),
        (ValueError, "sensor= and item=", lambda: jg.calibrate(values, item=item)),
        (ValueError, "labels", lambda: jg.calibrate(values, sensor=sensor[1:], item=item)),
        (
            ValueError,
            "label 0 is missing",
            lambda: jg.calibrate(values, sensor=[None, *sensor[1:]], item=item),
        ),
        (
            ValueError,
            "label 0 is missing",
            lambda: jg.calibrate(values, sensor=sensor, item=np.r_[np.nan, item[1:]]),
        ),
        (ValueError, "transposing", lambda: jg.calibrate(np.ones((3, 5000)))),
        (ValueError, "reference must be", lambda: jg.calibrate(z, reference="nobody")),
        (ValueError, "no number", lambda: jg.calibrate(z * np.nan)),
        (jg.BeliefError, "infinite", lambda: jg.calibrate(np.r_[z, [[np.inf] * 4]])),
        (jg.BeliefError, "sensor 4: no readings", lambda: jg.calibrate(np.c_[z, z[:, 0] * np.nan])),
        (
            jg.BeliefError,
            "sensor 4.*never change",
            lambda: jg.calibrate(np.c_[z, np.full(len(z), 0.1)], gain=True),
        ),
        (jg.BeliefError, "agree exactly", lambda: jg.calibrate(np.arange(30.0).reshape(10, 3))),
        (ValueError, "indexes", lambda: jg.calibrate({"a": pd.Series(z[:, 0]), "b": pd.Series(z[:, 1])[::-1]})),
        (TypeError, "real numbers.*'day'", lambda: jg.calibrate(pd.DataFrame(z).assign(day="Monday"))),
        (TypeError, "reference=", lambda: jg.calibrate(z, bias="a")),
        (TypeError, "host", lambda: jax.jit(jg.calibrate)(z)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("hold", [pd.array, pd.Series, pd.Index, pd.Categorical, np.ma.array])
def test_long_integer_labels_with_a_gap_stay_distinct(rng, hold):
    values, sensor, item = long_form(rng.normal(0, 5, (50, 1)) + rng.normal(size=(50, 3)))
    ids = 2**60 + np.r_[np.unique(item, return_inverse=True)[1], 0]
    gap = np.arange(len(ids)) == len(item)
    ids = np.ma.array(ids, mask=gap) if hold is np.ma.array else hold(pd.arrays.IntegerArray(ids, gap))
    result = jg.calibrate(np.r_[values, np.nan], sensor=np.r_[sensor, sensor[:1]], item=ids)
    assert result.items.tolist() == [2**60 + i for i in range(50)]
