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
    chosen = []
    for major in sorted({each // 10 for each in wanted} & {each // 10 for each in possible}):
        first = min(each for each in wanted if each // 10 == major)
        family = [each for each in possible if each // 10 == major]
        chosen.append(max((each for each in family if each <= first), default=min(family)))
    return chosen
