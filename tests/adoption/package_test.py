"""Builds a user's project outside the checkout. TPKIT_BUILD names tpkit's build folder."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1]
MODEL = SOURCE / "tests/fixtures/families/qwen3"
VERSION = ".".join(re.findall(r" (\d+)\n", (SOURCE / "include/tpkit/core/version.hpp").read_text()))
BUILD = Path(os.environ["TPKIT_BUILD"])
MPIRUN = os.environ.get("TPKIT_MPIRUN")
GCC = shutil.which("g++-12") or "c++"
CLANG = shutil.which("clang++-19")
BARE = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("MPI", "CUDAToolkit", "Eigen3")]


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.scratch = Path(tempfile.mkdtemp(prefix="tpkit user "))
        cls.addClassCleanup(shutil.rmtree, cls.scratch)
        cls.project = shutil.copytree(HERE / "project", cls.scratch / "project")
        packed = cls.scratch / "packed"
        cls.call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", packed)
        (archive,) = packed.glob(f"tpkit-{VERSION}-*.tar.gz")
        cls.call("tar", "-xf", archive, "-C", cls.scratch)
        shutil.rmtree(packed)
        (unpacked,) = cls.scratch.glob(f"tpkit-{VERSION}-*")
        cls.prefix = unpacked.rename(cls.scratch / "moved")
        cls.installed = f"-DCMAKE_PREFIX_PATH={cls.prefix}"

    @classmethod
    def call(cls, *command, fails=False):
        result = subprocess.run(
            command, cwd=cls.scratch, capture_output=True, text=True, timeout=500, check=False
        )
        output = result.stdout + result.stderr
        if (result.returncode != 0) != fails:
            raise AssertionError(f"{command} ended with {result.returncode}:\n{output}")
        return output

    def setUp(self):
        self.build = self.scratch / self.id()

    def configure(self, *options, fails=False):
        return self.call("cmake", "-S", self.project, "-B", self.build, *options, fails=fails)

    def check_nothing_is_brought_in(self):
        commands = json.loads((self.build / "compile_commands.json").read_text())
        self.assertEqual(sorted(Path(c["file"]).stem for c in commands), ["main", "main"])
        self.assertNotRegex(commands[0]["command"], r" -[WO]")
        self.assertIn("Total Tests: 0", self.call("ctest", "--test-dir", self.build, "-N"))

    def run_model(self, name, *launcher):
        result = self.build / f"{name}.safetensors"
        self.assertIn("3 ranks: [3, 12]", self.call(*launcher, self.build / name, MODEL, result))
        return result.read_bytes()

    def test_the_archive_with_gcc(self):
        parts = ["-DPARTS=mpi"] if MPIRUN else []
        output = self.configure(
            self.installed, f"-DCMAKE_CXX_COMPILER={GCC}", "-DWANTED=0.1", *parts
        )
        if "tpkit_command_cuda" in (BUILD / "CMakeFiles/TargetDirectories.txt").read_text():
            self.assertIn("the user has tpkit::cuda", output)
        self.check_nothing_is_brought_in()
        self.call("cmake", "--build", self.build)
        self.run_model("user", *([MPIRUN, "-n", "3"] if MPIRUN else []))
        self.assertFalse((self.build / "libtpkit_compiled.a").exists())

    @unittest.skipUnless(CLANG and shutil.which("git"), "needs clang++-19 and git")
    def test_a_git_url_and_the_compiled_archive_give_the_same_bits_with_clang(self):
        # A new repository, so that what is not yet committed is tested too.
        origin = self.scratch / "origin"
        for folder in ("cmake", "include"):
            shutil.copytree(SOURCE / folder, origin / folder)
        shutil.copy(SOURCE / "CMakeLists.txt", origin)
        git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        self.call(*git, "init", "--initial-branch=main")
        self.call(*git, "add", ".")
        self.call(*git, "commit", "--no-gpg-sign", "--message=All")
        output = self.configure(f"-DURL={origin.as_uri()}", f"-DCMAKE_CXX_COMPILER={CLANG}", *BARE)
        self.assertNotIn("the user has", output)
        self.check_nothing_is_brought_in()
        self.call("cmake", "--build", self.build)
        header_only = self.run_model("user")

        self.build = self.scratch / "compiled"
        self.configure(self.installed, f"-DCMAKE_CXX_COMPILER={CLANG}", *BARE)
        self.call("cmake", "--build", self.build, "--parallel", "2", "-t", "quick_user")
        self.assertEqual(self.run_model("quick_user"), header_only)
        # Mangled, since nm cannot decode clang's names for templates with constraints.
        symbols = self.call("nm", "-u", self.build / "CMakeFiles/quick_user.dir/main.cpp.o")
        for name in ("8generateI", r"7DecoderI\w+C1", "10Checkpoint4open", "16decoder_families"):
            self.assertRegex(symbols, f"_ZN5tpkit{name}")

    def test_files_with_different_settings_keep_their_own_or_do_not_link(self):
        def compiled(name, *flags):
            source, include = self.project / "settings.cpp", self.prefix / "include"
            self.call(GCC, "-std=c++20", "-I", include, *flags, "-c", source, "-o", name)
            return name

        blas = ["-DTPKIT_HAS_OPENBLAS"] if ctypes.util.find_library("openblas") else []
        link = ["-fopenmp", *(["-lopenblas"] if blas else []), "-o", "mixed"]
        first, second = compiled("first.o", "-DFIRST", "-fopenmp", *blas), compiled("second.o")
        for objects in ((first, second), (second, first)):
            self.call(GCC, *objects, *link)
            self.assertEqual(
                self.call("./mixed"), f"threads 2, library {len(blas)}\nthreads 1, library 0\n"
            )
        passing = compiled("passing.o", "-DFIRST", "-DPASS_THE_DEVICE", "-fopenmp")
        self.assertIn("with_openmp_only", self.call(GCC, passing, second, *link, fails=True))

    def test_a_subdirectory_brings_and_installs_nothing(self):
        self.configure(f"-DFOLDER={SOURCE}", *BARE)
        self.check_nothing_is_brought_in()
        self.call("cmake", "--install", self.build, "--prefix", self.scratch / "empty")
        self.assertFalse((self.scratch / "empty").exists())

    def test_the_package_needs_only_what_is_asked_for(self):
        self.assertNotIn("the user has", self.configure(self.installed, *BARE))
        self.assertIn("There is no tpkit::mpi", self.configure("-DPARTS=mpi", fails=True))
        self.assertIn(f"version: {VERSION}", self.configure("-DPARTS=", "-DWANTED=1.0", fails=True))

    def test_the_package_names_no_folder_of_its_making(self):
        files = list(self.prefix.rglob("*.cmake"))
        self.assertTrue(files)
        for path in files:
            self.assertNotIn(str(SOURCE), path.read_text())
            self.assertNotIn(str(BUILD), path.read_text())

    def test_the_command_runs_from_the_archive(self):
        output = self.call(self.prefix / "bin/tpkit", "run", "--ranks", "2", "--tokens", "9")
        self.assertIn("on 2 ranks", output)

    def test_partitions_and_nvfp4_views_need_only_the_include_folder(self):
        program, listed = self.scratch / "headers_only", self.scratch / "headers_only.d"
        source = self.project / "headers_only.cpp"
        self.call(GCC, "-std=c++20", "-I", self.prefix / "include", source, "-MD", "-o", program)
        self.assertEqual(self.call(program), "[5, 16][5, 16][5, 8]")
        self.assertNotRegex(listed.read_text(), r"nlohmann|Eigen|cblas|/mpi\.h|/omp\.h")

    def test_tpkit_hpp_needs_only_the_include_folder_and_stays_light(self):
        source, listed = self.scratch / "light.cpp", self.scratch / "light.d"
        source.write_text("#include <tpkit/tpkit.hpp>\n")
        include = ["-std=c++20", "-I", self.prefix / "include"]
        report = self.call(GCC, *include, "-c", source, "-MD", "-ftime-report")
        self.assertNotRegex(listed.read_text(), r"nlohmann|Eigen|cblas|/mpi\.h|/omp\.h")
        if not GCC.endswith("g++-12"):
            self.skipTest("the limit is for g++ 12")
        # The compiler's time follows the memory that it allocates, which no busy machine changes.
        self.assertLess(int(re.search(r"TOTAL.* (\d+)M", report)[1]), 480)


if __name__ == "__main__":
    unittest.main()
