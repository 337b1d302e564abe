"""Runs tools/bazel on a made-up machine: its installers, CUDA, GPU and Bazel are mocks."""

import functools
import hashlib
import http.server
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

UTILITIES = "cat chmod cp curl dirname flock grep mkdir mv readlink rm sed sha256sum touch uname"
INSTALLER = """#!/bin/bash
echo "${0##*/} $*" >>"$HOME/installs"
while [[ "$1" != --prefix ]]; do shift; done
[[ ! -e "$2" ]] || exit 9
mkdir -p "$2/bin" "$2/share/bazel/install/key"
[[ -z "$INSTALL_FAILS" ]] || exit 1
if [[ -n "$INSTALL_WAITS_FOR" ]]; then echo waiting >&2; read -r <"$INSTALL_WAITS_FOR"; fi
cp "$HOME/bazel" "$2/bin/bazel-real"
"""
BAZEL = '#!/bin/bash\nprintf "%s\\n" "$CUDA_HOME" "${@:3}"\n'


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


class LauncherTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        served = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        (served / "micromamba").write_text(INSTALLER)
        handler = functools.partial(QuietHandler, directory=served)
        server = cls.enterClassContext(http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever).start()
        cls.addClassCleanup(server.shutdown)
        cls.url = f"http://127.0.0.1:{server.server_port}/micromamba"

    def setUp(self):
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        self.checkout = self.home / "a checkout"
        shutil.copytree("tools", self.checkout / "tools")
        shutil.copytree("third_party", self.checkout / "third_party")
        self.script("bazel", BAZEL)
        self.script("bin/micromamba", INSTALLER)
        self.script("bin/nvidia-smi", "#!/bin/bash\nexit 9\n")
        for name in UTILITIES.split():
            if path := shutil.which(name):
                (self.home / "bin" / name).symlink_to(path)
        self.toolkit("cuda", "13.0")
        self.env = {
            "HOME": str(self.home),
            "PATH": str(self.home / "bin"),
            "FERRY_SYSTEM_CUDA": str(self.home / "cuda"),
            "FERRY_MICROMAMBA_URL": self.url,
            "FERRY_MICROMAMBA_SHA256": hashlib.sha256(INSTALLER.encode()).hexdigest(),
        }

    def script(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def toolkit(self, folder, version):
        self.script(f"{folder}/bin/nvcc", f"#!/bin/bash\necho 'tools, release {version}, V'\n")
        for header in ["cuda_runtime.h", "cublas_v2.h", "nvtx3/nvToolsExt.h"]:
            self.script(f"{folder}/include/{header}", "")

    def gpu(self, driver="580.65.06"):
        reply = f'[[ "$1" == --list-gpus ]] && echo "GPU 0: H100" || echo {driver}'
        self.script("bin/nvidia-smi", f"#!/bin/bash\n{reply}\n")

    def start(self, *args, **env):
        process = subprocess.Popen(
            [self.checkout / "tools/bazel", *args],
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self.enterContext(process)

    def launch(self, *args, **env):
        """Returns the arguments that Bazel got; keeps its CUDA_HOME and the messages."""
        process = self.start(*args, **env)
        output, self.messages = process.communicate()
        self.assertEqual(process.returncode, 0, self.messages)
        self.cuda_home, *arguments = output.splitlines()
        return arguments

    def assert_refused(self, pattern, *args, **env):
        process = self.start(*args, **env)
        output, messages = process.communicate()
        self.assertEqual((process.returncode, output), (1, ""))
        self.assertRegex(messages, pattern)

    def installs(self):
        return (self.home / "installs").read_text().splitlines()

    def start_stalled_install(self):
        os.mkfifo(self.home / "gate")
        process = self.start("info", INSTALL_WAITS_FOR=str(self.home / "gate"))
        self.assertIn("waiting\n", process.stderr)
        return process

    def without_installers(self):
        if not (self.home / "bin/curl").exists():
            self.skipTest("needs curl")
        (self.home / "bin/micromamba").unlink()

    def test_installs_once_and_passes_arguments_unchanged(self):
        args = ["--output_base", "/a b", "run", "//x", "--", "test", "two words", "*"]
        self.assertEqual(self.launch(*args), args)
        self.assertEqual(self.launch(*args), args)
        self.assertEqual(self.messages, "")
        (install,) = self.installs()
        self.assertRegex(install, r"--override-channels --channel conda-forge bazel=[\d.]+ ")

    def test_changed_pin_makes_a_new_environment(self):
        self.launch("info")
        with (self.checkout / "third_party/environment.yml").open("a") as spec:
            spec.write("  - extra=1  # why\n")
        self.launch("info")
        self.assertRegex(self.installs()[1], " extra=1$")

    def test_mamba_and_conda_serve_too(self):
        (self.home / "bin/micromamba").unlink()
        self.script("opt/conda", INSTALLER)
        self.launch(
            "info", CONDA_EXE=str(self.home / "opt/conda"), FERRY_CACHE_DIR=f"{self.home}/1"
        )
        self.script("bin/mamba", INSTALLER)
        self.launch("info")
        self.assertEqual([line.split()[0] for line in self.installs()], ["conda", "mamba"])

    def test_fetches_micromamba(self):
        self.without_installers()
        self.assertEqual(self.launch("info"), ["info"])
        self.assertIn(self.url, self.messages)

    def test_download_with_another_checksum_is_never_run(self):
        self.without_installers()
        self.assert_refused("SHA-256 0; install micromamba", "info", FERRY_MICROMAMBA_SHA256="0")
        self.assertFalse((self.home / "installs").exists())
        self.assertFalse((self.home / ".cache/ferry/micromamba").exists())

    def test_says_what_to_install_when_it_cannot_fetch(self):
        self.without_installers()
        remedy = "install micromamba, mamba or conda"
        self.assert_refused(f"failed; {remedy}", "info", FERRY_MICROMAMBA_URL=self.url + "-absent")
        (self.home / "bin/curl").unlink()
        self.assert_refused(f"no curl or wget.*{remedy}", "info")

    def test_failed_install_is_made_again(self):
        self.assert_refused("could not install", "info", INSTALL_FAILS="1")
        self.assertEqual(self.launch("info"), ["info"])

    def test_killed_install_is_made_again(self):
        process = self.start_stalled_install()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        self.assertEqual(self.launch("info"), ["info"])
        self.assertEqual(len(self.installs()), 2)

    def test_concurrent_first_runs_install_once(self):
        first = self.start_stalled_install()
        second = self.start("info")
        message = second.stderr.readline()
        (self.home / "gate").write_text("go\n")
        self.assertIn("waiting for another run", message)
        self.assertEqual([first.wait(), second.wait(), len(self.installs())], [0, 0, 1])

    def test_unusable_cache_folder(self):
        self.assert_refused("without spaces", "info", FERRY_CACHE_DIR=f"{self.home}/a b")
        self.assert_refused("cannot write", "info", FERRY_CACHE_DIR=f"{self.home}/bazel/below")

    def test_gpu_tests_are_left_out_without_a_gpu(self):
        arguments = self.launch("test", "--test_tag_filters=a", "--", "//...", "-//x")
        self.assertEqual(
            arguments[2:], ["--test_tag_filters=a,-requires-gpu", "--", "//...", "-//x"]
        )
        self.assertIn("requires-gpu are left out", self.messages)

    def test_gpu_tests_run_with_a_visible_gpu(self):
        self.gpu()
        self.assertEqual(self.launch("test", "//..."), ["test", "//..."])
        hidden = self.launch("test", "//...", CUDA_VISIBLE_DEVICES="")
        self.assertIn("--test_tag_filters=-requires-gpu", hidden)

    def test_finds_cuda_home_then_path_then_the_system_toolkit(self):
        self.launch("build")
        self.assertEqual(self.cuda_home, str(self.home / "cuda"))
        self.toolkit("on_path", "12.8")
        (self.home / "bin/nvcc").symlink_to(self.home / "on_path/bin/nvcc")
        self.launch("build")
        self.assertEqual(self.cuda_home, str(self.home / "on_path"))
        self.toolkit("named", "13.1")
        self.launch("build", CUDA_HOME=str(self.home / "named"))
        self.assertEqual(self.cuda_home, str(self.home / "named"))
        self.assertEqual(len(self.installs()), 1)

    def test_unusable_cuda_home_is_refused(self):
        (self.home / "cuda/include/cublas_v2.h").unlink()
        self.assert_refused("lacks cublas_v2.h", "build", CUDA_HOME=str(self.home / "cuda"))
        self.launch("build", "--config=nocuda", CUDA_HOME=str(self.home / "cuda"))

    def test_installs_the_cuda_that_the_driver_runs(self):
        self.toolkit("cuda", "11.8")
        for driver, version in [("580.65.06", "13.0"), ("550.54.15", "12.9")]:
            self.gpu(driver)
            self.launch("build")
            self.assertIn("older than 12.8", self.messages)
            self.assertRegex(self.installs()[-1], f"{self.cuda_home} .* cuda-version={version}$")

    def test_the_package_gets_a_toolkit_no_newer_than_pytorchs(self):
        def toolkit(major, **env):
            command = [self.checkout / "tools/scripts/cuda_toolkit", major]
            return subprocess.check_output(command, env=self.env | env, text=True).strip()

        system = str(self.home / "cuda")
        self.assertEqual(toolkit("13"), system)
        self.assertEqual(toolkit("12", CUDA_HOME=system), system)
        installed = toolkit("12")
        self.assertRegex(self.installs()[-1], f"{installed} .* cuda-version=12.9$")

    def test_installs_no_cuda_unless_it_is_needed(self):
        shutil.rmtree(self.home / "cuda")
        self.launch("query", "//...")
        self.launch("test", "--config", "nocuda")
        (self.checkout / "user.bazelrc").write_text("build --config=nocuda\n")
        self.launch("build")
        self.assertEqual((self.cuda_home, len(self.installs())), ("", 1))


if __name__ == "__main__":
    unittest.main()
