"""No two source files may define a type of the same name in the same namespace.

The linker would silently keep one of their inline functions, such as destructors, for both.
"""

import collections
import re
import unittest
from pathlib import Path

import build_files

ROOT = Path(build_files.__file__).resolve().parents[2]
NAMESPACE = re.compile(r"namespace ?([\w:]*) ?\{$")
TYPE = re.compile(r"(?:class|struct|enum class|enum) (?:alignas\(\w+\) )?([\w:]+)[^;]*\{")


def external_types(source):
    """Yields the full names of the types outside anonymous namespaces, in formatted code."""
    namespaces = []
    for line in source.splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif all(namespaces) and (defined := TYPE.match(line)):
            yield "::".join([*namespaces, defined[1]])


class OneDefinitionTest(unittest.TestCase):
    def test_finds_the_types_that_the_linker_sees(self):
        source = [
            "namespace a::b {",
            "class Declared;",
            "namespace {",
            "struct Hidden {};",
            "}  // namespace",
            "class Seen final : public Base {",
            "  struct Nested {};",
            "};",
            "}  // namespace a::b",
        ]
        self.assertEqual(list(external_types("\n".join(source))), ["a::b::Seen"])

    def test_each_type_is_defined_once(self):
        places = collections.defaultdict(set)
        for package in build_files.packages(ROOT):
            for target in build_files.read_targets(ROOT, package):
                for path in target.srcs + target.hdrs:
                    if path.endswith((".h", ".cc", ".cu", ".cuh")):
                        for name in external_types((ROOT / path).read_text()):
                            places[name].add(path)
        self.assertIn("ferry::Tensor", places)
        self.assertEqual({name: paths for name, paths in places.items() if len(paths) > 1}, {})


if __name__ == "__main__":
    unittest.main()
