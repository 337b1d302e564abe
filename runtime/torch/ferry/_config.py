"""Turns any form of config into what the library reads."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch

from ferry import _C
from ferry.errors import InvalidArgumentError

Config: TypeAlias = str | os.PathLike[str] | bytes | Mapping[str, Any] | None


def _names_a_file(config: str) -> bool:
    # A config that says anything has a section, and so a brace.
    text = config.lstrip("\ufeff").strip()
    could_be_text = not text or text.startswith("#") or any(c in text for c in '{<"\n')
    return os.path.isfile(config) or not (could_be_text or ": " in text)


def encode(config: Config) -> tuple[bytes, bool]:
    """Returns the config's bytes, and whether they are a path."""
    if isinstance(config, Mapping):
        return json.dumps(config, default=_to_json).encode(), False
    if config is None or isinstance(config, bytes):
        return config or b"", False
    if isinstance(config, str) and not _names_a_file(config):
        return config.encode(), False
    return os.fsencode(config), True


def with_memory_limit(config: Config, limit: int | str | None) -> Config:
    """Adds `device.memory_limit`. A limit in the config stands in for "auto"."""
    if limit is None:
        return config
    if isinstance(limit, bool) or not isinstance(limit, int | str):
        raise TypeError(
            f'memory_limit is {limit!r}; give bytes as an int, or "20GiB", "90%" or "auto"'
        )
    fields: dict[str, Any] = json.loads(_C.config_to_json(*encode(config)))
    own = fields.setdefault("device", {}).setdefault("memory_limit", str(limit))
    if limit != "auto" and own != str(limit):
        raise InvalidArgumentError(
            f'memory_limit is {limit!r}, but the config has device.memory_limit: "{own}"; '
            "give only one"
        )
    return fields


def _to_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    raise InvalidArgumentError(f"a config cannot hold the {type(value).__name__} {value!r}")
