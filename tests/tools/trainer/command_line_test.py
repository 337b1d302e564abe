"""Runs the trainer as its users do."""

import json
import os
import signal
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TRAINER = Path("tools/trainer/trainer").absolute()
SOAK = Path("tools/trainer/soak.py").absolute()
SMALL = ["--device=host", "--layers=1", "--width=16", "--sequence_length=16", "--batch_size=2"]
TEXT = b"".join(b"%d and one is %d.\n" % (i, i + 1) for i in range(100))


def packed(code, tokens):
    return struct.pack(f"<{len(tokens)}{code}", *tokens)


def llmc(tokens, magic=20240520, version=1, code="H"):
    return packed("i", [magic, version, len(tokens)] + [0] * 253) + packed(code, tokens)


def npy(tokens):
    header = f"{{'descr': '<i8', 'fortran_order': False, 'shape': ({len(tokens)},), }}"
    return b"\x93NUMPY\1\0\x76\0" + header.ljust(117).encode() + b"\n" + packed("q", tokens)


def megatron_index(tokens):
    return b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, len(tokens), 0, 0, 1)


class CommandLineTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = {**os.environ, "BUILD_WORKING_DIRECTORY": str(self.folder)}
        self.write("text.txt", TEXT)

    def write(self, name, content):
        (self.folder / name).write_bytes(content)

    def trainer(self, *flags):
        return subprocess.run(
            [TRAINER, *flags], env=self.environment, capture_output=True, text=True, check=False
        )

    def report(self):
        return json.loads((self.folder / "out/report.json").read_text())

    def train(self, *flags):
        result = self.trainer(*SMALL, "--steps=3", "--report=out/report.json", *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        return self.report()

    def test_trains_on_the_repositorys_text_and_says_where(self):
        result = self.trainer("--steps=2", "--batch_size=1")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stdout, r"Device: (cuda|host \(.+\))")
        for part in ["the repository's text", "step 2/2  loss 5.", "Peak memory:", "Transfers:"]:
            self.assertIn(part, result.stdout)

    def test_report_has_every_digit_and_the_statistics(self):
        self.write("zero.txtpb", b'saved_tensors { device_budget: "0" }')
        plain = self.train("--data=text.txt")
        offloaded = self.train("--data=text.txt", "--config=zero.txtpb")
        self.assertEqual(len(plain["losses"]), 3)
        for loss in plain["losses"]:
            self.assertEqual(struct.unpack("f", struct.pack("f", loss))[0], loss)
        self.assertGreaterEqual(plain["stats"]["loader"]["batches"], 3)
        self.assertEqual(plain["stats"]["readback"]["delivered"], 3)
        self.assertGreater(plain["stats"]["buffers"]["device_bytes"], 0)
        self.assertEqual(offloaded["losses"], plain["losses"])
        self.assertEqual(plain["stats"]["saved_tensors"]["offloaded_bytes"], 0)
        self.assertGreater(offloaded["stats"]["saved_tensors"]["offloaded_bytes"], 0)
        self.assertLess(offloaded["peak_device_bytes"], plain["peak_device_bytes"])

    def test_flags_change_the_run(self):
        plain = self.train("--data=text.txt")["losses"]
        for flag in ["--seed=2", "--noshuffle", "--heads=2", "--learning_rate=0.1"]:
            self.assertNotEqual(self.train("--data=text.txt", flag)["losses"], plain, flag)
        recomputed = self.train("--data=text.txt", "--recompute")
        self.assertEqual(recomputed["losses"], plain)
        self.assertGreater(recomputed["stats"]["saved_tensors"]["recomputed_bytes"], 0)

    def test_every_format_gives_the_same_losses(self):
        self.write("gpt2.bin", llmc(TEXT))
        self.write("llama.bin", llmc(TEXT, 20240801, 7, "I"))
        self.write("16.bin", packed("H", TEXT))
        self.write("32.bin", packed("I", TEXT))
        self.write("tokens.npy", npy(TEXT))
        self.write("pair.bin", packed("H", TEXT))
        self.write("pair.idx", megatron_index(TEXT))
        expected = self.train("--data=text.txt")["losses"]
        for flags in [
            "--data=gpt2.bin",
            "--data=llama.bin",
            "--data=16.bin --format=raw16",
            "--data=32.bin --format=raw32",
            "--data=tokens.npy",
            "--data=pair",
        ]:
            self.assertEqual(self.train(*flags.split())["losses"], expected, flags)

    def test_globs_work_quoted_or_expanded(self):
        self.write("shard0.bin", llmc(TEXT[:40]))
        self.write("shard1.bin", llmc(TEXT[40:]))
        both = self.train("--noshuffle", "--data=shard*.bin")["losses"]
        self.assertEqual(
            self.train("--noshuffle", "--data", "shard0.bin", "shard1.bin")["losses"], both
        )
        self.assertNotEqual(self.train("--noshuffle", "--data=shard0.bin")["losses"], both)

    def test_vocabulary_fits_the_data(self):
        self.write("gpt2.bin", llmc([*TEXT, 50256]))
        self.assertAlmostEqual(self.train("--data=gpt2.bin")["losses"][0], 10.83, delta=0.1)

    def test_mistakes_are_named(self):
        self.write("raw.bin", packed("H", range(1000)))
        self.write("cut.bin", llmc(TEXT)[:-10])
        self.write("short.txt", b"short")
        self.write("empty.txt", b"")
        self.write("typo.txtpb", b'saved_tensors { device_bugdet: "0" }')
        for flags, message in {
            "--stepz=3": "stepz",
            "--steps=many": "many",
            "--steps=0": "--steps",
            "--width=30": "multiple of --heads",
            "--layers=1024 --width=65536": "lower --layers",
            "--batch_size=256 --sequence_length=65536": "--batch_size",
            "--model=huge": "gpt2-small",
            "--learning_rate=nan": "--learning_rate",
            "--device=tpu": "tpu",
            "--cuda_graph": "needs a GPU",
            "--cuda_graph --offload_optimizer": "cannot be captured",
            "text.txt": "--data",
            "--format=npy": "--data",
            "--data=text.txt --format=csv": "csv",
            "--data=missing.bin": "missing.bin",
            "--data=raw.bin": "raw16",
            "--data=cut.bin": "cut.bin",
            "--data=short.txt": "short.txt",
            "--data=empty.txt": "empty.txt",
            "--data=text.txt --vocab_size=100": "text.txt",
            "--config=missing.txtpb": "missing.txtpb",
            "--config=typo.txtpb": "device_budget",
            "--report=text.txt/report.json": "text.txt/report.json",
            "--report=.": "cannot write the report",
        }.items():
            with self.subTest(flags):
                result = self.trainer(*SMALL, *flags.split())
                self.assertEqual(result.returncode, 1)
                self.assertIn(message, result.stderr)
                self.assertNotIn("step 1/", result.stdout)

    def test_an_unset_variable_is_not_taken_for_the_default(self):
        for name in ["data", "steps", "vocab_size", "learning_rate"]:
            for flags in [[f"--{name}="], [f"-{name}="], [f"--{name}", ""]]:
                with self.subTest(flags):
                    result = self.trainer(*SMALL, *flags)
                    self.assertEqual(result.returncode, 1)
                    self.assertIn(f"--{name} is empty", result.stderr)
        self.write("a=", TEXT)
        self.train("--data=a=", "--config=")

    def test_divergence_stops_the_run_with_a_valid_report(self):
        result = self.trainer(*SMALL, "--learning_rate=1e30", "--report=out/report.json")
        self.assertEqual(result.returncode, 1)
        self.assertIn("not finite", result.stderr)
        self.assertIsNone(self.report()["losses"][-1])

    def test_help(self):
        result = self.trainer("--help")
        self.assertEqual(result.returncode, 0)
        self.assertIn("--cuda_graph", result.stdout)
        self.assertIn(b"Usage: soak.py", subprocess.check_output([sys.executable, SOAK, "--help"]))

    def test_ctrl_c_writes_the_report(self):
        flags = [*SMALL, "--data=text.txt", "--steps=1000000000", "--report=out/report.json"]
        with subprocess.Popen(
            [TRAINER, *flags], env=self.environment, stdout=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stdout if line.startswith("step 1/"))
            process.send_signal(signal.SIGINT)
            self.assertIn("Peak memory:", process.stdout.read())
        self.assertEqual(process.returncode, 130)
        self.assertEqual(self.report()["losses"][0], self.train("--data=text.txt")["losses"][0])

    def test_short_soak(self):
        result = subprocess.run(
            [sys.executable, SOAK, TRAINER, *SMALL, "--layers=3", "--steps=30"],
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertIn("ok     the 30 losses", result.stdout, result.stderr)
        self.assertIn("ok     offloaded_bytes", result.stdout)
        self.assertIn("ok     pinned_bytes", result.stdout)


if __name__ == "__main__":
    unittest.main()
