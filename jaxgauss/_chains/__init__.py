"""Kalman chains: filter, smoother and score."""
