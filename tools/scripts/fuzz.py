"""Runs the targets of tests/fuzz under libFuzzer, with ASan and UBSan.

It builds each target's ordinary test, compiles the parser again with instrumentation, and links
that ahead of the rest. The pinned GCC compiles; Clang only supplies libFuzzer and links.
"""

import argparse
import dataclasses
import fnmatch
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "tests/fuzz"
HOOKS = f"{PACKAGE}/coverage_hooks.cc"

_MESSAGES = ["runtime/config.cc", "runtime/io/*", "memory/base/byte_size.cc", "memory/dtype.cc"]
_PLANNING = [
    f"autograd_hooks/{name}" for name in ["planning/*", "prediction.cc", "step_profile.cc"]
]
# The sources to instrument, among those that the target depends on.
TARGETS = {
    "byte_size": ["memory/base/byte_size.cc"],
    "coded_data": ["memory/codec/*"],
    "config": [*_MESSAGES, "loader/batch_schema.cc", "memory/buffers/buffer_registry.cc"],
    "cursor": ["runtime/cursor.cc", "loader/batching/plan_checks.cc"],
    "profile": [*_MESSAGES, *_PLANNING, "runtime/profile.cc"],
    "safetensors": ["memory/residency/*", "memory/tensor.cc"],
    "token_header": ["memory/base/byte_source.cc", "loader/formats/*"],
}

# These follow the flags of --config=asan, and so win.
SANITIZE = ["-O1", "-w", "-D_GLIBCXX_ASSERTIONS", "-fsanitize=float-cast-overflow"]
COVERAGE = ["-fsanitize-coverage=trace-pc,trace-cmp"]
RUN_ENVIRONMENT = {
    "ASAN_OPTIONS": "detect_container_overflow=0",
    "UBSAN_OPTIONS": "print_stacktrace=1:abort_on_error=1",
}


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def sanitizer_flags() -> list[str]:
    """Those of --config=asan, without which instrumented code and the prebuilt Abseil disagree."""
    lines = re.findall(r"^build:(?:sanitizer|asan) .*", (ROOT / ".bazelrc").read_text(), re.M)
    return re.findall(r"--copt=(\S+)", " ".join(lines)) + SANITIZE


def label(target: str) -> str:
    return f"//{PACKAGE}:{target}_fuzz"


def after(arguments: list[str], flag: str) -> str:
    return arguments[arguments.index(flag) + 1]


def without(arguments: list[str], *flags: str) -> list[str]:
    """Leaves out each of the flags, and the value that follows it."""
    return [
        argument
        for argument, before in zip(arguments, ["", *arguments], strict=False)
        if argument not in flags and before not in flags
    ]


def find_libfuzzer(clang: str) -> Path:
    if shutil.which(clang):
        machine = platform.machine()
        for name in [f"libclang_rt.fuzzer-{machine}.a", f"{machine}*/libclang_rt.fuzzer.a"]:
            for found in Path(output_of(clang, "-print-resource-dir")).rglob(name):
                return found
    sys.exit(f"found no {clang} with libFuzzer; on Debian: apt install clang libclang-rt-dev")


