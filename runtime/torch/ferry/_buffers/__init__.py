"""Preallocated memory buffers, and flat parameter and gradient buffers."""
