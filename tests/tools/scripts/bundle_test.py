"""Packs made-up programs, and runs the bundle from another folder."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import bundle

PROGRAMS = {
    "//a:good_test": ("cc_test", [], '[[ -d "$TEST_TMPDIR" ]] && cat "$1" && echo "$MODE"'),
    "//a:bad_test": ("cc_test", [], "exit 3"),
    "//b:speed": ("cc_binary", ["benchmark"], 'echo "in $PWD: $2|$3 $LD_LIBRARY_PATH"'),
    "//c:c": ("cc_binary", [], 'echo "from $BUILD_WORKING_DIRECTORY"; exec sleep "${2:-0}"'),
}


class BundleTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.out = self.folder / "the bundle"
        self.enterContext(mock.patch.object(bundle, "bazel", self.query))
        self.enterContext(mock.patch.object(bundle, "runfiles", self.runfiles))
        bundle.make_bundle(self.out, [])

    def query(self, *args):
        rules = [
            {
                "name": label,
                "ruleClass": rule,
                "attribute": [
                    {"name": "tags", "stringListValue": tags},
                    {"name": "args", "stringListValue": ["$(rootpath //a:data.txt)"]},
                    {"name": "env", "stringDictValue": [{"key": "MODE", "value": "it's on"}]},
                ],
            }
            for label, (rule, tags, _) in PROGRAMS.items()
        ]
        return "\n".join(json.dumps({"rule": rule}) for rule in rules)

    def runfiles(self, program):
        script, data = self.folder / program.label[4:], self.folder / "data.txt"
        script.write_text(f"#!/bin/bash\n{PROGRAMS[program.label][2]}\n")
        script.chmod(0o755)
        data.write_text("the data\n")
        return {f"ferry/{program.path}": script, "ferry/a/data.txt": data}

    def run_bundle(self, *args, status=0):
        (self.folder / "libcublas.so.13").touch()
        env = {"PATH": "/usr/bin:/bin", "CUBLAS_DIR": str(self.folder)}
        result = subprocess.run(
            [self.out / "run", *args], cwd=self.folder, env=env, capture_output=True, text=True
        )
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout + result.stderr

    def test_runs_everything_and_counts_failures(self):
        output = self.run_bundle(status=1)
        self.assertIn("the data\nit's on\n", output)
        self.assertIn(f"from {self.folder}\n", output)
        self.assertRegex(output, r"FAILED //a:bad_test .*exit status 3")
        self.assertTrue(output.endswith("3 passed, 1 failed\n"), output)

    def test_runs_what_is_named_with_the_arguments(self):
        output = self.run_bundle("benchmarks", "--", "two words", "x")
        self.assertIn(f"in {self.folder}: two words|x {self.out}/lib:{self.folder}\n", output)
        self.assertIn("2 passed, 0 failed", self.run_bundle("good_*", "//c"))
        listed = self.run_bundle("--list", "tests").split()
        self.assertEqual(listed, ["test", "//a:bad_test", "test", "//a:good_test"])

    def test_unknown_name_runs_nothing(self):
        output = self.run_bundle("speed", "absent", status=2)
        self.assertEqual(output, "run: no program matches absent; see --list\n")

    def test_timeout(self):
        self.assertIn("timed out", self.run_bundle("--timeout=0.1", "c", "--", "30", status=1))

    def test_replaces_only_an_earlier_bundle(self):
        (self.out / "runfiles/stale").touch()
        (self.out / "results.json").touch()
        bundle.make_bundle(self.out, [])
        self.assertFalse((self.out / "runfiles/stale").exists())
        self.assertTrue((self.out / "results.json").exists())
        with self.assertRaisesRegex(bundle.BundleError, "is not a bundle"):
            bundle.make_bundle(self.folder, [])

    def test_failed_build_keeps_the_earlier_bundle(self):
        failing = mock.Mock(side_effect=[self.query(), bundle.BundleError("`bazel build` failed")])
        with mock.patch.object(bundle, "bazel", failing):
            self.assertRaisesRegex(bundle.BundleError, "build", bundle.make_bundle, self.out, [])
        self.assertIn("the data\n", self.run_bundle("good_test"))

    def test_large_bundle_is_compressed_and_still_runs(self):
        padded = ("cc_test", [], 'cat "$1" #' + "-" * 100_000)
        with (
            mock.patch.dict(PROGRAMS, {"//a:good_test": padded}),
            mock.patch.object(bundle, "SIZE_LIMIT", 50_000),
        ):
            bundle.make_bundle(self.out, [])
        self.assertFalse((self.out / "runfiles").exists())
        self.assertIn("the data\n", self.run_bundle("good_test"))

    def test_size_limit(self):
        with mock.patch.object(bundle, "SIZE_LIMIT", 100):
            self.assertRaisesRegex(bundle.BundleError, "over", bundle.make_bundle, self.out, [])


if __name__ == "__main__":
    unittest.main()
