"""Runs with --exact as a user does, and compares the files byte for byte."""

import json
import unittest

from programs import FIXTURES, ProgramTest, needs_mpi

QWEN3 = FIXTURES / "families/qwen3"
REPLY = ["run", QWEN3, "--dtype=bf16", "--tokens=101", "--generate=20", "--top-p=0.9"]
LLAMA = FIXTURES / "llama_tied"
TRAIN = ["train", LLAMA, "--input", LLAMA / "training_case.safetensors", "--precision=bf16"]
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

    def exported(self, name, steps, *flags, **options):
        run = self.folder / name
        self.succeeds(*TRAIN, "--steps", steps, "--save", run, *flags, **options)
        return (run / "model.safetensors").read_bytes()

    def test_a_run_that_resumes_on_another_mesh_exports_the_file_of_one_rank(self):
        alone = self.exported("alone", 5, "--exact")
        self.exported("legs", 2, "--exact", "--mesh=dp=3")
        resumed = self.exported("legs", 3, "--resume", self.folder / "legs", "--mesh=tp=2,sp=2")
        self.assertEqual(resumed, alone)
        self.assertNotEqual(self.exported("inexact", 5, "--mesh=tp=2,sp=2"), alone)

    @needs_mpi
    def test_processes_train_to_the_file_of_one_thread(self):
        got = self.exported("many", 3, "--exact", "--mesh=fsdp=2,ring=3", processes=6)
        self.assertEqual(got, self.exported("alone", 3, "--exact"))

    @needs_mpi
    def test_processes_give_the_bytes_of_one_thread(self):
        for job in (REPLY, CLIP):
            got = self.written(*job, "--exact", "--mesh=tp=3,sp=2", processes=6)
            self.assertEqual(got, self.written(*job, "--exact"))

    def test_what_cannot_be_exact_is_refused(self):
        self.fails("--fp8-wire excludes --exact", *REPLY, "--exact", "--fp8-wire")

    def test_the_plan_counts_gathered_inputs_in_place_of_partial_sums(self):
        flags = ["plan", "h3", "--mesh=tp=2", "--tokens=1024", "--dtype=bf16", "--json"]
        default, exact = (
            json.loads(self.succeeds(*flags, *more).stdout)["sent_bytes_per_block"]
            for more in ([], ["--exact"])
        )
        partial_sums = 2 * 512 * 5376 * 4
        inputs, outputs = 1024 * (7168 + 14336) // 2 * 2, 2 * 512 * 5376 // 2 * 2
        self.assertEqual(exact - default, inputs + outputs - partial_sums)

    def test_the_plan_of_a_decoder_counts_its_training_too(self):
        flags = ["plan", LLAMA, "--mesh=tp=2", "--exact"]
        self.assertIn("In training, a rank sends at most", self.succeeds(*flags).stdout)
        rank = json.loads(self.succeeds(*flags, "--json").stdout)["ranks"][0]
        self.assertGreater(rank["sent_bytes_in_training"], 2 * rank["sent_bytes_per_block"])


if __name__ == "__main__":
    unittest.main()
