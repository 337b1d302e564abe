"""Checks the rules on who may include and depend on what.

1. A folder uses only the rows of ROWS before its own. Programs may use each other.
   Inside a component, the same holds for the rows of INNER_ROWS.
2. Only the runtime and the programs built on it read protocol buffers.
3. No public header outside memory/device/cuda reaches a CUDA header.
4. Ferry's headers are spelled "ferry/...", the only spelling that a consumer has.
5. Each Abseil header's upstream target is in deps. In the pinned environment all
   of them are one library, so the compiler cannot tell.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from build_files import BUILD_FILE, Target, add_deps, packages, read_targets
from includes import is_cuda_header, reachable_includes, read_includes, resolve

ROWS = [
    ["third_party"],
    ["memory/base"],
    ["memory/device"],
    ["memory"],
    ["memory/buffers", "memory/codec"],
    ["memory/residency"],
    ["loader", "autograd_hooks", "runtime/readback"],
    ["runtime/proto"],
    ["runtime"],
    ["runtime/c_api"],
    ["runtime/torch"],
    ["tools", "examples", "tests"],
]
# The parts of a component: its folders, and the plain headers that they all share. The
# component's other files come last, and may use every part.
INNER_ROWS = {
    "autograd_hooks": [
        ["memory_gauge", "options", "step_profile"],
        ["planning"],
        ["profiling"],
        ["recompute"],
        ["arena", "offload"],
    ],
    "loader": [
        ["batch", "batch_plan", "batch_schema", "token_fields", "token_format"],
        ["deliver", "formats", "pinned_staging"],
        ["token_source"],
        ["batching"],
    ],
    "runtime": [["options"], ["io"], ["trace"], ["stats"]],
}
_ROW_OF = {folder: row for row, folders in enumerate(ROWS) for folder in folders}
_FIRST_PROTO_ROW = _ROW_OF["runtime/proto"]
_FIRST_PROGRAM_ROW = _ROW_OF["tools"]

# Abseil headers whose target is not named after them.
_ABSL_TARGETS = {
    r"base/(attributes|const_init|macros|optimization|port|thread_annotations)": "core_headers",
    r"base/(call_once|casts)": "base",
    r"container/btree_\w+": "btree",
    r"flags/declare": "flag",
    r"flags/usage_config": "config",
    r"random/\w+_distribution": "distributions",
    r"strings/(ascii|charconv|escaping|has_absl_stringify|match|numbers)": "strings",
    r"strings/(strip|substitute)": "strings",
    r"strings/str_(cat|join|replace|split)": "strings",
    r"synchronization/\w+": "synchronization",
    r"time/(civil_time|clock)": "time",
}


def layer_of(path: str) -> str | None:
    """Returns the folder of ROWS that a package or file belongs to."""
    return max((f for f in _ROW_OF if Path(path).is_relative_to(f)), key=len, default=None)


def absl_target(header: str) -> str:
    stem = header.removeprefix("absl/").removesuffix(".h")
    package, _, name = stem.rpartition("/")
    name = next((n for pattern, n in _ABSL_TARGETS.items() if re.fullmatch(pattern, stem)), name)
    return f"@com_google_absl//absl/{package}:{name}"


def _inner_problem(layer: str, user: str, used: str) -> str | None:
    rows = INNER_ROWS.get(layer, [])
    row_of = {part: row for row, parts in enumerate(rows) for part in parts}
    mine, theirs = (Path(Path(name).relative_to(layer).parts[0]).stem for name in (user, used))
    if mine not in row_of or row_of.get(theirs, len(rows)) <= row_of[mine]:
        return None
    return f"{layer}/{mine} may use only the parts beneath it, and {layer}/{theirs} is not one"


def _order_problem(user: str, used: str) -> str | None:
    """Takes two files, or two targets written as paths."""
    mine, theirs = layer_of(user), layer_of(used)
    if mine and mine == theirs:
        return _inner_problem(mine, user, used)
    # The test macros name the test support library.
    if not mine or not theirs or Path(user).parent == Path("third_party/testing"):
        return None
    if _ROW_OF[theirs] < _ROW_OF[mine] or _ROW_OF[mine] == _FIRST_PROGRAM_ROW:
        return None
    return f"{mine} may use only the layers beneath it, and {theirs} is not one"


def _as_path(label: str) -> str:
    """The suffix keeps a target such as //memory:buffers apart from a folder of its name."""
    return label[2:].replace(":", "/") + ".target"


