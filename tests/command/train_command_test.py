"""Runs `tpkit train` and the pipeline example as a user does."""

import json
import os
import random
import shutil
import subprocess
import time
import unittest
from pathlib import Path

from programs import BIN, FIXTURES, ProgramTest, needs_mpi, read_tensors, split_file, write_ids

MODEL = FIXTURES / "llama_tied"
TRAIN = ("train", MODEL, "--input", MODEL / "training_case.safetensors")
REFERENCE = os.environ.get("TPKIT_REFERENCE_DIR")


class TrainTest(ProgramTest):
    def losses(self, *arguments, **options):
        self.succeeds(*TRAIN, "--output", self.output, *arguments, **options)
        return list(read_tensors(self.output)["losses"][1])

    def matches_transformers(self, *arguments, **options):
        self.losses("--steps", 4, "--lr", 1e-3, *arguments, **options)
        expected = read_tensors(MODEL / "training_expected.safetensors")
        del expected["norm"], expected["clipped_losses"]
        got = read_tensors(self.output)
        self.assertEqual(got.keys(), expected.keys())
        self.assert_close(got, expected)

    def test_losses_and_gradients_match_transformers(self):
        self.matches_transformers("--ranks", 7)
        self.matches_transformers("--mesh", "dp=2,fsdp=2", "--recompute")
        self.matches_transformers("--mesh", "pp=6", "--microbatch-tokens", 4)
        for schedule in ("1f1b", "gpipe", "interleaved"):
            self.matches_transformers(
                "--mesh", "pp=2,tp=2", "--microbatches", 4, "--schedule", schedule
            )

    def test_progress_and_the_timeline_are_shown(self):
        out = self.succeeds(*TRAIN, "--steps", 2, "--mesh", "pp=2").stdout
        self.assertIn("rank 1  .  F0 B0    F1 B1\nidle 33%\n", out)
        self.assertRegex(out, r"step 2  loss \d\.\d{4}  \d+ tokens/s")

    def test_a_trace_has_three_lanes_for_each_rank(self):
        trace = self.folder / "trace.json"
        for command, kernel in (
            (["run", MODEL], "attention"),
            ([*TRAIN, "--steps", 1], "AdamWUpdate"),
        ):
            self.succeeds(*command, "--mesh", "tp=2,pp=2", "--trace", trace)
            events = json.loads(trace.read_text())["traceEvents"]
            lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
            spans = [e for e in events if e["ph"] == "X" and e["ts"] >= 0 and e["dur"] >= 0]
            seen = {(e["pid"], lanes[e["tid"]], e["name"]) for e in spans}
            for rank in range(4):
                self.assertIn((rank, "compute", kernel), seen)
                self.assertIn((rank, "packing", "transfer"), seen)
                self.assertIn((rank, "waiting", "all_gather along dimension 1"), seen)
        self.fails("name the same file", "run", "--trace", trace, "--output", trace)

    def test_a_resumed_run_takes_up_the_batches_and_settings_where_it_stopped(self):
        for precision in ("f32", "bf16", "fp8"):
            common = ("--mesh", "fsdp=2,sp=2", "--batch", 2)
            settings = (*common, "--precision", precision, "--lr", 0.01, "--clip", 1)
            straight = self.losses("--steps", 6, *settings)
            saved = self.folder / precision / "run"
            first = self.losses("--steps", 3, *settings, "--save", saved)
            rest = self.losses("--steps", 3, *common, "--resume", saved, "--save", saved)
            self.assertEqual(first + rest, straight)
            self.succeeds("run", saved, "--ranks", 2, "--check")

    def test_a_snapshot_of_format_version_1_still_resumes(self):
        folder = FIXTURES / "snapshot_v1"
        arguments = ("train", folder, "--input", folder / "case.safetensors", "--resume", folder)
        self.succeeds(*arguments, "--steps", 3, "--output", self.output, "--mesh", "dp=2")
        self.assert_close(read_tensors(self.output), read_tensors(folder / "expected.safetensors"))

    def test_a_kill_at_any_moment_leaves_a_snapshot_that_resumes(self):
        saved = self.folder / "run"
        straight = self.losses("--steps", 400)
        delays = random.Random(1)
        for _ in range(8):
            shutil.rmtree(saved, ignore_errors=True)
            command = [
                BIN / "tpkit",
                *TRAIN,
                "--steps",
                "399",
                "--save",
                saved,
                "--save-every",
                "1",
            ]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
                while b"saved step 1 " not in job.stdout.readline():
                    self.assertIsNone(job.poll())
                time.sleep(delays.uniform(0, 0.1))
                job.kill()
            header = split_file(saved / "snapshot.safetensors")[0]["__metadata__"]["tpkit.snapshot"]
            steps = json.loads(header)["steps"]
            self.assertEqual(self.losses("--steps", 1, "--resume", saved), [straight[steps]])

    def test_bad_input_gets_one_message_before_any_step(self):
        def fails(message, *arguments):
            self.fails(message, *TRAIN, "--steps", 1, *arguments)

        ids = write_ids(self.folder / "ids", input_ids=[1, 2])
        labelled = write_ids(self.folder / "labelled", input_ids=[1, 2], labels=[1, 53])
        bare = write_ids(self.folder / "bare", labels=[1, 2])
        self.fails("the input input_ids is missing", "train", MODEL, "--input", bare, "--steps", 1)
        self.fails("labels holds 53", "train", MODEL, "--input", labelled, "--steps", 1)
        self.fails("is for Llama", "train", FIXTURES / "h3_diffusers", "--input", ids, "--steps", 1)
        self.fails("--steps is required", *TRAIN)
        fails("the axes are dp, fsdp, tp, sp, ring and pp", "--mesh", "ddp=2")
        fails("--lr: expected a finite number", "--lr", "nan")
        fails("snapshot.safetensors: cannot open it", "--resume", self.folder)
        fails("is it another model's snapshot", "--resume", FIXTURES / "snapshot_v1")
        fails("cannot create the folder", "--save", ids / "below")
        fails(
            "--save writes that file too",
            "--save",
            self.folder,
            "--output",
            self.folder / "config.json",
        )
        copy = shutil.copytree(MODEL, self.folder / "copy")
        self.fails(
            "would overwrite an input", "train", copy, *TRAIN[2:], "--steps", 1, "--save", copy
        )
        fails("which would be lost", "--save", copy)
        fails("cannot open it", "--resume", self.folder / "absent", "--save", self.folder / "new")
        self.assertFalse((self.folder / "new").exists())
        fails("the argument after --resume is empty", "--resume", "")

    def test_likely_slips_get_a_warning(self):
        saved = self.folder / "new"
        saving = (*TRAIN, "--steps", 1, "--save", saved, "--output", saved / "losses")
        self.assertEqual(self.succeeds(*saving).stderr, "")
        self.assertEqual(self.succeeds(*saving, "--resume", saved).stderr, "")
        ids = write_ids(self.folder / "ids", input_ids=[1, 2], labels=[1, -100])
        result = self.succeeds("train", MODEL, "--input", ids, "--steps", 1)
        self.assertIn("no label counts", result.stderr)

    def test_a_run_that_diverges_keeps_the_last_snapshot(self):
        self.succeeds(*TRAIN, "--steps", 1, "--save", self.folder)
        before = (self.folder / "snapshot.safetensors").read_bytes()
        again = ("--resume", self.folder, "--save", self.folder)
        self.fails("nothing more is saved", *TRAIN, "--steps", 9, "--lr", 1e30, *again)
        self.assertEqual((self.folder / "snapshot.safetensors").read_bytes(), before)

    @needs_mpi
    def test_processes_give_what_threads_give_to_the_bit(self):
        arguments = ("--steps", 3, "--mesh", "pp=2,fsdp=2", "--precision", "fp8")
        self.losses(*arguments)
        on_threads = self.output.read_bytes()
        self.losses(*arguments, processes=4)
        self.assertEqual(self.output.read_bytes(), on_threads)

    def pipeline_matches(self, folder, stages):
        self.succeeds(folder, self.output, program="pipeline_1f1b", processes=stages)
        got, expected = read_tensors(self.output), read_tensors(folder / "expected.safetensors")
        self.assertEqual(got.keys(), expected.keys())
        self.assert_close(got, expected)

    @needs_mpi
    def test_the_pipeline_example_matches_pytorch(self):
        for stages in (1, 3, 5):
            self.pipeline_matches(FIXTURES / "pipeline", stages)

    @needs_mpi
    @unittest.skipUnless(REFERENCE, "TPKIT_REFERENCE_DIR is not set")
    def test_the_pipeline_example_matches_pytorch_s_own_1f1b(self):
        self.pipeline_matches(Path(REFERENCE) / "pipeline_tiny", 2)


if __name__ == "__main__":
    unittest.main(verbosity=2)
