"""Where the large tensors of an optimizer's state lie while it is offloaded."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch

from ferry import _C

State: TypeAlias = dict[torch.Tensor, dict[str, Any]]

# Smaller tensors, such as step counts, stay where the optimizer has put them.
_LEAST_BYTES = 1 << 10
_ALIGNMENT = 256


def is_large(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) is torch.Tensor
        and _C.is_plain(value)
        and value.nbytes >= _LEAST_BYTES
    )


@dataclasses.dataclass(eq=False)
class Place:
    """One tensor's place in a part. It stands in the state while nobody is looking."""

    param: torch.Tensor
    key: str
    like: torch.Tensor  # On the meta device.
    offset: int
    # What stands in the state instead, and its address, which an assignment to `.data` changes.
    shown: torch.Tensor | None = None
    address: int = 0

    def view(self, part: torch.Tensor) -> torch.Tensor:
        elements = part[self.offset : self.offset + self.like.nbytes].view(self.like.dtype)
        return elements.as_strided(self.like.shape, self.like.stride())


class Parts:
    """Keeps the large tensors of `state` in the groups of a native `OptimizerState`.

    Between steps each is hidden behind its `Place`, or shown as a CPU tensor.
    """

    def __init__(self, native: _C.OptimizerState, state: State, compresses: bool) -> None:
        self.native, self.state, self._compresses = native, state, compresses
        self.places: dict[int, list[Place]] = {}
        self._is_shown = False

    def adopt(self, params: Iterable[torch.Tensor]) -> None:
        """Makes one part of the large tensors that these parameters' state has."""
        places, tensors, size = [], [], 0
        for param in params:
            for key, value in self.state.get(param, {}).items():
                if is_large(value):
                    places.append(Place(param, key, torch.empty_like(value, device="meta"), size))
                    tensors.append(value)
                    size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        if not places:
            return

        def fill(_: int, part: torch.Tensor) -> None:
            for place, tensor in zip(places, tensors, strict=True):
                place.view(part).copy_(tensor)

        dtype = max(tensors, key=lambda tensor: tensor.nbytes).dtype
        number = self.native.add(size, dtype if self._compresses else None)
        try:
            with torch.no_grad():
                self.native.update([number], fill)
        except BaseException:
            self.native.remove(number)
            raise
        self.places[number] = places
        self._hide(places)

    def update(self, number: int, kernel: Callable[[dict[Place, torch.Tensor]], None]) -> None:
        """Calls `kernel` with the part's tensors on the device."""
        places = self.places[number]
        self.native.update([number], lambda _, part: kernel({p: p.view(part) for p in places}))

    def show(self) -> None:
        """Blocks until the state has current CPU tensors, which may be read and written."""
        if not self._is_shown:
            for number in self.places:
                self._show(number)
            self._is_shown = True

    def _show(self, number: int) -> None:
        part = self.native.host(number)
        for place in self.places[number]:
            entry = self.state.get(place.param, {})
            if entry.get(place.key) is place:
                place.shown = place.view(part)
                place.address = place.shown.data_ptr()
                entry[place.key] = place.shown

    def hide(self) -> None:
        """Gives up the parts whose tensors the program has replaced, and hides the others."""
        self._is_shown = False
        for number, places in list(self.places.items()):
            if all(map(self._is_intact, places)):
                self._hide(places)
            else:
                self.give_up(number)

    def _is_intact(self, place: Place) -> bool:
        value = self.state.get(place.param, {}).get(place.key)
        if value is place or place.shown is None:
            return value is place
        return place.shown.data_ptr() == place.address and value is place.shown

    def _hide(self, places: list[Place]) -> None:
        for place in places:
            self.state[place.param][place.key] = place
            place.shown = None

    def show_what_is_held(self) -> None:
        """A program that holds one parameter's dict can look into it at any time."""
        for number, places in self.places.items():
            # The state refers to it, and so does this call.
            if any(sys.getrefcount(self.state[place.param]) > 2 for place in places):
                self._show(number)

    def give_up(self, number: int) -> None:
        """Leaves the part's tensors in the state as ordinary CPU tensors."""
        self._show(number)
        del self.places[number]
        self.native.remove(number)

    def params_of(self, number: int) -> list[torch.Tensor]:
        return list(dict.fromkeys(place.param for place in self.places[number]))

    def adopted(self) -> Iterator[torch.Tensor]:
        return (place.param for places in self.places.values() for place in places)
