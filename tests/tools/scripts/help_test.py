"""The shell scripts explain themselves, and refuse a mistake, before they install anything."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import build_files

ROOT = Path(build_files.__file__).resolve().parents[2]
SCRIPTS = [
    ".ci/run",
    "runtime/torch/install",
    "tests/consumers/run",
    "tools/scripts/environment",
    "tools/scripts/release_archive",
]


class HelpTest(unittest.TestCase):
    def run_script(self, script, argument):
        with tempfile.TemporaryDirectory() as folder:
            result = subprocess.run(
                [os.path.relpath(ROOT / script, folder), argument],
                cwd=folder,
                # Nothing can be installed there.
                env={**os.environ, "FERRY_CACHE_DIR": "/dev/null/cache"},
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual(os.listdir(folder), [])
        return result

    def test_help(self):
        for script in [*SCRIPTS, "runtime/torch/run_tests"]:
            with self.subTest(script):
                result = self.run_script(script, "--help")
                self.assertEqual((result.returncode, result.stderr), (0, ""))
                self.assertTrue(result.stdout.startswith(f"usage: {script} "), result.stdout)
                self.assertNotIn("shellcheck", result.stdout)

    def test_unknown_argument(self):
        for script in SCRIPTS:
            with self.subTest(script):
                result = self.run_script(script, "--absent")
                self.assertEqual((result.returncode, result.stdout), (1, ""))
                self.assertRegex(result.stderr, "^ferry: (usage: |there is no .* --absent; )")


if __name__ == "__main__":
    unittest.main()
