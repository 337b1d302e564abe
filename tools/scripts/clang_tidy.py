"""Runs clang-tidy without Bazel, and remembers which inputs have passed.

Every Ferry file compiles with the same flags, given a folder in which `ferry`
is the root of the checkout. So no compilation database is needed.
"""

import concurrent.futures
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from includes import is_cuda_header, reachable_includes, read_includes

TORCH_HEADERS = ("ATen/", "c10/", "pybind11/", "torch/", "Python.h")
_FILES_WORTH_A_PRELUDE = 3
_PRINT_TORCH_INCLUDES = """
import importlib.util, sysconfig
torch = importlib.util.find_spec("torch").submodule_search_locations[0]
print(torch + "/include", torch + "/include/torch/csrc/api/include", sep="\\n")
print(sysconfig.get_path("include"), sysconfig.get_config_var("prefix") + "/include", sep="\\n")
"""


def _common_flags(prefix: Path, scratch: Path) -> list[str]:
    triple = "x86_64-conda-linux-gnu"
    return [
        f"--target={triple}",
        f"--sysroot={prefix / triple}/sysroot",
        f"--gcc-install-dir={next((prefix / 'lib/gcc' / triple).iterdir())}",
        f"-I{scratch}/source",
        f"-isystem{scratch}/generated",
        f"-isystem{prefix}/include",
        "-DPROTOBUF_USE_DLLS",
    ]


def _cuda_flags(cuda: str) -> list[str]:
    if not cuda:
        return ["-DFERRY_WITH_CUDA=0"]
    include = Path(cuda, "targets/x86_64-linux/include")
    if not include.is_dir():
        include = Path(cuda, "include")
    return ["-DFERRY_WITH_CUDA=1", f"-isystem{include}", f"-isystem{include}/cccl"]


def _language_flags(name: str, cuda: str) -> list[str]:
    if name.endswith(".c"):
        return ["-xc", "-std=c11"]
    if name.endswith((".cu", ".cuh")):
        return [
            *["-xcuda", "-std=c++20", "--cuda-host-only", "--cuda-gpu-arch=sm_80", "-nocudalib"],
            *[f"--cuda-path={cuda}", "--no-cuda-version-check", "-Wno-unknown-cuda-version"],
        ]
    return ["-xc++", "-std=c++20", "-Wno-pragma-once-outside-header"]


def _prepare(root: Path, prefix: Path, scratch: Path, schemas: Sequence[str]) -> None:
    for folder in ["source", "generated"]:
        (scratch / folder).mkdir()
    (scratch / "source/ferry").symlink_to(root)
    # Clang's CUDA prelude includes these two, which a toolkit may lack.
    for header in ["curand_mtgp32_kernel.h", "texture_fetch_functions.h"]:
        (scratch / "generated" / header).touch()
    for schema in schemas:
        protoc = [str(prefix / "bin/protoc"), "-I.", f"--cpp_out={scratch}/generated"]
        subprocess.run([*protoc, f"ferry/{schema}"], cwd=scratch / "source", check=True)


def _precompile(root: Path, scratch: Path, kind: str, flags: Sequence[str]) -> list[str]:
    """Parses the headers that most files of a kind include; returns the flags that use them."""
    clang = next(Path(os.environ["FERRY_LINT_PREFIX"], "bin").glob("clang-[0-9]*"))
    header, output = f"third_party/prelude/{kind}_prelude.h", f"{scratch}/{kind}.pch"
    options = ["-xc++-header", "-std=c++20", "-fpch-instantiate-templates", "-o", output]
    subprocess.run([clang, *options, *flags, header], cwd=root, check=True)
    return ["-include-pch", output]


def _translation_units(root: Path, files: Sequence[str]) -> list[str]:
    """A header is checked through the sources that include it, or alone if none does."""
    headers = (".h", ".cuh")
    sources = [f for f in files if not f.endswith(headers)]
    covered = {name for source in sources for name in reachable_includes(root, source)}
    return sources + [f for f in files if f.endswith(headers) and f not in covered]


