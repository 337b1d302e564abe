"""Holds docs/compatibility.md to what the checkout really makes public."""

import ast
import re
import unittest
from pathlib import Path

import build_files

ROOT = Path(build_files.__file__).resolve().parents[2]


def rows(heading):
    """For each row of the tables under a heading, the code spans of each cell."""
    page = (ROOT / "docs/compatibility.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [
        [re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("| `")
    ]


def listed(heading, first):
    return next(row[1] for row in rows(heading) if row[0] == [first])


def public_targets():
    return [
        f"//{target.package}:{target.name}{suffix}"
        for package in build_files.packages(ROOT)
        for target in build_files.read_targets(ROOT, package)
        if target.public
        for suffix in (["", "_proto"] if target.rule == "ferry_proto_library" else [""])
    ]


def listed_targets():
    """Yields each row's labels, in full, and the names beside them."""
    for (package,), names, holds in rows("Bazel targets"):
        yield [f"{package}:{name}" for name in names], holds


class PublicSurfaceTest(unittest.TestCase):
    maxDiff = None

    def test_the_page_lists_exactly_the_public_targets(self):
        labels = [label for labels, _ in listed_targets() for label in labels]
        self.assertCountEqual(labels, public_targets())

    def test_the_listed_cpp_names_exist(self):
        headers = "".join(
            path.read_text()
            for folder in ("autograd_hooks", "loader", "memory", "runtime")
            for pattern in ("*.h", "*.proto")
            for path in (ROOT / folder).rglob(pattern)
        )
        words = set(re.findall(r"\w+", re.sub(r"//.*", "", headers)))
        names = {name for _, holds in listed_targets() for name in holds if name.isidentifier()}
        self.assertIn("SavedTensors", names)
        self.assertEqual(names - words, set())

    def test_the_page_lists_exactly_the_python_names(self):
        integrations = ("ferry.integrations.lightning", "ferry.integrations.transformers")
        for module in ("ferry", "ferry.compat", *integrations):
            path = ROOT / "runtime/torch" / module.replace(".", "/")
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            (names,) = re.findall(r"^__all__ = (\[.*?\])", path.read_text(), re.S | re.M)
            self.assertCountEqual(listed("Python", module), ast.literal_eval(names))

    def test_the_page_lists_exactly_the_trainers_flags(self):
        source = "".join(path.read_text() for path in (ROOT / "tools/trainer").glob("*.cc"))
        flags = [f"--{name}" for name in re.findall(r"ABSL_FLAG\([^,]+,\s*(\w+)", source)]
        self.assertCountEqual(listed("Command lines", "trainer"), flags)

    def test_the_page_lists_exactly_ferryctls_commands_and_flags(self):
        commands = {}
        for path in (ROOT / "tools/ferryctl").glob("*.cc"):
            if body := re.search(r"^Command \w+Command\(\) \{.*", path.read_text(), re.S | re.M):
                flags = re.findall(r'\{"(\w+)",', body[0])
                commands[f"ferryctl {path.stem}"] = {f"--{name}" for name in flags}
        page = {name: set(flags) for (name,), flags in rows("Command lines") if name != "trainer"}
        self.assertEqual(page, commands)

    def test_the_module_the_package_and_the_page_have_one_version(self):
        for name in ("MODULE.bazel", "pyproject.toml"):
            (version,) = re.findall(r'^ *version = "(.*)"', (ROOT / name).read_text(), re.M)
            row = f"| Ferry, and `ferry-torch` | {version} |"
            self.assertIn(row, (ROOT / "docs/compatibility.md").read_text(), name)


if __name__ == "__main__":
    unittest.main()
