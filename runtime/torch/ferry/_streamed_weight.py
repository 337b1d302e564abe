"""One tensor of a streamed block: which of its two homes it shows, and whether it has changed."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ferry import _C, _weights
from ferry.errors import Error

# Note [Away weights]
# Autograd saves views of a weight's device home, which other blocks overwrite in the meantime. The
# views share the weight's version counter. It is raised by this much while the weight is away, so
# that a backward step that would read stale bytes raises instead.
_AWAY = 1_000_000


class StreamedWeight:
    """A parameter or buffer, however many slots hold it.

    Attributes:
        indices: The positions of its leaves in the streamer's tree.
    """

    def __init__(self, name: str, tensor: torch.Tensor, indices: range) -> None:
        self.name = name
        self.tensor = tensor
        self.indices = indices
        self.slots: list[_weights.Slot] = []
        self._dense = _weights.is_dense(tensor)
        self.host = self.device = self._shown = tensor
        # The tensors whose version counters see its changes, at each home.
        self._host_counters: list[torch.Tensor] = []
        self._device_counters: list[torch.Tensor] = []
        self._host_versions: list[int] = []
        self._device_versions: list[int] = []

    def locate(self, streamer: _C.Streamer) -> None:
        hosts, devices = map(iter, zip(*map(streamer.locate, self.indices), strict=True))
        self.host = _weights.rebuild(self.tensor, lambda _: next(hosts))
        self.device = _weights.rebuild(self.tensor, lambda _: next(devices))
        if not self._dense and isinstance(self.tensor, torch.nn.Parameter):
            self.device = torch.nn.Parameter(self.device, requires_grad=False)

    def start(self) -> None:
        """To be called once `tensor` has the value of `host`."""
        if self._dense:
            self._host_counters = self._device_counters = _counted([self.tensor])
        else:
            self.host = self.tensor
            self._host_counters = _counted([self.tensor, *_weights.leaves(self.tensor)])
            self._device_counters = _counted([self.device, *_weights.leaves(self.device)])

    def check(self) -> None:
        """Raises unless it can be brought to the device."""
        if any(slot.table.get(slot.key) is not self._shown for slot in self.slots) or (
            self._dense and self.tensor.data_ptr() != self.host.data_ptr()
        ):
            raise Error(
                f'"{self.name}" has been replaced, moved or converted since streaming began; '
                "close the streamer first, or give it to stream_weights in `keep`"
            )
        if not self._dense and self.tensor.requires_grad and torch.is_grad_enabled():
            raise Error(
                f'"{self.name}" is a tensor subclass, which cannot be trained while it is '
                "streamed; freeze it, or give it to stream_weights in `keep`"
            )

    def show_device(self) -> None:
        if self._dense:
            self.tensor.data = self.device
        else:
            for slot in self.slots:
                slot.table[slot.key] = self.device
        self._device_versions = _versions(self._device_counters)

    def show_host(self) -> None:
        if self._dense:
            self.tensor.data = self.host
        else:
            for slot in self.slots:
                slot.table[slot.key] = self.tensor

    def use_alias(self, wanted: bool) -> None:
        """Gives its modules another object for a frozen weight that is resident, or takes it back.

        A checkpoint keeps such an object itself, and looks at its device once it has recomputed
        all of its blocks. By then the original may be showing the host.
        """
        alias = self.tensor
        if wanted and self._dense and not alias.requires_grad:
            alias = torch.Tensor._make_subclass(type(alias), alias.detach())
            vars(alias).update(vars(self.tensor))
        for slot in self.slots:
            if slot.table.get(slot.key) is self._shown:
                slot.table[slot.key] = alias
        self._shown = alias

    def note_host(self) -> None:
        self._host_versions = _versions(self._host_counters)

    def changed_on_host(self) -> bool:
        return _versions(self._host_counters) != self._host_versions

    def changed_on_device(self) -> bool:
        return _versions(self._device_counters) != self._device_versions


def _counted(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if not tensor.is_inference()]


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def set_away(weights: Sequence[StreamedWeight], away: bool) -> None:
    """See Note [Away weights]. All versions are read first, as weights may share a counter."""
    tensors = [tensor for weight in weights for tensor in weight._device_counters]
    shift = _AWAY if away else -_AWAY
    versions = tuple(version + shift for version in _versions(tensors))
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), versions)
    if away:
        for weight in weights:
            weight.note_host()