@dataclasses.dataclass
class Builder:
    """Replays Bazel's own commands with other flags."""

    folder: Path
    clang: str
    libfuzzer: Path
    execution_root: Path
    actions: list[list[str]]

    def compile(self, command: list[str], flags: list[str]) -> str:
        command = without(command, "-o", "-MF", "-include") + flags
        digest = hashlib.sha256(repr(command).encode()).hexdigest()[:16]
        output = self.folder / "objects" / f"{digest}.o"
        if not self.is_fresh(output):
            print(f"compiling {after(command, '-c')}", flush=True)
            output.parent.mkdir(exist_ok=True)
            subprocess.check_call([*command, "-MD", "-o", output], cwd=self.execution_root)
        return str(output)

    def is_fresh(self, output: Path) -> bool:
        try:
            listed = output.with_suffix(".d").read_text().replace("\\\n", " ").split()[1:]
            built = output.stat().st_mtime
            return all((self.execution_root / name).stat().st_mtime < built for name in listed)
        except FileNotFoundError:
            return False

    def build(self, target: str) -> tuple[Path, Path]:
        """Returns the fuzzer and the ordinary test."""
        test = f"{PACKAGE}/{target}_fuzz"
        link = next(a for a in self.actions if after(a, "-o").endswith(f"/bin/{test}"))
        objects = []
        for command in (a for a in self.actions if "-c" in a):
            source = after(command, "-c")
            # Bazel compiles package/_objs/name/x.o into package/libname.a.
            package, _, rest = after(command, "-o").partition("/_objs/")
            linked = f"{package}/lib{rest.split('/')[0]}.a" in link
            wanted = any(fnmatch.fnmatch(source, pattern) for pattern in TARGETS[target])
            if source == HOOKS:
                objects.append(self.compile(command, []))
            elif source == f"{test}.cc" or (linked and wanted):
                objects.append(self.compile(command, sanitizer_flags() + COVERAGE))
        # The test's own objects and its main function give way to libFuzzer.
        libraries = [
            argument
            for argument in without(link[1:], "-o")
            if not argument.endswith((".o", ".lo")) and "_main" not in Path(argument).name
        ]
        fuzzer = self.folder / target / "fuzzer"
        prefix = os.environ["FERRY_PREFIX"]
        command = [self.clang, "-o", str(fuzzer), f"-L{prefix}/lib", "-Wl,--no-as-needed"]
        command += ["-l:libasan.so", "-l:libubsan.so", "-Wl,--wrap=__sanitizer_cov_trace_pc"]
        command += [*objects, str(self.libfuzzer), *libraries]
        subprocess.check_call(command, cwd=self.execution_root)
        return fuzzer, self.execution_root / after(link, "-o")


def mirror_execution_root(folder: Path) -> Path:
    """Bazel's own changes with each command, and another may run while this does."""
    outputs = (ROOT / "bazel-out").resolve()
    links = {path.name: path for path in ROOT.iterdir()}
    links |= {"bazel-out": outputs, "external": outputs.parents[2] / "external"}
    root = folder / "root"
    root.mkdir(parents=True, exist_ok=True)
    for name, path in links.items():
        (root / name).unlink(missing_ok=True)
        (root / name).symlink_to(path)
    return root


def prepare(targets: list[str], folder: Path, clang: str) -> Builder:
    libfuzzer = find_libfuzzer(clang)
    bazel = ROOT / "tools/bazel"
    labels = [f"//{PACKAGE}:coverage_hooks", *map(label, targets)]
    subprocess.check_call([bazel, "build", *labels], cwd=ROOT)
    query = f'mnemonic("CppCompile|CppLink", deps({" + ".join(labels)}))'
    graph = json.loads(output_of(bazel, "aquery", "--output=jsonproto", query))
    actions = [a["arguments"] for a in graph["actions"] if "-o" in a["arguments"]]
    return Builder(folder, clang, libfuzzer, mirror_execution_root(folder), actions)


def fuzz(builder: Builder, target: str, seconds: int) -> bool:
    folder = builder.folder / target
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    fuzzer, test = builder.build(target)
    subprocess.check_call(
        [test, "--gtest_filter=*ValidInputs*", "--gtest_brief"],
        env={**os.environ, "FERRY_FUZZ_CORPUS": str(corpus)},
        stdout=subprocess.DEVNULL,
    )
    limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=16384", "-malloc_limit_mb=256"]
    log = folder / "log"
    with log.open("w") as stream:
        result = subprocess.run(
            [fuzzer, *limits, "-close_fd_mask=2", f"-artifact_prefix={folder}/", corpus],
            env={**os.environ, **RUN_ENVIRONMENT},
            stdout=stream,
            stderr=stream,
            check=False,
        )
    lines = log.read_text(errors="replace").splitlines()
    if result.returncode == 0:
        print(f"{target}: {next(line for line in reversed(lines) if 'DONE' in line)}", flush=True)
    else:
        print(f"{target} FAILED; the end of {log}:", *lines[-50:], sep="\n", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/scripts/fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    parser.add_argument("--clang", default="clang++", help="the Clang whose libFuzzer to link")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(os.environ["FERRY_CACHE_DIR"], "fuzz"),
        help="keeps the fuzzers, their corpora and the inputs that failed",
    )
    args = parser.parse_args()
    targets = args.targets or list(TARGETS)
    if unknown := set(targets) - set(TARGETS):
        parser.error(f"no target is named {min(unknown)}; there are {', '.join(TARGETS)}")
    if args.seconds < 1:
        parser.error("--seconds must be at least 1")
    try:
        builder = prepare(targets, args.folder.resolve(), args.clang)
        results = [fuzz(builder, target, args.seconds) for target in targets]
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed with status {error.returncode}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
