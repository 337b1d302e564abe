"""Checks the format of every source file, lints it, and checks the layering."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import build_files
import clang_tidy
import layering

ROOT = Path(__file__).resolve().parents[2]
CXX_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h")
TORCH_PACKAGE = "runtime/torch/"
IMPORTS_TORCH = re.compile(r"^\s*(import|from) (ferry|matplotlib|torch)\b", re.MULTILINE)
# The native-* ones would have Bazel download what it has built in; the others
# would demand a section for every argument of a one-line docstring.
BUILDIFIER_WARNINGS = (
    "--warnings=-native-sh-binary,-native-sh-library,-native-sh-test,-native-py,"
    "-native-cc-common,-native-cc-info,"
    "-function-docstring-args,-function-docstring-return"
)


def source_files(paths: Sequence[Path]) -> list[str]:
    """Lists the files under `paths` that git does not ignore, relative to the root."""
    listing = subprocess.run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    if listing.returncode:
        sys.exit(f"lint: needs a git checkout: {listing.stderr.strip()}")
    files = {name for name in listing.stdout.split("\0") if (ROOT / name).is_file()}
    chosen: set[str] = set()
    for path in paths:
        inside = {name for name in files if (ROOT / name).is_relative_to(path.resolve())}
        if not inside:
            sys.exit(f"lint: no source file of the checkout is at {path}")
        chosen |= inside
    return sorted(chosen)


def run(tool: str, options: Sequence[str], files: Sequence[str]) -> bool:
    program = Path(os.environ["FERRY_LINT_PREFIX"], "bin", tool)
    return not files or subprocess.call([program, *options, *files], cwd=ROOT) == 0


def torch_python() -> str:
    """Returns an interpreter that can import torch, installing one on first use."""
    command = [str(ROOT / TORCH_PACKAGE / "run_tests"), "--print-python"]
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]


def has_shebang(name: str, interpreter: bytes) -> bool:
    with (ROOT / name).open("rb") as file:
        line = file.readline(100)
    return line.startswith(b"#!") and interpreter in line


def python_files(files: Sequence[str]) -> list[str]:
    return [f for f in files if f.endswith((".py", ".pyi")) or has_shebang(f, b"python")]


def check_clang_format(files: Sequence[str], fix: bool) -> bool:
    options = ["-i"] if fix else ["--dry-run", "--Werror"]
    return run("clang-format", options, [f for f in files if f.endswith((*CXX_SUFFIXES, ".proto"))])


def check_buildifier(files: Sequence[str], fix: bool) -> bool:
    starlark = [f for f in files if f.endswith((".bazel", ".bzl", "WORKSPACE", ".BUILD"))]
    if fix:
        run("buildifier", ["--mode=fix", "--lint=fix", BUILDIFIER_WARNINGS], starlark)
    return run("buildifier", ["--mode=check", "--lint=warn", BUILDIFIER_WARNINGS], starlark)


def check_ruff(files: Sequence[str], fix: bool) -> bool:
    python = python_files(files)
    quiet = ["--quiet", "--no-cache"]
    if fix:
        run("ruff", ["check", *quiet, "--fix-only"], python)
    formatted = run("ruff", ["format", *quiet, *([] if fix else ["--diff"])], python)
    return run("ruff", ["check", *quiet, "--output-format=concise"], python) and formatted


def check_shellcheck(files: Sequence[str], fix: bool) -> bool:
    scripts = [f for f in files if f.endswith(".sh") or has_shebang(f, b"sh")]
    return run("shellcheck", ["--external-sources", "--format=gcc"], scripts)


def by_folder(files: Sequence[str]) -> list[list[str]]:
    """The package, and each folder of scripts: their module names may clash in one mypy run."""
    groups: dict[Path, list[str]] = {}
    for file in files:
        folder = Path(TORCH_PACKAGE) if file.startswith(TORCH_PACKAGE) else Path(file).parent
        groups.setdefault(folder, []).append(file)
    return list(groups.values())


def check_mypy(files: Sequence[str], fix: bool) -> bool:
    typed = [f for f in python_files(files) if not f.startswith("tests/")]
    with_torch = [
        f
        for f in typed
        if f.startswith(TORCH_PACKAGE) or IMPORTS_TORCH.search((ROOT / f).read_text())
    ]
    plain = [f for f in typed if f not in with_torch]
    cache = Path(os.environ["FERRY_CACHE_DIR"], "mypy")
    options = ["--no-error-summary", "--scripts-are-modules"]
    passed = run("mypy", [*options, f"--cache-dir={cache}/plain"], plain)
    if with_torch:
        options += [f"--cache-dir={cache}/torch", f"--python-executable={torch_python()}"]
        for group in by_folder(with_torch):
            passed &= run("mypy", options, group)
    return passed


def check_layering(files: Sequence[str], fix: bool) -> bool:
    paths = [ROOT / package / build_files.BUILD_FILE for package in build_files.packages(ROOT)]
    before = {path: path.read_bytes() for path in paths}
    problems = layering.check(ROOT, only=files, fix=fix)
    # Deps are added unformatted, and to BUILD files that need not be among `files`.
    edited = [str(path) for path, text in before.items() if path.read_bytes() != text]
    run("buildifier", ["--mode=fix"], edited)
    for problem in problems:
        print(problem)
    return not problems


def check_clang_tidy(files: Sequence[str], fix: bool) -> bool:
    cxx = [f for f in files if f.endswith(CXX_SUFFIXES)]
    return clang_tidy.check(ROOT, cxx, torch_python)


CHECKS: dict[str, Callable[[Sequence[str], bool], bool]] = {
    "layering": check_layering,
    "buildifier": check_buildifier,
    "clang-format": check_clang_format,
    "ruff": check_ruff,
    "shellcheck": check_shellcheck,
    "mypy": check_mypy,
    "clang-tidy": check_clang_tidy,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/lint", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="files or folders (default: all)")
    parser.add_argument("--fix", action="store_true", help="format, and add missing Abseil deps")
    parser.add_argument("--fast", action="store_true", help="leave out clang-tidy")
    parser.add_argument("--only", action="append", choices=CHECKS, help="run only this check")
    args = parser.parse_args()

    files = source_files(args.paths or [ROOT])
    failed = False
    for name, check in CHECKS.items():
        if name not in (args.only or CHECKS) or (args.fast and name == "clang-tidy"):
            continue
        start = time.monotonic()
        try:
            passed = check(files, args.fix)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"{name}: {error}")
            passed = False
        failed |= not passed
        verdict = "ok" if passed else "FAILED"
        print(f"{name}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
