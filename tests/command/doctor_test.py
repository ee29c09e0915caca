"""Runs `tpkit doctor` as a user does, on the CPU and on simulated GPUs."""

import os
import re
import unittest

from programs import BIN, ProgramTest, needs_mpi, start

needs_simulator = unittest.skipUnless((BIN / "tpkit_simulated").exists(), "built without CUDA")


def simulated(**settings):
    variables = {f"TPKIT_SIMULATED_{name.upper()}": str(value) for name, value in settings.items()}
    return {"program": "tpkit_simulated", "env": os.environ | variables}


class DoctorTest(ProgramTest):
    def is_healthy(self, ranks, *arguments, **options):
        result = self.succeeds("doctor", *arguments, **options)
        out = result.stdout
        self.assertEqual(out.count("tpkit: "), 1)
        self.assertEqual(len(re.findall(r"^rank \d+: ", out, re.MULTILINE)), ranks)
        passed = re.findall(r"^check (.*): passed", out, re.MULTILINE)
        self.assertLessEqual({"attention in bf16", "product in f32", "all_to_all"}, set(passed))
        self.assertEqual("GB/s" in out, ranks > 1)
        self.assertTrue(out.endswith(f"all {len(passed)} checks passed\n"), out)
        return result

    def test_threads(self):
        self.is_healthy(3)

    @needs_mpi
    def test_processes(self):
        self.is_healthy(2, processes=2)
        self.fails("started 2 processes", "doctor", "--ranks", 3, processes=2)

    @needs_simulator
    def test_each_gpu_is_a_rank_and_uses_its_tensor_cores(self):
        result = self.is_healthy(2, "--device", "cuda", **simulated(gpus=2, counts=1, sm=100))
        self.assertRegex(result.stdout, r"NCCL: 2\.\d+")
        self.assertIn("cuDNN: not built in", result.stdout)
        self.assertRegex(result.stdout, r"GPU 1, .*sm_100, .*peer access to 0\n")
        self.assertRegex(result.stderr, r" [1-9]\d* on tensor cores")

    @needs_simulator
    @needs_mpi
    def test_processes_that_share_a_gpu(self):
        flags = ("--device", "cuda", "--transport", "staged")
        self.is_healthy(2, *flags, processes=2, **simulated(gpus=1))

    @needs_simulator
    def test_a_faulty_gpu_is_named_with_its_cases(self):
        result = start("doctor", "--device", "cuda", **simulated(gpus=2, faulty_gpu=1))
        self.assertEqual(result.returncode, 1)
        self.assertIn("check attention in bf16: FAILED on rank 1\n", result.stdout)
        self.assertIn("check attention of one query in f32: passed", result.stdout)
        self.assertRegex(result.stderr, r"error: .*checks failed: .*product in f16.*all_reduce")


if __name__ == "__main__":
    unittest.main()
