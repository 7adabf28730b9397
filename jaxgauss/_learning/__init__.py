"""Constrained parameters, `fit` and `calibrate`."""
