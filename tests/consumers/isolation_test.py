"""Depending on one component links no other, and no protocol buffers."""

import unittest
from pathlib import Path

PACKAGES = {
    "autograd_hooks": "autograd_hooks",
    "buffers": "memory/buffers",
    "loader": "loader",
    "readback": "runtime/readback",
    "residency": "memory/residency",
}


class IsolationTest(unittest.TestCase):
    def test_each_component_stands_alone(self):
        for name, own in PACKAGES.items():
            with self.subTest(name):
                labels = Path(f"tests/consumers/{name}.txt").read_text().split()
                packages = {label[2:].partition(":")[0] for label in labels}
                above = {*PACKAGES.values(), "runtime", "runtime/proto"}
                self.assertEqual(packages & above, {own})
                self.assertEqual([label for label in labels if "protobuf" in label], [])


if __name__ == "__main__":
    unittest.main()
