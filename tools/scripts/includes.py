"""Reads the includes of C++ files and the imports of schemas."""

import os
import re
from pathlib import Path

_INCLUDE = re.compile(r'\s*(?:#\s*include|import(?:\s+public)?)\s*["<]([^">]+)[">]')
_CUDA_HEADER = re.compile(
    r"(cuda|cublas|cudnn|nccl|nvml|cooperative_groups|driver_types|vector_types)\w*\.h$"
    r"|(cub|cuda|nvtx3|thrust|cooperative_groups)/"
)


def is_cuda_header(header: str) -> bool:
    return bool(_CUDA_HEADER.match(header))


def read_includes(path: Path) -> list[tuple[int, str]]:
    """Returns each include as its line number and its text."""
    lines = path.read_text(errors="replace").splitlines()
    matches = ((number, _INCLUDE.match(line)) for number, line in enumerate(lines, 1))
    return [(number, match[1]) for number, match in matches if match]


def resolve(root: Path, includer: str, header: str) -> str | None:
    """Returns the file of the checkout that an include means; for x.pb.h, its schema."""
    header = re.sub(r"\.pb\.h$", ".proto", header)
    beside = os.path.normpath(Path(includer).parent / header)
    candidates = [beside, header.removeprefix("ferry/")]
    return next((name for name in candidates if (root / name).is_file()), None)


def reachable_includes(root: Path, name: str) -> list[str]:
    """Returns `name` and every file of the checkout that it includes, directly or not."""
    found = [name]
    for path in found:  # Grows as it is read.
        for _, header in read_includes(root / path):
            included = resolve(root, path, header)
            if included and included not in found:
                found.append(included)
    return found
