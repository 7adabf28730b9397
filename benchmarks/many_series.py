"""Seconds from the start of a process until 1,000 local linear trends are fitted, beside statsmodels.

The series are simulated, with 100 to 200 steps and noises of their own. Both sides use the exact diffuse likelihood
and give standard errors. statsmodels' likelihood then judges both sides' variances.
"""

import subprocess
import sys
import time
import warnings

import numpy as np


def simulate(count=1000, steps=200):
    rng = np.random.default_rng(0)
    read, level, slope = rng.normal(size=(3, count, steps)) * 10 ** rng.uniform(-1, 0.5, (3, count, 1))
    ys = np.cumsum(np.cumsum(0.1 * slope, 1) + level, 1) + read
    return np.where(np.arange(steps) < rng.integers(steps // 2, steps + 1, (count, 1)), ys, np.nan)


def ours(ys):
    import jax

    import jaxgauss as jg

    def loss(var, y):
        move, gauge = jg.LinearGaussian([[1, 1], [0, 1]], var=var[1:]), jg.LinearGaussian([[1, 0]], var=var[0])
        return -jg.kalman_filter(jg.Gaussian.flat(2), move, gauge, y[:, None]).log_evidence

    def one(y):
        fitted = jg.fit(loss, jg.Positive([1.0, 0.1, 0.01]), y)
        return fitted.params, fitted.std

    return np.stack(jax.jit(jax.vmap(one))(ys), 1)


def model(y):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return UnobservedComponents(y[~np.isnan(y)], "local linear trend", use_exact_diffuse=True)


def peer(ys):
    warnings.simplefilter("ignore")
    return np.array([((fitted := model(y).fit(disp=False)).params, fitted.bse) for y in ys])


def main():
    ys, seconds, likelihoods = simulate(), [], []
    if sys.argv[1:]:
        sys.stdout.buffer.write({"ours": ours, "peer": peer}[sys.argv[1]](ys).astype(float).tobytes())
        return
    for side in ("ours", "peer"):
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.many_series", side], stdout=subprocess.PIPE, check=True
        )
        seconds.append(time.perf_counter() - began)
        variances = np.frombuffer(done.stdout).reshape(len(ys), 2, 3)[:, 0]
        likelihoods.append(np.array([model(y).loglike(var) for y, var in zip(ys, variances, strict=True)]))
    gain = likelihoods[0] - likelihoods[1]
    print(f"ours {seconds[0]:.1f} s, statsmodels {seconds[1]:.1f} s, ratio {seconds[1] / seconds[0]:.1f} (target 4)")
    print(f"log likelihood, less theirs: least {gain.min():.2g}, median {np.median(gain):.2g}, most {gain.max():.2g}")
    print(f"ours is lower by over 0.001 for {(gain < -1e-3).sum()} series, and higher for {(gain > 1e-3).sum()}")


if __name__ == "__main__":
    main()
