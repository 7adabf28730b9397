import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxgauss as jg
from jaxgauss import plot


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()  # fails if a label was read as mathematics


def test_density(ax):
    parts = jg.Gaussian.from_moments([[0, -1], [0, 50]], std=[[1, 2], [1, 0.01]])
    for belief in (parts, jg.Mixture(parts), jg.Dirac([0, 3]), jg.Samples([[0, 1], [0, 2]])):
        assert plot.density(belief, ax, index=1, label=r"$\bad$") is ax
    x, y = ax.lines[0].get_data()
    assert_allclose(y, stats.norm(-1, 2).pdf(x))
    assert_allclose(ax.lines[2].get_ydata().max(), 0.5 * stats.norm(0, 0.01).pdf(0))
    assert len(ax.legend().get_texts()) == 4


def test_ellipses_are_level_sets_in_one_collection(ax, rng):
    beliefs = jg.Gaussian.from_moments(rng.normal(size=(3000, 3)), cov=[[4, 0, 1.9], [0, 1, 0], [1.9, 0, 1]])
    assert plot.ellipses(beliefs, ax, prob=0.9, index=[2, 0], color="red", lw=1) is ax
    (collection,) = ax.collections
    outline = collection.get_paths()[17].vertices
    assert len(collection.get_paths()) == 3000
    assert_allclose(beliefs[17].marginal([2, 0]).mahalanobis_sq(outline), stats.chi2.ppf(0.9, 2))
    with pytest.raises(jg.BeliefError, match="improper"):
        plot.ellipses(jg.Gaussian.flat(2), ax)


def test_calibration(ax, rng):
    names = [r"$\bad$", "_b", "c"]
    result = jg.calibrate(rng.normal(size=(300, 1)) + rng.normal(size=(300, 3)), sensor=names)
    assert plot.calibration(result, ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == names
    bars = np.array(ax.collections[0].get_segments())[:, :, 0]
    assert_allclose(bars, result.var[:, None] + 1.959964 * result.var_se[:, None] * [-1, 1], rtol=1e-6)


def test_residuals_have_a_panel_for_each_sensor(rng):
    names, z = [r"$\bad$", "b", "c"], rng.normal(size=(300, 1)) + rng.normal(size=(300, 3))
    z[7, 0] = 50
    wide = jg.calibrate(z, sensor=names, robust=True)
    long = jg.calibrate(z.ravel(), sensor=names * 300, item=np.arange(900) // 3, robust=True)
    for result in (wide, long):
        axes = plot.residuals(result)
        axes[0].figure.canvas.draw()
        assert [ax.get_ylabel() for ax in axes] == names and axes[0].lines[1].get_xdata().tolist() == [7]
        assert_allclose(axes[1].lines[0].get_ydata(), wide.residuals[:, 1], atol=1e-6)
        plt.close(axes[0].figure)
    with pytest.raises(ValueError, match="300 rows"):
        plot.residuals(wide, against=[1, 2])


def test_a_track_has_its_band(ax):
    unit = jg.LinearGaussian([[1]], var=1)
    result = jg.kalman_filter(jg.Gaussian.flat(1), unit, unit, [[None], [1], [4]])
    assert plot.track(result, ax, times=[10, 20, 30]) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [np.nan, 1, 3])
    np.testing.assert_allclose(ax.collections[0].get_paths()[0].vertices.min(0), [20, 1 - 1.959964], rtol=1e-5)
