"""Moves, loads and streams weights."""

from ferry._residency.moves import Checkpoint

# Pickles written by release 0.1 look for this name here.
__all__ = ["Checkpoint"]
