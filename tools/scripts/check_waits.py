"""Leaves out each wait in the library in turn, and demands that a test fails.

A wait is a call of WaitFor, TimedWaitFor, Synchronize, RecordFence or
RecordStream, unless it passes on its caller's `site`. Nothing is recompiled:
the `sim` back end skips the call that FERRY_SIM_OMIT_WAIT names.
"""

import argparse
import concurrent.futures
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ["autograd_hooks", "loader", "memory", "runtime"]
TESTS = r'kind(cc_test, //tests/...) - attr(tags, "[\[ ](requires-gpu|manual)[,\]]", //tests/...)'
TIMEOUT_SECONDS = 300

NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
WAIT = re.compile(r"\b(?:WaitFor|TimedWaitFor|Synchronize|RecordFence|RecordStream)\(")
# What stands before the name in a declaration: a type, or a class and "::".
DECLARATION = re.compile(r"(?:::|(?<!\breturn)(?<!\belse)(?<=[\w])\s+|[^-]>\s+)$")


class CheckError(Exception):
    """The check itself could not run."""


@dataclasses.dataclass(frozen=True)
class Site:
    """A wait in the source."""

    path: str
    line: int
    # A compiler may give any line of the statement as the call's, if it is in a macro.
    statement: range
    text: str


@dataclasses.dataclass(frozen=True)
class Case:
    """A test case that reaches a wait."""

    program: Path
    name: str


Reach = dict[tuple[str, int], list[Case]]


def closing_parenthesis(code: str, start: int) -> int:
    depth = 1
    for index in range(start, len(code)):
        depth += {"(": 1, ")": -1}.get(code[index], 0)
        if depth == 0:
            return index
    return len(code)


def find_sites(path: str, source: str) -> list[Site]:
    code = NOT_CODE.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), source)

    def line_of(offset: int) -> int:
        return code.count("\n", 0, offset) + 1

    sites = []
    for match in WAIT.finditer(code):
        before = code[: match.start()]
        end = closing_parenthesis(code, match.end())
        forwards = code[match.end() : end].split(",")[-1].strip() == "site"
        if forwards or DECLARATION.search(before[-200:]):
            continue
        opening = before[max(before.rfind(mark) for mark in ";{}") + 1 :].lstrip()
        last = min(index for mark in ";{" if (index := (code + mark).find(mark, end)) >= 0)
        line = line_of(match.start())
        statement = range(line_of(match.start() - len(opening)), line_of(last) + 1)
        sites.append(Site(path, line, statement, source.splitlines()[line - 1].strip()))
    return sites


def library_sites(root: Path) -> list[Site]:
    files = (file for folder in LIBRARY for file in sorted((root / folder).rglob("*")))
    return [
        site
        for file in files
        if file.suffix in {".cc", ".h", ".cu", ".cuh"}
        for site in find_sites(str(file.relative_to(root)), file.read_text())
    ]


def build_tests() -> list[Path]:
    bazel = ROOT / "tools/bazel"
    query = subprocess.run(
        [bazel, "query", TESTS], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False
    )
    labels = query.stdout.split()
    flags = os.environ.get("FERRY_BAZEL_FLAGS", "").split()
    flags.append("--skip_incompatible_explicit_targets")  # Those that need LibTorch, say.
    if query.returncode or subprocess.call([bazel, "build", *flags, *labels], cwd=ROOT):
        raise CheckError("the tests do not build")
    paths = (ROOT / "bazel-bin" / label.removeprefix("//").replace(":", "/") for label in labels)
    return [path for path in paths if path.exists()]


def run_test(program: Path, cases: str, omit: str | None = None) -> tuple[bool, str]:
    """Returns whether it passed, and its output with the waits reached among the lines."""
    runfiles = Path(f"{program}.runfiles")
    folders = [runfiles / name for name in ("ferry", "_main") if (runfiles / name).is_dir()]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        environment = {
            **os.environ,
            "TEST_SRCDIR": str(runfiles),
            "TEST_TMPDIR": scratch,
            "TEST_WORKSPACE": folders[0].name if folders else "",
            **({"FERRY_SIM_OMIT_WAIT": omit} if omit else {"FERRY_SIM_WAIT_LOG": str(log)}),
        }
        with log.open("ab") as output:
            try:
                passed = not subprocess.call(
                    [program, f"--gtest_filter={cases}", "--gtest_fail_fast", "--gtest_color=no"],
                    cwd=folders[0] if folders else scratch,
                    env=environment,
                    stdout=output,
                    stderr=output,
                    timeout=TIMEOUT_SECONDS,
                )
            except subprocess.TimeoutExpired:
                passed = False
        return passed, log.read_text(errors="replace")