def _key(root: Path, name: str, inputs: Sequence[str], context: bytes) -> str:
    digest = hashlib.sha256(context + name.encode())
    for path in inputs:
        digest.update(f"\0{path}\0".encode() + (root / path).read_bytes())
    return digest.hexdigest()


def _tidy(root: Path, scratch: Path, name: str, flags: Sequence[str]) -> list[str]:
    """Returns the findings for one translation unit, each with its source excerpt."""
    program = Path(os.environ["FERRY_LINT_PREFIX"], "bin/clang-tidy")
    command = [str(program), "--quiet", f"--config-file={root}/.clang-tidy", name, "--", *flags]
    # A schema's header may also be included as if it lay beside the schema.
    command.append(f"-isystem{scratch}/generated/ferry/{Path(name).parent}")
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return []
    text = result.stdout or f"{name}: clang-tidy failed\n{result.stderr}"
    text = text.replace(f"{scratch}/source/ferry/", "").replace(f"{root}/", "")
    return [part for part in re.split(r"(?m)^(?=\S+:\d+:\d+: error: )", text) if part]


def check(root: Path, files: Sequence[str], torch_python: Callable[[], str]) -> bool:
    """Prints the findings in `files` and the headers that they include."""
    prefix, cuda = Path(os.environ["FERRY_PREFIX"]), os.environ["CUDA_HOME"]
    passed_dir = Path(os.environ["FERRY_CACHE_DIR"], "clang-tidy")
    passed_dir.mkdir(exist_ok=True)
    context = f"{prefix} {cuda} {os.environ['FERRY_LINT_PREFIX']}".encode()
    context += (root / ".clang-tidy").read_bytes() + Path(__file__).read_bytes()

    marks: dict[str, Path] = {}
    schemas: set[str] = set()
    needs_torch: set[str] = set()
    complete = True
    for name in _translation_units(root, files):
        inputs = reachable_includes(root, name)
        included = {header for path in inputs for _, header in read_includes(root / path)}
        if not cuda and (name.endswith((".cu", ".cuh")) or any(map(is_cuda_header, included))):
            print(f"{name}: not checked, for want of CUDA; `tools/bazel build` installs it")
            complete = False
            continue
        mark = passed_dir / _key(root, name, inputs, context)
        if mark.exists():
            continue
        marks[name] = mark
        schemas.update(path for path in inputs if path.endswith(".proto"))
        if any(header.startswith(TORCH_HEADERS) for header in included):
            needs_torch.add(name)

    torch_flags = []
    if needs_torch:
        folders = subprocess.check_output([torch_python(), "-c", _PRINT_TORCH_INCLUDES], text=True)
        torch_flags = [f"-isystem{folder}" for folder in folders.splitlines()]
        # A CPU build of torch has CUDA's headers but not the file that configures them.
        torch_flags += ["-DTORCH_EXTENSION_NAME=_shim", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]

    reported: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        _prepare(root, prefix, scratch, sorted(schemas))
        common = _common_flags(prefix, scratch) + _cuda_flags(cuda)
        extra = dict.fromkeys(needs_torch, torch_flags)
        plain = {name for name in marks if name.endswith(".cc")} - needs_torch
        tests = {name for name in plain if name.startswith("tests/")}
        for kind, names, flags in [
            ("test", tests, []),
            ("library", plain - tests, []),
            ("torch", needs_torch, torch_flags),
        ]:
            if len(names) >= _FILES_WORTH_A_PRELUDE:
                prelude = _precompile(root, scratch, kind, common + flags)
                extra.update(dict.fromkeys(names, flags + prelude))

        def tidy(name: str) -> list[str]:
            flags = _language_flags(name, cuda) + common + extra.get(name, [])
            findings = _tidy(root, scratch, name, flags)
            # A file that was edited meanwhile has not been checked.
            key = _key(root, name, reachable_includes(root, name), context)
            if not findings and key == marks[name].name:
                marks[name].touch()
            return findings

        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for findings in pool.map(tidy, marks):
                for finding in findings:
                    if finding.partition("\n")[0] not in reported:
                        reported.add(finding.partition("\n")[0])
                        print(finding.rstrip(), flush=True)
    return complete and not reported
