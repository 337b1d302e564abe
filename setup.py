"""Builds ferry-torch: libferry.so and ferryctl with Bazel, the extension with the system compiler.

Environment variables:
    FERRY_LIBRARY      A libferry.so to package, in place of running Bazel. packaged_ferryctl
                       is taken from the same folder, if it is there.
    FERRY_BAZEL_FLAGS  Bazel's flags. Unset: those that build for the same cards as PyTorch.
    CXX, MAX_JOBS      The compiler, and how many copies of it run at once.
"""

import concurrent.futures
import filecmp
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import setuptools  # type: ignore[import-untyped]
from setuptools.command.build_ext import build_ext  # type: ignore[import-untyped]

try:
    import torch
except ImportError:
    sys.exit(
        "ferry-torch is compiled against the installed PyTorch. Install PyTorch, then run "
        "`pip install --no-build-isolation` on this folder or URL."
    )

ROOT = Path(__file__).resolve().parent
TORCH = Path(torch.__file__).parent
MINIMUM_TORCH = (2, 10)
# Each group is compiled as one file, because parsing PyTorch's headers takes most of the time.
SOURCE_GROUPS = [
    sorted(Path("runtime/torch/bindings").glob("*.cc")),
    sorted(Path("runtime/torch/recording").glob("*.cc")),
    sorted(Path("runtime/torch/streaming").glob("*.cc")),
    sorted(set(Path("runtime/torch").glob("*.cc")) - {Path("runtime/torch/libtorch_hooks.cc")}),
]
HEADER_FOLDERS = [
    "runtime/c_api",
    "runtime/torch",
    "runtime/torch/bindings",
    "runtime/torch/recording",
    "runtime/torch/streaming",
]


def run(*command: str | Path) -> str:
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"ferry-torch: {error}")


def update(source: Path, target: Path) -> None:
    """Copies a file unless that would change nothing but its date."""
    if not (target.exists() and filecmp.cmp(source, target, shallow=False)):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copyfile(source, target)


def match_pytorch() -> list[str]:
    """Chooses a toolkit, and returns Bazel's flags, for the drivers and cards of PyTorch."""
    if not torch.version.cuda:
        return ["--config=nocuda"]
    major = torch.version.cuda.partition(".")[0]
    toolkit = os.environ["CUDA_HOME"] = run("bash", "tools/scripts/cuda_toolkit", major).strip()
    choose = runpy.run_path(str(ROOT / "runtime/torch/architectures.py"))["choose"]
    # Unlike torch.cuda.get_arch_list(), this answers on a machine with no GPU.
    cards = torch._C._cuda_getArchFlags() or ""
    chosen = choose(cards, run(f"{toolkit}/bin/nvcc", "--list-gpu-code"))
    if not chosen:
        sys.exit(
            f"ferry-torch: {toolkit} can build for none of PyTorch's cards ({cards}); "
            f"point CUDA_HOME at a toolkit of CUDA {torch.version.cuda}"
        )
    return ["--//third_party:cuda_archs=" + ",".join(map(str, chosen))]


def build_binaries() -> list[Path]:
    """libferry.so, and then the ferryctl program if there is one."""
    if prebuilt := os.environ.get("FERRY_LIBRARY"):
        if not Path(prebuilt).is_file():
            sys.exit(f"ferry-torch: FERRY_LIBRARY is {prebuilt}, which is not a file")
        return [
            Path(prebuilt).resolve(),
            *Path(prebuilt).absolute().parent.glob("packaged_ferryctl"),
        ]
    given = os.environ.get("FERRY_BAZEL_FLAGS")
    flags = match_pytorch() if given is None else shlex.split(given)
    # pip may delete this folder next, so Bazel's server should not linger.
    bazel = ["tools/bazel", "--max_idle_secs=600"]
    targets = ["runtime/c_api:libferry.so", "tools/ferryctl:packaged_ferryctl"]
    run("bash", *bazel, "build", *flags, *(f"//{target}" for target in targets))
    return [ROOT / "bazel-bin" / target.replace(":", "/") for target in targets]


