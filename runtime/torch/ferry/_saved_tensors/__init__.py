"""Activation offloading, compression and recompute."""
