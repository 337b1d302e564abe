"""The `ferryctl` command. It lies outside the package, so that it does not import PyTorch."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).with_name("ferry") / "lib/packaged_ferryctl"
    if not program.exists():
        sys.exit(
            "ferryctl: this package was built from a FERRY_LIBRARY with no packaged_ferryctl "
            "beside it; build //tools/ferryctl:packaged_ferryctl, put it there and install again"
        )
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, ["ferryctl", *sys.argv[1:]])
