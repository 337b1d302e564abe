"""Chooses the GPU architectures that setup.py builds for."""

import re


def _capabilities(names: str) -> set[int]:
    return {int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", names)}


def choose(pytorch: str, toolkit: str) -> list[int]:
    """The fewest compute capabilities that cover PyTorch's cards, as far as the toolkit can.

    Both arguments list names such as sm_80. Code for one capability also runs on the later
    ones of its major version.
    """
    wanted, possible = _capabilities(pytorch), _capabilities(toolkit)
    chosen = set()
    for capability in wanted:
        family = {other for other in possible if other // 10 == capability // 10}
        if family:
            first = min(other for other in wanted if other // 10 == capability // 10)
            chosen.add(max((other for other in family if other <= first), default=min(family)))
    return sorted(chosen)
