"""`python -m jaxgauss`: learn the noise of a simulated fleet of sensors, and fuse their readings."""

import numpy as np

import jaxgauss as jg


def main(sensors: int = 8, items: int = 5000) -> None:
    rng = np.random.default_rng(0)
    std, bias = np.geomspace(0.3, 3.0, sensors), np.r_[0, rng.normal(size=sensors - 1)]
    truth = rng.normal(20, 5, items)
    readings = truth[:, None] + bias + std * rng.normal(size=(items, sensors))
    readings[:, 1:][rng.random((items, sensors - 1)) < 0.3] = np.nan
    print(f"Simulated {np.isfinite(readings).sum():,} readings of {items:,} items by {sensors} sensors.")
    print("Learning each sensor's noise from the readings alone:\n")

    result = jg.calibrate(readings)
    print(f"{'sensor':>6} {'true var':>10} {'learned var':>16} {'true bias':>11} {'learned bias':>17}")
    for i in range(sensors):
        var, offset = (
            f"{x[i]:.3f} +- {se[i]:.3f}" for x, se in ((result.var, result.var_se), (result.bias, result.bias_se))
        )
        print(f"{i:>6} {std[i] ** 2:>10.3f} {var:>16} {bias[i]:>11.3f} {offset:>17}")

    fused = result.fused
    error, spread = np.asarray(fused.mean)[:, 0] - truth, np.asarray(fused.std)[:, 0]
    plain = np.nanmean(readings, axis=1) - truth
    print(f"\nFused {items:,} beliefs. Their RMS error is {np.sqrt(np.mean(error**2)):.3f}", end="; ")
    print(f"a plain average's is {np.sqrt(np.mean(plain**2)):.3f}.")
    print(f"Their 95% intervals hold {np.mean(np.abs(error) < 1.96 * spread):.1%} of the true values.")


if __name__ == "__main__":
    main()
