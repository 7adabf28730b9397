"""Beliefs: the stored form and its algebra, linear models, fusion, point masses, samples, mixtures and saving."""

from . import blocks, readout
from .affine import Affine, Linear
from .batches import concatenate, stack, where
from .belief import read, stored_of
from .compare import damp, distance, gate, kl_divergence, separation
from .construct import normal
from .coordinates import coordinates, others, pick
from .dirac import Dirac, Point
from .faults import Fault
from .form import Form, add, error_at, fresh, move, rescale, rise
from .fusion import fuse, fuse_by, measurement, outliers
from .gaussian import Gaussian, wrap
from .linear import LinearGaussian
from .mixture import Mixture
from .noise import LOG_2PI, Noise, named_noise
from .observe import towards_mode
from .operation import Matrices, Scalars, Vectors, apply, closed, opened
from .predict import predict
from .readout import Logarithm
from .reduction import moment_match, reduce_mixture
from .robust import OUTLIER_GATE
from .rounding import MEAN_TOLERANCE, SCALE_TOLERANCE, VARIANCE_TOLERANCE, Rounding, within
from .samples import Samples
from .saving import load, save, saveable
from .stored import Stored
from .values import observation, semidefinite

__all__ = [
    "Affine",
    "Dirac",
    "Fault",
    "Form",
    "Gaussian",
    "LOG_2PI",
    "Linear",
    "LinearGaussian",
    "Logarithm",
    "MEAN_TOLERANCE",
    "Matrices",
    "Mixture",
    "Noise",
    "OUTLIER_GATE",
    "Point",
    "Rounding",
    "SCALE_TOLERANCE",
    "Samples",
    "Scalars",
    "Stored",
    "VARIANCE_TOLERANCE",
    "Vectors",
    "add",
    "apply",
    "blocks",
    "closed",
    "concatenate",
    "coordinates",
    "damp",
    "distance",
    "error_at",
    "fresh",
    "fuse",
    "fuse_by",
    "gate",
    "kl_divergence",
    "load",
    "measurement",
    "moment_match",
    "move",
    "named_noise",
    "normal",
    "observation",
    "opened",
    "others",
    "outliers",
    "pick",
    "predict",
    "read",
    "readout",
    "reduce_mixture",
    "rescale",
    "rise",
    "save",
    "saveable",
    "semidefinite",
    "separation",
    "stack",
    "stored_of",
    "towards_mode",
    "where",
    "within",
    "wrap",
]
