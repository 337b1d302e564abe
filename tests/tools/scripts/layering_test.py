"""Breaks each layering rule in a small made-up tree."""

import tempfile
import unittest
from pathlib import Path
from unittest import mock

import layering
import lint
from build_files import read_targets
from includes import reachable_includes

PUBLIC = ["//visibility:public"]


class LayeringTest(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def library(self, package, includes=(), **attributes):
        self.write(f"{package}/a.h", "".join(f'#include "{header}"\n' for header in includes))
        extra = "".join(f", {key} = {value!r}" for key, value in attributes.items())
        self.write(f"{package}/BUILD.bazel", f'ferry_cc_library(name="a", hdrs=["a.h"]{extra})')

    def assert_problem(self, pattern):
        problems = layering.check(self.root)
        self.assertEqual(len(problems), 1, problems)
        self.assertRegex(problems[0], pattern)

    def test_lower_layers_may_be_used(self):
        self.library("memory/base")
        self.library("loader", ["ferry/memory/base/a.h"], deps=["//memory/base:a"])
        self.library("runtime", ["google/protobuf/message.h"], deps=["//loader:a"])
        self.library("tools/trainer", ["cuda_runtime.h"], visibility=PUBLIC)
        self.assertEqual(layering.check(self.root), [])

    def test_dependency_on_a_higher_layer(self):
        self.library("memory/device/sim", deps=["//memory"])
        self.assert_problem("depends on //memory:memory; memory/device may use only")

    def test_dependency_inside_a_select(self):
        self.write("memory/BUILD.bazel", 'x(name="a", deps=select({":b": [], ":c": ["//loader"]}))')
        self.assert_problem("depends on //loader")

    def test_components_do_not_know_each_other(self):
        self.library("loader")
        self.library("runtime/readback", ["ferry/loader/a.h"])
        self.assert_problem("runtime/readback/a.h:1: .* loader is not one")

    def test_the_folders_of_a_component_depend_only_downward(self):
        self.library("loader/formats", deps=["//loader:token_format"])
        self.library("loader/batching", ["ferry/loader/formats/a.h"], deps=["//loader/formats:a"])
        self.library("loader", deps=["//loader/batching:a"])
        self.assertEqual(layering.check(self.root), [])
        self.library("loader/formats", ["ferry/loader/batching/a.h"])
        self.assert_problem("loader/formats may use only .* loader/batching is not one")
        self.library("loader/formats", deps=["//loader:token_loader"])
        self.assert_problem("loader/token_loader is not one")

    def test_component_reads_no_proto(self):
        self.library("loader", deps=["@com_google_protobuf//:protobuf"])
        self.assert_problem("plain structs")
        self.write("runtime/proto/config.proto", "")
        self.library("loader", ["ferry/runtime/proto/config.pb.h"])
        self.assert_problem("runtime/proto is not one")

    def test_public_header_reaches_no_cuda_header(self):
        self.library("memory/device/cuda", ["cuda_runtime.h"], visibility=PUBLIC)
        self.library("memory", ["ferry/memory/device/cuda/a.h"])
        self.assertEqual(layering.check(self.root), [])
        self.library("loader", ["ferry/memory/a.h"], visibility=PUBLIC)
        self.assert_problem("loader/a.h: is public, and reaches <cuda_runtime.h>")

    def test_include_without_the_prefix(self):
        self.library("memory")
        self.library("loader", ["memory/a.h"])
        self.assert_problem('spell it "ferry/memory/a.h"')

    def test_folder_outside_the_layers(self):
        self.library("extras")
        self.assert_problem("in no layer")

    def test_broken_build_file(self):
        self.write("memory/BUILD.bazel", "x(name =")
        self.assert_problem("memory/BUILD.bazel: cannot be read")

    def test_macros_are_expanded(self):
        self.write(
            "memory/m.bzl", "def m(name):\n  native.cc_library(name=name, deps=['//loader'])"
        )
        self.write("memory/BUILD.bazel", "load(':m.bzl', 'm')\n[m(n) for n in ['x']]")
        self.assert_problem("x depends on //loader")

    def test_abseil_header_needs_its_own_target(self):
        headers = ["absl/status/status.h", "absl/status/statusor.h"]
        self.library("memory", headers, deps=["@com_google_absl//absl/status"])
        self.assert_problem("lacks the deps @com_google_absl//absl/status:statusor$")

    def test_fix_adds_abseil_deps_to_any_form_of_deps(self):
        self.write("memory/a.cc", '#include "absl/strings/str_cat.h"\n')
        for deps in ["", 'deps=[":b"]', "deps=COMMON", 'deps=COMMON + select({"c": []}) + []']:
            with self.subTest(deps):
                call = f'ferry_cc_library(name="a", srcs=["a.cc"], {deps})'
                self.write("memory/BUILD.bazel", f'# é\nCOMMON = [":b"]\n{call}\n')
                self.assertEqual(layering.check(self.root, fix=True), [])
                expected = ["@com_google_absl//absl/strings:strings"] + ["//memory:b"] * bool(deps)
                self.assertCountEqual(read_targets(self.root, "memory")[0].deps, expected)

    def test_reachable_includes_follow_schemas_and_cycles(self):
        self.write("a.cc", '#include "ferry/p/x.pb.h"\n#include "ferry/a.cc"\n#include <vector>')
        self.write("p/x.proto", 'import "ferry/p/y.proto";')
        self.write("p/y.proto", "")
        self.assertEqual(reachable_includes(self.root, "a.cc"), ["a.cc", "p/x.proto", "p/y.proto"])

    def test_lint_formats_the_build_file_that_a_fix_edits(self):
        self.library("loader", ["absl/status/status.h"])
        self.library("memory")
        with mock.patch.object(lint, "ROOT", self.root), mock.patch.object(lint, "run") as run:
            self.assertTrue(lint.check_layering(["loader/a.h", "memory/a.h"], fix=True))
        run.assert_called_once_with(
            "buildifier", ["--mode=fix"], [str(self.root / "loader/BUILD.bazel")]
        )


if __name__ == "__main__":
    unittest.main()