def survey(program: Path) -> Reach:
    """Runs a program with every wait in place, to learn which cases reach which."""
    passed, output = run_test(program, "-*/host")
    if not passed:
        ending = output.partition("[  FAILED  ]")[0][-2000:]
        raise CheckError(f"{program} fails with no wait left out:\n{ending}")
    reach: Reach = {}
    name = None
    for line in output.splitlines():
        if started := re.fullmatch(r"\[ RUN +\] (\S+)", line):
            name = started[1]
        elif name and (site := re.fullmatch(r"(?:\S*/ferry/|\./)?(\S+):(\d+)", line)):
            cases = reach.setdefault((site[1], int(site[2])), [])
            if Case(program, name) not in cases[-1:]:
                cases.append(Case(program, name))
    return reach


def judge(site: Site, sites: list[Site], reach: Reach) -> tuple[bool, str]:
    """Returns whether a test notices the wait's absence, and which; or else why not."""
    if sum(other.path == site.path and other.line in site.statement for other in sites) > 1:
        return False, "it shares a statement with another wait; give each its own"
    line = next((line for line in site.statement if (site.path, line) in reach), None)
    if line is None:
        return False, "no test on sim reaches it"
    programs: dict[Path, list[str]] = {}
    for case in reach[site.path, line]:
        programs.setdefault(case.program, []).append(case.name)
    # A folder's own tests are the likeliest to notice.
    mirror = f"tests/{Path(site.path).parent}"
    for program in sorted(programs, key=lambda p: (not str(p.parent).endswith(mirror), p)):
        passed, output = run_test(program, ":".join(programs[program]), f"{site.path}:{line}")
        if not passed:
            started = re.findall(r"^\[ RUN +\] (\S+)", output, re.MULTILINE)
            failed = re.findall(r"^\[  FAILED  \] ([^\s,]+)", output, re.MULTILINE)
            if not started:
                raise CheckError(f"{program} did not start:\n{output[-2000:]}")
            return True, f"{program.name} {failed[0] if failed else started[-1]}"
    return False, f"the {len(reach[site.path, line])} cases that reach it pass without it"


def check(sites: list[Site], programs: list[Path]) -> int:
    """Prints a verdict on each site, and returns how many no test needs."""
    with_sim = [p.absolute() for p in programs if b"FERRY_SIM_OMIT_WAIT" in p.read_bytes()]
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        reach: Reach = {}
        for found in pool.map(survey, with_sim):
            for key, cases in found.items():
                reach.setdefault(key, []).extend(cases)
        missed = 0
        verdicts = pool.map(lambda site: judge(site, sites, reach), sites)
        for site, (noticed, detail) in zip(sites, verdicts, strict=True):
            print(f"{'ok  ' if noticed else 'FAIL'} {site.path}:{site.line}: {detail}", flush=True)
            if not noticed:
                print(f"         {site.text}")
                missed += 1
    print(f"{len(sites)} waits, {len(sites) - missed} needed by a test, {missed} not")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/scripts/check_waits", description=__doc__)
    parser.add_argument("paths", nargs="*", help="check only the waits in these files or folders")
    parser.add_argument("--list", action="store_true", help="list the waits and stop")
    parser.add_argument(
        "--tests",
        nargs="+",
        type=Path,
        metavar="PROGRAM",
        help="use these built test programs, instead of building and using all",
    )
    options = parser.parse_args()
    wanted = [Path(path).resolve() for path in options.paths] or [ROOT]
    sites = [s for s in library_sites(ROOT) if any(map((ROOT / s.path).is_relative_to, wanted))]
    try:
        if not sites:
            raise CheckError("found no wait to check")
        if options.list:
            print(*(f"{site.path}:{site.line}: {site.text}" for site in sites), sep="\n")
            return 0
        return 1 if check(sites, options.tests or build_tests()) else 0
    except (CheckError, OSError) as error:
        print(f"check_waits: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
