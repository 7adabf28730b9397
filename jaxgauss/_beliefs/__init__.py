"""Gaussian beliefs, linear models, fusion and refusal."""