def package_binaries(binaries: list[Path], folder: Path) -> None:
    """Copies the binaries, and the libraries that they need and no system has."""
    library, *programs = binaries
    files = {"libferry.so": library} | {program.name: program for program in programs}
    for binary in binaries:
        listing = run("ldd", binary)
        if missing := re.findall(r"(libabsl\S+) => not found", listing):
            sys.exit(f"ferry-torch: {binary} needs {missing[0]}; put it in the same folder")
        for name, path in re.findall(r"(libabsl\S+) => (/.*) \(0x", listing):
            files[name] = Path(path)
    shutil.rmtree(folder, ignore_errors=True)
    for name, source in files.items():
        update(source, folder / name)
    for program in programs:
        (folder / program.name).chmod(0o755)


def compiler() -> list[str]:
    """$CXX, the system's compiler, or else the one that tools/bazel installs."""
    if command := shlex.split(os.environ.get("CXX", "")):
        return command
    if found := shutil.which("c++") or shutil.which("g++"):
        return [found]
    prefix = run("bash", "tools/scripts/environment", "env", "third_party/environment.yml").strip()
    return [f"{prefix}/bin/x86_64-conda-linux-gnu-g++"]


def compile_flags(include: Path) -> list[str]:
    system = [TORCH / "include", TORCH / "include/torch/csrc/api/include"]
    system.append(Path(sysconfig.get_path("include")))
    if not (TORCH / "include/pybind11").exists():
        # conda's PyTorch leaves pybind11 in the environment.
        system.append(Path(sys.base_prefix, "include"))
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall"),
        # GCC takes a file that is compiled with another for a header.
        "-Wno-subobject-linkage",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{include}",
        *(f"-isystem{folder}" for folder in system),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def compile_group(command: list[str], sources: list[Path], folder: Path) -> Path:
    """Compiles `sources`, unless the command, PyTorch and the files that it read are unchanged."""
    *others, source = sources
    command = command + [f"-include{path}" for path in others]
    stem = "_".join(source.with_suffix("").parts)
    output, inputs, stamp = (folder / f"{stem}.{suffix}" for suffix in ("o", "d", "stamp"))
    signature = f"{command} {torch.__version__}"
    if stamp.exists() and stamp.read_text() == signature:
        names = shlex.split(inputs.read_text().replace("\\\n", " "))[1:]
        built = output.stat().st_mtime_ns
        if all(os.path.exists(name) and os.stat(name).st_mtime_ns < built for name in names):
            return output
    stamp.unlink(missing_ok=True)
    run(*command, "-MMD", "-MF", inputs, "-c", source, "-o", output)
    stamp.write_text(signature)
    return output


class BuildExtension(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        extension = Path(self.get_ext_fullpath("ferry._C")).resolve()
        scratch = Path(self.build_temp).resolve()
        package_binaries(build_binaries(), extension.parent / "lib")

        for folder in HEADER_FOLDERS:
            for header in Path(folder).glob("*.h"):
                update(header, scratch / "include/ferry" / header)
        cxx = compiler()
        command = cxx + compile_flags(scratch / "include")
        jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            objects = list(
                pool.map(lambda group: compile_group(command, group, scratch), SOURCE_GROUPS)
            )

        # PyTorch's libraries are loaded by the time that the extension is.
        folders = [extension.parent / "lib", TORCH / "lib", Path(sys.base_prefix, "lib")]
        libraries = ["ferry", "c10", "torch_cpu", "torch_python", "dl"]
        run(
            *cxx,
            *objects,
            *("-shared", "-s", "-o", str(extension), "-Wl,-rpath,$ORIGIN/lib"),
            *(f"-L{folder}" for folder in folders),
            *(f"-l{library}" for library in libraries),
        )
        versions = {"ferry": self.distribution.get_version(), "torch": str(torch.__version__)}
        extension.with_name("build.json").write_text(json.dumps(versions))


if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < MINIMUM_TORCH:
    sys.exit(f"ferry-torch needs PyTorch 2.10 or later, and this is {torch.__version__}")

setuptools.setup(
    install_requires=[f"torch=={torch.__version__.partition('+')[0]}"],
    ext_modules=[
        setuptools.Extension("ferry._C", [str(f) for group in SOURCE_GROUPS for f in group])
    ],
    cmdclass={"build_ext": BuildExtension},
)
