"""Callbacks that run `ferry.attach` inside training frameworks.

Each submodule imports its framework, so neither `ferry` nor this package imports them.
"""
