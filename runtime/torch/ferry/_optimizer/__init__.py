"""Optimizer state in pinned memory."""
