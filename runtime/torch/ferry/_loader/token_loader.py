"""Token files to batches on the device."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import torch

from ferry import _C
from ferry._loader.token_source import Files, TokenSource
from ferry._staging.slots import Slot, mark_overwritten
from ferry._staging.staging import Field, Staging
from ferry.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from ferry._runtime import Runtime

Derive: TypeAlias = Callable[[dict[str, torch.Tensor], int], Mapping[str, torch.Tensor]]


def token_fields(max_tokens: int, max_cum_seqlens_rows: int = 0) -> list[Field]:
    """int32 inputs, int64 targets and, if it has rows, cum_seqlens: what a loader fills."""
    fields = [Field("inputs", torch.int32, max_tokens), Field("targets", torch.int64, max_tokens)]
    if max_cum_seqlens_rows:
        fields.append(Field("cum_seqlens", torch.int32, max_cum_seqlens_rows))
    return fields


class BatchSize(NamedTuple):
    """One rank's batch.

    Attributes:
        tokens: The number of inputs, and of targets.
        sequence_length: If not 0, the length of a contiguous batch's rows, or the length at which
            a document-aligned batch cuts its documents.
        cum_seqlens_rows: The length that cum_seqlens is padded to. 0: all that its field holds.
    """

    tokens: int
    sequence_length: int = 0
    cum_seqlens_rows: int = 0


@dataclass(frozen=True)
class TokenBatch:
    """Tensors by field: on the device, and in pinned memory, readable while they are held."""

    device: dict[str, torch.Tensor]
    host: dict[str, torch.Tensor]
    index: int
    epoch: int

    def __getitem__(self, field: str) -> torch.Tensor:
        return self.device[field]

    @property
    def inputs(self) -> torch.Tensor:
        return self.device["inputs"]

    @property
    def targets(self) -> torch.Tensor:
        return self.device["targets"]

    @property
    def cum_seqlens(self) -> torch.Tensor:
        return self.device["cum_seqlens"]


def _to_size(size: BatchSize | int) -> BatchSize:
    size = size if isinstance(size, BatchSize) else BatchSize(size)
    if not all(hasattr(n, "__index__") and 0 <= n < 2**63 for n in size):
        raise InvalidArgumentError(f"{size} must hold whole numbers, none of them negative")
    return size


def _rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    launched = os.environ.get("WORLD_SIZE", "")
    if launched.isdecimal() and int(launched) > 1:
        raise InvalidArgumentError(
            f"WORLD_SIZE is {launched}, but torch.distributed is not initialized, so every process "
            "would read the same batches; call init_process_group first, or give rank and "
            "world_size"
        )
    return 0, 1


class _Hook:
    """Runs `derive` for the loader's thread, and keeps what it raised."""

    def __init__(self, derive: Derive, dtypes: Mapping[str, torch.dtype]) -> None:
        self._derive = derive
        self._dtypes = dtypes
        self.raised: BaseException | None = None
        self.running_on: int | None = None

    def __call__(self, native: _C.Slot, index: int) -> str | None:
        self.running_on = threading.get_ident()
        host = {k: v for k, v in zip(self._dtypes, native.host(), strict=True) if v.numel()}
        try:
            for name, value in self._derive(host, index).items():
                target = Slot(native, self._dtypes).resize(name, value.shape)
                if value.dtype != target.dtype:
                    raise InvalidArgumentError(
                        f'field "{name}" is {value.dtype}, but its slot holds {target.dtype}'
                    )
                target.copy_(value.detach())
        except BaseException as error:
            self.raised = error
            return repr(error)
        finally:
            self.running_on = None
        return None


def _close(native: _C.Loader, hook: _Hook | None) -> None:
    if hook is not None and hook.running_on == threading.get_ident():
        # The garbage collector ran inside `derive`. A thread that the interpreter waits for sees
        # that call end, unless it is too late to start one.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=native.close, daemon=False).start()
            return
    native.close()


