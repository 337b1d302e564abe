"""Holds the fuzz script to the checkout: a stale entry would instrument nothing."""

import unittest

import fuzz


class FuzzTest(unittest.TestCase):
    def test_every_target_is_listed(self):
        sources = (fuzz.ROOT / fuzz.PACKAGE).glob("*_fuzz.cc")
        self.assertCountEqual([path.stem.removesuffix("_fuzz") for path in sources], fuzz.TARGETS)

    def test_every_pattern_names_a_source(self):
        patterns = {pattern for patterns in fuzz.TARGETS.values() for pattern in patterns}
        self.assertEqual({p for p in patterns if not any(fuzz.ROOT.glob(p))}, set())

    def test_the_fuzzer_is_compiled_as_the_asan_build_is(self):
        flags = fuzz.sanitizer_flags()
        for flag in ["-fsanitize=address", "-DNDEBUG_SANITIZER", "-U__SANITIZE_ADDRESS__"]:
            self.assertIn(flag, flags)
        self.assertNotIn("-fsanitize=thread", flags)
        self.assertEqual([flag for flag in flags if flag.startswith("-O")][-1], "-O1")


if __name__ == "__main__":
    unittest.main()
