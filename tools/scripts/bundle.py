"""Packs GPU tests, benchmarks and tools into a folder that runs without Bazel.

Copy the folder to a machine with a GPU and call its `run`. That machine needs
the NVIDIA driver and cuBLAS, which is too large to pack.
"""

import argparse
import dataclasses
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIZE_LIMIT = 40 << 20
FOLDERS = ["lib", "runfiles"]
ARCHIVE = "files.tar.gz"
EVERYTHING = r'attr(tags, "[\[ ](requires-gpu|benchmark)[,\]]", //...) + //tools/trainer'
# Every Linux machine has the first group; `run` looks for cuBLAS.
NOT_PACKED = re.compile(r"lib(c|dl|m|pthread|rt|util|cublas|cublasLt|cuda)\.so")


class BundleError(Exception):
    """Something that the user can put right."""


@dataclasses.dataclass(frozen=True)
class Program:
    """An executable target, and how Bazel would call it."""

    label: str
    kind: str
    args: list[str]
    env: list[str]

    @property
    def path(self) -> str:
        return self.label.removeprefix("//").replace(":", "/").lstrip("/")


def bazel(*args: str) -> str:
    result = subprocess.run(
        [ROOT / "tools/bazel", *args], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False
    )
    if result.returncode:
        raise BundleError(f"`bazel {args[0]}` failed")
    return result.stdout


def parse_programs(query_output: str) -> list[Program]:
    """Reads `bazel query --output=streamed_jsonproto`; tests come first."""
    programs = []
    for line in query_output.splitlines():
        rule = json.loads(line)["rule"]
        attributes = {attribute["name"]: attribute for attribute in rule["attribute"]}
        tags = attributes.get("tags", {}).get("stringListValue", [])
        args = attributes.get("args", {}).get("stringListValue", [])
        env = attributes.get("env", {}).get("stringDictValue", [])
        if rule["ruleClass"].endswith("_test"):
            kind = "test"
        else:
            kind = "benchmark" if "benchmark" in tags else "tool"
        programs.append(
            Program(
                label=rule["name"],
                kind=kind,
                args=[
                    word for arg in args for word in shlex.split(expand_paths(arg, rule["name"]))
                ],
                env=[f"{e['key']}={expand_paths(e['value'], rule['name'])}" for e in env],
            )
        )
    return sorted(programs, key=lambda p: (["test", "tool", "benchmark"].index(p.kind), p.label))


def expand_paths(text: str, owner: str) -> str:
    """Replaces $(location X) and $(rootpath X) by the path of X among the runfiles."""

    def path(match: re.Match[str]) -> str:
        label = match[1]
        if not label.startswith("//"):
            label = f"{owner.partition(':')[0]}:{label.lstrip(':')}"
        package, _, name = label.removeprefix("//").partition(":")
        return str(Path(package, name or Path(package).name))

    return re.sub(r"\$\((?:location|rootpath) ([^)]+)\)", path, text)


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def copy_stripped(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if is_elf(source):
        strip = Path(os.environ["FERRY_PREFIX"], "bin/x86_64-conda-linux-gnu-strip")
        subprocess.run([strip, "-o", target, source], check=True)
    else:
        shutil.copyfile(source, target)
    target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)


def shared_libraries(binary: Path) -> dict[str, Path]:
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, check=False).stdout
    found = re.findall(r"^\s*(lib\S+) => (/.*) \(0x", listing, re.MULTILINE)
    return {name: Path(path) for name, path in found if not NOT_PACKED.match(name)}


def runfiles(program: Program) -> dict[str, Path]:
    """Maps names under the runfiles folder to files. It includes the program itself."""
    manifest = ROOT / "bazel-bin" / f"{program.path}.runfiles_manifest"
    entries = (line.partition(" ") for line in manifest.read_text().splitlines())
    return {
        name: Path(source)
        for name, _, source in entries
        if source and "/_solib_" not in name and name != "_repo_mapping"
    }


def pack(programs: list[Program], out: Path) -> None:
    files: dict[str, Path] = {}
    for program in programs:
        for name, source in runfiles(program).items():
            files[f"runfiles/{name}"] = source
    for source in [source for source in files.values() if is_elf(source)]:
        files.update({f"lib/{name}": path for name, path in shared_libraries(source).items()})
    for name, source in files.items():
        copy_stripped(source, out / name)
    lines = [
        shlex.join(["program", p.kind, p.label, *p.env, f"./{p.path}", *p.args]) for p in programs
    ]
    (out / "programs.sh").write_text("\n".join(lines) + "\n")


def clear(out: Path) -> None:
    """Makes `out` a bundle of no programs. Deletes nothing but an earlier bundle's own files."""
    out.mkdir(parents=True, exist_ok=True)
    copy_stripped(ROOT / "tools/scripts/bundle_run.sh", out / "run")
    (out / "programs.sh").write_text("")
    (out / ARCHIVE).unlink(missing_ok=True)
    for folder in folders(out):
        shutil.rmtree(folder)


def folders(out: Path) -> list[Path]:
    return [out / name for name in FOLDERS if (out / name).exists()]


def size_of(out: Path) -> int:
    files = [file for folder in folders(out) for file in folder.rglob("*")]
    files += [out / name for name in ["run", "programs.sh", ARCHIVE]]
    return sum(file.stat().st_size for file in files if file.is_file())


def compress(out: Path) -> None:
    """Replaces the folders by an archive, which `run` unpacks each time."""
    with tarfile.open(out / ARCHIVE, "w:gz", compresslevel=6) as archive:
        for folder in folders(out):
            archive.add(folder, folder.name)
            shutil.rmtree(folder)


def is_bundle(folder: Path) -> bool:
    return (folder / "programs.sh").is_file() and (folder / "run").is_file()


def make_bundle(out: Path, targets: list[str]) -> None:
    if out.exists() and (not out.is_dir() or (any(out.iterdir()) and not is_bundle(out))):
        raise BundleError(f"{out} exists and is not a bundle; name a new or empty folder")
    wanted = " + ".join(f'"{target}"' for target in targets) or EVERYTHING
    query = f'kind("_(test|binary) rule", {wanted})'
    programs = parse_programs(bazel("query", "--output=streamed_jsonproto", query))
    if not programs:
        raise BundleError(f"no test or binary among {wanted}")
    bazel("build", "--keep_going", *[program.label for program in programs])
    clear(out)
    pack(programs, out)
    if size_of(out) >= SIZE_LIMIT:
        compress(out)
    size = size_of(out)
    print(f"{len(programs)} programs, {size / 2**20:.1f} MiB; run them with {out / 'run'}")
    if size >= SIZE_LIMIT:
        raise BundleError(f"the bundle is over {SIZE_LIMIT >> 20} MiB; name fewer targets")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/scripts/bundle", description=__doc__)
    parser.add_argument("out_dir", type=Path, help="a new or empty folder, or an earlier bundle")
    parser.add_argument(
        "targets",
        nargs="*",
        help="labels or patterns (default: every GPU test, every benchmark and the trainer)",
    )
    args = parser.parse_args()
    try:
        make_bundle(args.out_dir, args.targets)
    except (BundleError, OSError) as error:
        sys.exit(f"bundle: {error}")


if __name__ == "__main__":
    main()