class TokenLoader:
    """An iterator of batches that a background thread reads from token files and uploads ahead.

    A batch is ready for work on the stream that was current when it was taken.

    Args:
        runtime: For the device.
        source: A `TokenSource`, or the files for one.
        batch_size: A `BatchSize`, or its tokens.
        rule: "contiguous" as in llm.c, or "document_aligned" as in modded-nanogpt.
        bos_token: Starts each document. With it, batches have cum_seqlens under either rule.
        merge_excess_documents: Lets cum_seqlens's last row cover the documents that it has no
            rows for, which are otherwise an error.
        rank: Given with `world_size`. By default `torch.distributed`'s, or 0.
        world_size: By default `torch.distributed`'s, or 1 unless WORLD_SIZE says that is wrong.
        shuffle_seed: Shuffles each epoch's shards, and the blocks in each. The same on all ranks.
        shuffle_block: Tokens in a block; by default those of the first batch.
        epochs: Passes over the data; by default without end.
        staging: One with `token_fields`, which loaders may share. It must hold the largest batch
            and any derived fields. By default a new one that just fits `batch_size`.
        prefetch: Batches kept ready; by default `loader.prefetch`. With 0 there is no thread.
        derive: Takes a batch's CPU tensors and its index, and returns further fields. It runs on
            the loader's thread, perhaps twice for one batch, and must not call the loader.
        cursor: Where to start; see `seek`.
    """

    def __init__(
        self,
        runtime: Runtime,
        source: TokenSource | Files,
        batch_size: BatchSize | int,
        *,
        rule: Literal["contiguous", "document_aligned"] = "contiguous",
        bos_token: int | None = None,
        merge_excess_documents: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle_seed: int | None = None,
        shuffle_block: int | None = None,
        epochs: int | None = None,
        staging: Staging | None = None,
        prefetch: int | None = None,
        derive: Derive | None = None,
        cursor: bytes | None = None,
    ) -> None:
        if rule not in ("contiguous", "document_aligned"):
            raise InvalidArgumentError(f'rule is {rule!r}; give "contiguous" or "document_aligned"')
        if epochs == 0:
            raise InvalidArgumentError("epochs is 0; give 1 or more, or None for no end")
        if (rank is None) != (world_size is None):
            raise InvalidArgumentError("give both rank and world_size, or neither")
        if rank is None:
            rank, world_size = _rank_and_world_size()
        size = _to_size(batch_size)
        if not isinstance(source, TokenSource):
            source = TokenSource(source)
        if staging is None:
            if bos_token is not None and not size.cum_seqlens_rows:
                raise InvalidArgumentError("with bos_token, give a BatchSize with cum_seqlens_rows")
            staging = runtime.staging(token_fields(max(size.tokens, 1), size.cum_seqlens_rows))
        self._dtypes = {field.name: field.dtype for field in staging.fields}
        self._hook = None if derive is None else _Hook(derive, self._dtypes)
        options = {
            "document_aligned": rule == "document_aligned",
            "bos_token": bos_token,
            "merge_excess_documents": merge_excess_documents,
            "rank": rank,
            "world_size": world_size,
            "shuffle_seed": shuffle_seed,
            "shuffle_block": shuffle_block,
            "epochs": epochs,
            "prefetch": prefetch,
            "derive": self._hook,
            "cursor": cursor,
        }
        self._native = _C.Loader(staging._native, source._native, size, options)
        # This also runs at exit, while the thread can still finish a call of `derive`.
        self._close = weakref.finalize(self, _close, self._native, self._hook)

    def __enter__(self) -> TokenLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> TokenLoader:
        return self

    def __next__(self) -> TokenBatch:
        return self.next()

    def next(self, into: Mapping[str, torch.Tensor] | None = None) -> TokenBatch:
        """Blocks until the next batch has been read. Raises StopIteration after the last epoch.

        `into` gives fixed addresses, as for `Staging.upload`. It fails under graph capture. A call
        that fails consumes nothing, and the next one tries the same batch.
        """
        try:
            batch = self._native.next(None if into is None else dict(into))
        except Error as error:
            if self._hook is not None and repr(self._hook.raised) in str(error):
                raise error from self._hook.raised
            raise
        if batch is None:
            raise StopIteration
        mark_overwritten(into)
        device, host, index, epoch = batch
        filled = [(i, name) for i, name in enumerate(self._dtypes) if host[i].numel()]
        return TokenBatch(
            {name: device[i] for i, name in filled},
            {name: host[i] for i, name in filled},
            index,
            epoch,
        )

    @property
    def batch_size(self) -> BatchSize:
        return BatchSize(*self._native.batch_size())

    def set_batch_size(self, size: BatchSize | int) -> None:
        """Applies from the very next batch. A number changes only the tokens."""
        if not isinstance(size, BatchSize):
            size = self.batch_size._replace(tokens=size)
        self._native.set_batch_size(_to_size(size))

    def cursor(self) -> bytes:
        """The place after the last batch taken, for a checkpoint. It is the same on every rank."""
        return self._native.cursor()

    def seek(self, cursor: bytes) -> None:
        """Goes on from `cursor`, at its batch size. Refuses one from other data or settings."""
        self._native.seek(cursor)

    def state_dict(self) -> dict[str, Any]:
        return {"cursor": self.cursor()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seek(state["cursor"])

    def stats(self) -> dict[str, int]:
        """What was taken, and how often and how long the trainer waited for the reading."""
        names = ("batches", "tokens", "starvations", "starved_ns")
        return dict(zip(names, self._native.stats(), strict=True))

    def close(self) -> None:
        """Stops the thread. Dropping the loader does that too, unless `derive` refers to it."""
        self._close()
