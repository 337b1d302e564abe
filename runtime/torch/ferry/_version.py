"""Refuses a PyTorch that the extension was not compiled for, before it is loaded."""

import json
from pathlib import Path

import torch

_REINSTALL = "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps"


def _read_version() -> str:
    try:
        build = json.loads(Path(__file__).with_name("build.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"{Path(__file__).parent} holds Ferry's source and has not been built; run "
            "`pip install --no-build-isolation .` at the top of the checkout, and import it from "
            "another folder"
        ) from None
    if build["torch"] != str(torch.__version__):
        raise ImportError(
            f"ferry-torch was built for PyTorch {build['torch']}, but this is PyTorch "
            f"{torch.__version__}; build it again with `{_REINSTALL} <Ferry's folder or git URL>`"
        )
    return str(build["ferry"])


__version__ = _read_version()
