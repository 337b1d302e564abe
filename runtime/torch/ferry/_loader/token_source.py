"""Token files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import torch

from ferry import _C
from ferry.errors import InvalidArgumentError

_Path: TypeAlias = str | bytes | os.PathLike[str]
Files: TypeAlias = _Path | Iterable[_Path]
Format: TypeAlias = Literal["auto", "llmc", "raw16", "raw32", "npy", "megatron", "text"]


class TokenShard(NamedTuple):
    path: str
    format: str
    dtype: torch.dtype
    tokens: int


class TokenSource:
    """Shards of tokens on disk, whose headers have been checked. Its length counts the tokens.

    Args:
        files: A path, a glob or a Megatron prefix, or several of them.
        format: Detected from content by default; "raw16" and "raw32" have to be named.
        vocab_size: Reading a token at or above it is an error.
    """

    def __init__(
        self, files: Files, format: Format = "auto", vocab_size: int | None = None
    ) -> None:
        if vocab_size is not None and not 0 < vocab_size < 2**32:
            raise InvalidArgumentError(f"vocab_size is {vocab_size}; give from 1 to {2**32 - 1}")
        patterns = [files] if isinstance(files, str | bytes | os.PathLike) else files
        self._native = _C.TokenSource([os.fsencode(p) for p in patterns], format, vocab_size or 0)
        self._shards = tuple(
            TokenShard(os.fsdecode(path), name, dtype, tokens)
            for path, name, dtype, tokens in self._native.shards()
        )
        self._tokens = sum(shard.tokens for shard in self._shards)

    def __len__(self) -> int:
        return self._tokens

    @property
    def shards(self) -> tuple[TokenShard, ...]:
        return self._shards

    def read(self, start: int, count: int) -> torch.Tensor:
        """`count` tokens from `start`, counting across the shards, as int32 on the CPU."""
        if not 0 <= start <= start + count <= len(self):
            raise InvalidArgumentError(
                f"{count} tokens from {start} were asked for, but there are {len(self)}"
            )
        tokens = torch.empty(count, dtype=torch.int32, device="cpu")
        self._native.read(start, tokens)
        return tokens
