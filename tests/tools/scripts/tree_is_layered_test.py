"""Holds the checkout itself to the layering rules."""

import unittest
from pathlib import Path

import layering


class TreeTest(unittest.TestCase):
    def test_no_rule_is_broken(self):
        root = Path(layering.__file__).resolve().parents[2]
        self.assertTrue((root / "memory/BUILD.bazel").is_file(), f"{root} is not the checkout")
        problems = layering.check(root)
        self.assertFalse(problems, "\n" + "\n".join(problems))


if __name__ == "__main__":
    unittest.main()
