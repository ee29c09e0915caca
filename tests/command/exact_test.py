"""Runs with --exact as a user does, and compares the files byte for byte."""

import json
import unittest

from programs import FIXTURES, ProgramTest, needs_mpi

QWEN3 = FIXTURES / "families/qwen3"
REPLY = ["run", QWEN3, "--dtype=bf16", "--tokens=101", "--generate=20", "--top-p=0.9"]
CLIP = ["sample", FIXTURES / "h3_diffusers", "--input", FIXTURES / "h3_clips/text.safetensors"]
CLIP += ["--width=64", "--height=96", "--frames=5", "--steps=2"]


class Exact(ProgramTest):
    def written(self, *arguments, **options):
        self.result = self.succeeds(*arguments, "--output", self.output, **options)
        return self.output.read_bytes()

    def test_the_file_is_the_same_on_every_mesh_and_only_with_the_flag(self):
        for job in (REPLY, CLIP):
            alone = self.written(*job, "--exact")
            for flags in (["--ranks=7"], ["--mesh=ring=3", "--shares=3,1,2", "--offload"]):
                self.assertEqual(self.written(*job, "--exact", "--check", *flags), alone)
                self.assertIn("the same bits as one rank", self.result.stdout)
        self.assertNotEqual(self.written(*CLIP, "--ranks=7"), self.written(*CLIP))

    @needs_mpi
    def test_processes_give_the_bytes_of_one_thread(self):
        for job in (REPLY, CLIP):
            got = self.written(*job, "--exact", "--mesh=tp=3,sp=2", processes=6)
            self.assertEqual(got, self.written(*job, "--exact"))

    def test_what_cannot_be_exact_is_refused(self):
        self.fails("--fp8-wire excludes --exact", *REPLY, "--exact", "--fp8-wire")
        case = QWEN3 / "case.safetensors"
        self.fails("train cannot be --exact", "train", QWEN3, "--input", case, "--exact")

    def test_the_plan_counts_gathered_inputs_in_place_of_partial_sums(self):
        flags = ["plan", "h3", "--mesh=tp=2", "--tokens=1024", "--dtype=bf16", "--json"]
        default, exact = (
            json.loads(self.succeeds(*flags, *more).stdout)["sent_bytes_per_block"]
            for more in ([], ["--exact"])
        )
        partial_sums = 2 * 512 * 5376 * 4
        inputs, outputs = 1024 * (7168 + 14336) // 2 * 2, 2 * 512 * 5376 // 2 * 2
        self.assertEqual(exact - default, inputs + outputs - partial_sums)


if __name__ == "__main__":
    unittest.main()
