"""Beliefs from point estimates: mode search, the Laplace upgrades and linearisation."""
