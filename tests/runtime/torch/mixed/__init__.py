"""Random training programs that mix Ferry's features. See docs/sim.md."""
