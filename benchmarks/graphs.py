"""Factor graphs: the pose graphs of the gtsam package beside its `Marginals`, and sweeps of belief propagation.

Both sides get the same graph, linearised by GTSAM, and give every marginal covariance. These rows are in float64,
as GTSAM is.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgauss as jg

from .harness import Case, Row


def pose_graph(name):
    """A linear GTSAM graph with a prior on its first pose, the point that it is about, and the same as arrays."""
    import gtsam

    path = gtsam.findExampleDataFile(name)
    spatial = "sphere" in name
    graph, values = gtsam.load3D(path) if spatial else gtsam.load2D(path)
    if values.empty():  # the file has no guess, so it comes from odometry
        values.insert(0, gtsam.Pose3())
        for factor in map(graph.at, range(graph.size())):
            if not values.exists(factor.keys()[1]):
                values.insert(factor.keys()[1], values.atPose3(factor.keys()[0]) * factor.measured())
    prior, pose = (gtsam.PriorFactorPose3, values.atPose3) if spatial else (gtsam.PriorFactorPose2, values.atPose2)
    graph.add(prior(0, pose(0), gtsam.noiseModel.Isotropic.Sigma(6 if spatial else 3, 0.1)))
    linear = graph.linearize(values)
    *edges, first = ((factor.keys(), *factor.jacobian()) for factor in map(linear.at, range(linear.size())))
    return linear, values, [tuple(map(np.array, zip(*part, strict=True))) for part in (edges, [first])]


def linear_graph(variables, rows, var=1.0):
    pairs = zip(variables, rows, strict=True)
    factors = [jg.Factor(ids, jg.LinearGaussian(matrix, var=var).likelihood(y)) for ids, (matrix, y) in pairs]
    return jg.FactorGraph(factors, dims=rows[1][0].shape[-1])


def against_gtsam(name, job, scale):
    import gtsam

    jax.config.update("jax_enable_x64", True)
    linear, values, parts = pose_graph(name)
    variables, rows = [part[0] for part in parts], [tuple(map(jnp.asarray, part[1:])) for part in parts]

    def marginals(_):
        found = gtsam.Marginals(linear, values)
        return np.array([found.marginalCovariance(key) for key in range(values.size())])

    def evidence(var, rows):
        return linear_graph(variables, rows, var).solve().log_evidence

    if job == "gradient":
        return Case(jax.value_and_grad(evidence), evidence, (1.0, rows), compared=1)
    ours = jax.jit(lambda rows: linear_graph(variables, rows).solve().belief().cov)
    return Case(ours, marginals, (rows,), jit=False, tolerance=1e-4)


def sweeps(variables, count, scale):
    """`count` sweeps on a square grid of scalars, each with a reading and tied to its neighbours."""
    side = round((variables * scale) ** 0.5)
    ids = np.arange(side * side).reshape(side, side)
    edges = np.vstack([np.c_[x[1:].ravel(), x[:-1].ravel()] for x in (ids, ids.T)])

    def run(z):
        smooth = jg.Factor(edges, jg.LinearGaussian([[-1, 1]], var=0.01).likelihood([0]))
        graph = jg.FactorGraph([jg.Factor(ids.reshape(-1, 1), jg.measurement(z, var=1)), smooth], dims=1)
        return graph.propagate(max_steps=count, allow_unconverged=True).belief().mean

    return Case(run, None, (jnp.asarray(np.random.default_rng(0).normal(size=(ids.size, 1))),), compared=0, expected=())


FILES = {"w10000.graph": 8, "sphere2500.txt": 8, "w20000.txt": 8}
ROWS = [
    *(Row(f"marginals {name}", partial(against_gtsam, name, "marginals"), goal, False) for name, goal in FILES.items()),
    *(Row(f"graph gradient {name}", partial(against_gtsam, name, "gradient"), 0.33, False) for name in FILES),
    *(Row(f"50 sweeps, {n:,} variables", partial(sweeps, n, 50), default=False) for n in (10**4, 10**5, 10**6)),
]
