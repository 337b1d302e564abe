"""Checks the wait check against made-up sources and a stand-in for a test program."""

import contextlib
import io
import tempfile
import unittest
from pathlib import Path

import check_waits

SOURCE = """\
absl::Status Pool::Synchronize(CallSite site) {
  // stream.WaitFor(comment);
  Log("stream.WaitFor(text)");
  stream.WaitFor(Pick(a, b), site);
  storage->RecordFence(done);
  FERRY_RETURN_IF_ERROR(
      engine.TimedWaitFor(stream, fence,
                          "wait"));
  if (late) return Synchronize();
  return ready ? a.Synchronize() : b.Synchronize();
}
absl::Status WaitFor(const Fence& fence, CallSite site = CallSite::current());
absl::StatusOr<int> RecordStream(Stream& reader);
"""

# It reaches the waits in lines 5 and 7, the second under its macro's line, and needs only that.
PROGRAM = """\
#!/bin/sh
echo '[ RUN      ] Pool.Waits'
if [ -n "$FERRY_SIM_WAIT_LOG" ]; then
  printf '%s\\n' memory/a.cc:5 out/_virtual_includes/a/ferry/memory/a.cc:6 >> "$FERRY_SIM_WAIT_LOG"
fi
[ "$FERRY_SIM_OMIT_WAIT" != memory/a.cc:6 ]
"""


class CheckWaitsTest(unittest.TestCase):
    def setUp(self):
        self.sites = check_waits.find_sites("memory/a.cc", SOURCE)
        self.program = Path(self.enterContext(tempfile.TemporaryDirectory()), "a_test")

    def check(self, text):
        self.program.write_text(text)
        self.program.chmod(0o755)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return check_waits.check(self.sites, [self.program]), output.getvalue()

    def test_finds_calls_but_not_declarations_text_or_forwarded_sites(self):
        self.assertEqual([site.line for site in self.sites], [5, 7, 9, 10, 10])

    def test_only_a_wait_that_a_test_needs_passes(self):
        missed, output = self.check(PROGRAM)
        self.assertEqual(missed, 4)
        self.assertIn("FAIL memory/a.cc:5: the 1 cases that reach it pass without it", output)
        self.assertIn("ok   memory/a.cc:7: a_test Pool.Waits", output)
        self.assertIn("FAIL memory/a.cc:9: no test on sim reaches it", output)
        self.assertIn("FAIL memory/a.cc:10: it shares a statement", output)

    def test_a_test_that_always_fails_proves_nothing(self):
        with self.assertRaisesRegex(check_waits.CheckError, "with no wait left out"):
            self.check(PROGRAM + "exit 1\n")


if __name__ == "__main__":
    unittest.main()