def _check_deps(target: Target, row: int) -> Iterator[str]:
    for dep in target.deps:
        problem = _order_problem(_as_path(f"//{target.package}:{target.name}"), _as_path(dep))
        if dep.startswith("@"):
            reads_protos = dep.startswith("@com_google_protobuf") and row < _FIRST_PROTO_ROW
            problem = "components take plain structs, not protos" if reads_protos else None
        if problem:
            yield f"{target.build_file}: {target.name} depends on {dep}; {problem}"


def _check_includes(root: Path, name: str, row: int) -> Iterator[str]:
    for line, header in read_includes(root / name):
        where = f'{name}:{line}: includes "{header}"'
        included = resolve(root, name, header)
        if included and not header.startswith("ferry/"):
            yield f'{where}; spell it "ferry/{included}"'
        if included and (problem := _order_problem(name, included)):
            yield f"{where}; {problem}"
        if header.startswith("google/protobuf/") and row < _FIRST_PROTO_ROW:
            yield f"{where}; components take plain structs, not protos"
        if header.startswith("absl/") and "/internal/" in header and row > 0:
            yield f"{where}, which is private to Abseil"


def _check_public_header(root: Path, name: str) -> Iterator[str]:
    if Path(name).is_relative_to("memory/device/cuda"):
        return
    for path in reachable_includes(root, name):
        for line, header in read_includes(root / path):
            if is_cuda_header(header):
                yield f"{name}: is public, and reaches <{header}> at {path}:{line}"


def _missing_absl_deps(root: Path, target: Target) -> list[str]:
    needed = {
        absl_target(header)
        for name in target.srcs + target.hdrs
        for _, header in read_includes(root / name)
        if header.startswith("absl/") and "/internal/" not in header
    }
    return sorted(needed - set(target.deps))


def _check_target(root: Path, target: Target, fix: bool) -> Iterator[str]:
    layer = layer_of(target.package)
    if layer is None:
        if target.deps or target.hdrs:
            yield f"{target.build_file}: this folder is in no layer; add it to ROWS in layering.py"
        return
    row = _ROW_OF[layer]
    yield from _check_deps(target, row)
    if not re.search("cc_|cuda_|gpu_|device_|proto_", target.rule):
        return
    for name in target.srcs + target.hdrs:
        yield from _check_includes(root, name, row)
    if target.public and row < _FIRST_PROGRAM_ROW:
        for name in target.hdrs:
            yield from _check_public_header(root, name)
    missing = _missing_absl_deps(root, target)
    if missing and not (fix and add_deps(root, target, missing)):
        yield f"{target.build_file}: {target.name} lacks the deps {', '.join(missing)}"


def check(root: Path, only: Collection[str] | None = None, fix: bool = False) -> list[str]:
    """Returns the problems of the targets that have a file in `only` (default: of all)."""
    problems: list[str] = []
    for package in packages(root):
        if only is not None and not any(Path(name).is_relative_to(package) for name in only):
            continue
        try:
            targets = read_targets(root, package)
        except Exception as error:  # The BUILD file is run, and may raise anything.
            problems.append(f"{Path(package, BUILD_FILE)}: cannot be read: {error!r}")
            continue
        for target in targets:
            files = [target.build_file, *target.srcs, *target.hdrs]
            if only is None or any(name in only for name in files):
                problems += _check_target(root, target, fix)
    return list(dict.fromkeys(problems))
