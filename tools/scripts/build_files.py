"""Reads and edits BUILD files without Bazel. They are, in effect, Python."""

import ast
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

BUILD_FILE = "BUILD.bazel"


@dataclasses.dataclass(frozen=True)
class Target:
    """A call of a rule or macro. A select() counts as all of its branches."""

    package: str
    name: str
    rule: str
    srcs: list[str]
    hdrs: list[str]
    deps: list[str]
    public: bool

    @property
    def build_file(self) -> str:
        return os.path.join(self.package, BUILD_FILE)


def full_label(label: str, package: str) -> str:
    """Spells a label as //package:name or @repository//package:name."""
    if label.startswith("@") and "//" not in label:
        return f"{label}//:{label[1:]}"
    if not label.startswith(("@", "//")):
        return f"//{package}:{label.lstrip(':')}"
    return label if ":" in label else f"{label}:{label.rpartition('/')[2]}"


def packages(root: Path) -> Iterator[str]:
    """Yields the folders that hold a BUILD file, leaving out nested workspaces."""
    for folder, children, files in os.walk(root):
        children[:] = sorted(
            child
            for child in children
            if not child.startswith(".") and not Path(folder, child, "WORKSPACE").exists()
        )
        if BUILD_FILE in files:
            yield "" if Path(folder) == root else os.path.relpath(folder, root)


@dataclasses.dataclass(frozen=True)
class _Rule:
    """Stands for anything that Bazel provides, and records the calls of it."""

    name: str
    calls: list[tuple[str, dict[str, Any]]]

    def __call__(self, *_: Any, **attributes: Any) -> "_Rule":
        self.calls.append((self.name, attributes))
        return self

    def __getattr__(self, name: str) -> "_Rule":
        return _Rule(name, self.calls)


class _Scope(dict[str, Any]):
    """Names of a BUILD file. One that it does not define is taken for a rule."""

    def __init__(self, rule: Callable[[str], Any]) -> None:
        super().__init__()
        self._rule = rule

    def __missing__(self, name: str) -> Any:
        plain = (dict, enumerate, len, list, range, sorted, str, zip)
        return {builtin.__name__: builtin for builtin in plain}.get(name) or self._rule(name)


def _select(branches: dict[str, Any], **_: str) -> Any:
    values = list(branches.values())
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    return values[0]


def read_targets(root: Path, package: str) -> list[Target]:
    calls: list[tuple[str, dict[str, Any]]] = []

    def glob(include: Sequence[str], exclude: Sequence[str] = (), **_: bool) -> list[str]:
        folder = root / package
        found = {file for pattern in include for file in folder.glob(pattern)}
        found -= {file for pattern in exclude for file in folder.glob(pattern)}
        return sorted(str(file.relative_to(folder)) for file in found if file.is_file())

    def evaluate(path: Path) -> _Scope:
        scope = _Scope(lambda name: _Rule(name, calls))

        def load(label: str, *names: str, **renamed: str) -> None:
            # Macros of third_party are taken at their word; other macros are expanded.
            if not label.startswith(("@", "//third_party")):
                loaded = evaluate(root / full_label(label, package)[2:].replace(":", "/"))
                scope.update({name: loaded[name] for name in names})
                scope.update({alias: loaded[name] for alias, name in renamed.items()})

        native = _Rule("native", calls)
        vars(native).update(glob=glob, package_name=lambda: package)
        scope.update(glob=glob, load=load, select=_select, Label=str, native=native)
        exec(compile(path.read_text(), path, "exec"), scope)
        return scope

    evaluate(root / package / BUILD_FILE)
    default: list[str] = next(
        (a.get("default_visibility", []) for r, a in calls if r == "package"), []
    )

    def labels(attributes: dict[str, Any], *names: str) -> list[str]:
        return [full_label(item, package) for name in names for item in attributes.get(name, [])]

    def files(attributes: dict[str, Any], *names: str) -> list[str]:
        paths = (label[2:].replace(":", "/").lstrip("/") for label in labels(attributes, *names))
        return [path for path in paths if (root / path).is_file()]

    return [
        Target(
            package=package,
            name=attributes["name"],
            rule=name,
            srcs=files(attributes, "srcs"),
            hdrs=files(attributes, "hdrs", "textual_hdrs"),
            deps=labels(attributes, "deps", "implementation_deps")
            + ([full_label(attributes["actual"], package)] if name == "alias" else []),
            public="//visibility:public" in attributes.get("visibility", default),
        )
        for name, attributes in calls
        if isinstance(attributes.get("name"), str)
    ]


def add_deps(root: Path, target: Target, labels: Sequence[str]) -> bool:
    """Adds to a target's deps, for buildifier to sort. False if its name is computed."""
    path = root / target.build_file
    text = path.read_bytes()
    items = "".join(f'"{label}", ' for label in labels)
    for call in ast.walk(ast.parse(text)):
        if not isinstance(call, ast.Call):
            continue
        values = {keyword.arg: keyword for keyword in call.keywords}
        name = values["name"].value if "name" in values else None
        if not isinstance(name, ast.Constant) or name.value != target.name:
            continue
        place: ast.expr | ast.keyword = values["name"]
        skip, insertion = 0, f"deps = [{items}], "
        if "deps" in values:
            place, insertion = values["deps"].value, f"[{items}] + "
            lists = [term for term in _terms(place) if isinstance(term, ast.List)]
            if lists:
                place, skip, insertion = lists[0], 1, items
        start = sum(map(len, text.splitlines(keepends=True)[: place.lineno - 1]))
        offset = start + place.col_offset + skip
        path.write_bytes(text[:offset] + insertion.encode() + text[offset:])
        return True
    return False


def _terms(node: ast.expr) -> list[ast.expr]:
    return _terms(node.left) + _terms(node.right) if isinstance(node, ast.BinOp) else [node]
