"""Fine-tunes with `tpkit train`, interrupts it in every way, and holds the result to PyTorch's."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

from programs import (
    BIN,
    FIXTURES,
    MPIRUN,
    ProgramTest,
    needs_mpi,
    read_tensors,
    split_file,
    write_ids,
)

DATA = FIXTURES / "fine_tune"
TINY = FIXTURES / "snapshot_v1"
VALIDATION = ("--validation", DATA / "validation.safetensors")
# What tests/peers/make_fine_tune_fixture.py does in PyTorch, for 9 steps.
RECIPE = (
    *("--batch", 3, "--shuffle", 7, "--clip", 0.5),
    *("--lr", 0.01, "--warmup", 2, "--lr-decay", "cosine", "--final-lr-fraction", 0.1),
    *("--beta1", 0.8, "--beta2", 0.95, "--epsilon", 1e-4),
    *("--weight-decay", 2, "--weight-decay-on", "matrices"),
    *("--freeze", "*.embed_tokens.*,model.layers.0.self_attn.*"),
    *("--freeze", "*.1.input_layernorm.weight"),
)
ENDLESS = (*RECIPE, "--total-steps", 10**6)
REFERENCE = os.environ.get("TPKIT_REFERENCE_DIR")


class FineTuneTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.log = self.folder / "log.jsonl"
        self.run_folder = self.folder / "run"
        self.snapshot = self.run_folder / "snapshot.safetensors"
        self.save = ("--save", self.run_folder)
        self.resume = ("--resume", self.run_folder)

    def command(self, *arguments, model=TINY, data=DATA / "case.safetensors"):
        return ("train", model, "--input", data, "--log", self.log, "--overwrite", *arguments)

    def train(self, *arguments, processes=None, **files):
        return self.succeeds(*self.command(*arguments, **files), processes=processes)

    def logged(self, key):
        return [json.loads(line).get(key) for line in self.log.read_text().splitlines()]

    def saved_header(self):
        return json.loads(split_file(self.snapshot)[0]["__metadata__"]["tpkit.snapshot"])

    def assert_log_is_pytorch_s(self, model, steps=range(1, 10)):
        self.assertEqual(self.logged("step"), list(steps))
        self.assertTrue(all(rate > 0 for rate in self.logged("tokens_per_second")))
        expected = read_tensors(DATA / "expected.safetensors")
        for key in ("loss", "learning_rate", "gradient_norm", "validation_loss"):
            for step, got in zip(steps, self.logged(key)):
                want = expected[f"{model.name}.{key}"][1][step - 1]
                if key == "validation_loss" and step % 3 != 0:
                    self.assertIsNone(got)
                else:
                    self.assertAlmostEqual(got, want, delta=1e-4 * want, msg=f"{key} {step}")

    @contextlib.contextmanager
    def running(self, *arguments, until="step 3 ", launcher=()):
        """A job that has printed a line that starts with `until`. It is killed afterwards."""
        with subprocess.Popen(
            [*launcher, BIN / "tpkit", *map(str, self.command(*arguments))],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        ) as job:
            try:
                self.assertTrue(any(line.startswith(until) for line in job.stdout))
                yield job
            finally:
                job.terminate() if launcher else job.kill()

    def test_the_best_weights_are_kept_across_a_resume(self):
        def train(steps, *more):
            command = ("train", TINY, "--input", DATA / "case.safetensors", "--log", self.log)
            return self.succeeds(*command, *VALIDATION, "--steps", steps, *more)

        best = self.run_folder / "best"
        flags = ("--lr", 0.05, "--validate-every", 1, "--keep-best")
        train(12, *flags, *self.save, "--mesh", "dp=2")
        train(3, *self.resume, *self.save)
        losses = self.logged("validation_loss")
        step = losses.index(min(losses)) + 1
        self.assertTrue(step < 12, losses)  # It overfits.
        record = json.loads((best / "validation.json").read_text())
        self.assertEqual((record["step"], record["validation_loss"]), (step, min(losses)))
        self.log.unlink()
        train(step, "--lr", 0.05, "--mesh", "dp=2", "--save", self.folder / "short")
        weights = [folder / "model.safetensors" for folder in (best, self.folder / "short")]
        self.assertEqual(*(file.read_bytes() for file in weights))

        other = self.folder / "other"
        shutil.copytree(best, other / "best")
        command = ("train", TINY, "--input", DATA / "case.safetensors", "--steps", 1, *VALIDATION)
        self.fails("which would be lost", *command, *flags, "--save", other)

    def test_the_log_is_pytorch_s_on_every_axis(self):
        tied = [("llama_tied", mesh) for mesh in ("tp=1", "dp=2,sp=2", "pp=2,fsdp=2")]
        biased = [("llama_biased", mesh) for mesh in ("tp=3", "fsdp=2,ring=2", "pp=2,dp=2")]
        for name, mesh in tied + biased:
            with self.subTest(model=name, mesh=mesh):
                arguments = (*RECIPE, *VALIDATION, "--validate-every", 3, "--mesh", mesh)
                result = self.train("--steps", 9, *arguments, model=FIXTURES / name)
                self.assertEqual(result.stderr, "")
                self.assertRegex(result.stdout, r"step 6  loss .* validation loss \d\.\d{4}\n")
                self.assert_log_is_pytorch_s(FIXTURES / name)

    def test_epochs_set_the_end_of_the_run_and_of_its_decay(self):
        self.train(*RECIPE, "--total-steps", 8)  # 10 rows take 4 steps of 3.
        rates = self.logged("learning_rate")
        self.train(*RECIPE, "--epochs", 2)
        self.assertEqual(self.logged("learning_rate"), rates)
        # After 3 rows, batches of 2 need 4 more steps, and then 5 for an epoch.
        self.train(*RECIPE, "--epochs", 2, "--steps", 1, *self.save)
        for epochs in (2, 1):
            self.train(*self.resume, "--epochs", epochs, "--batch", 2, *self.save)
            self.assertEqual(self.logged("step"), list(range(1, 11)))

    def resumes_on_other_meshes(self, **launch):
        common = (*VALIDATION, *self.save)
        first = (*RECIPE, "--total-steps", 9, "--validate-every", 3, "--recompute")
        self.train(*first, *common, "--steps", 3, "--mesh", "fsdp=2,tp=2", **launch)
        self.train(*self.resume, *common, "--steps", 3, "--mesh", "pp=2,ring=2", **launch)
        result = self.train(*self.resume, *common, "--mesh", "dp=2,sp=2", **launch)
        self.assertEqual(result.stderr, "")
        self.assert_log_is_pytorch_s(TINY)

    def test_a_run_resumes_on_other_meshes_with_no_setting_repeated(self):
        self.resumes_on_other_meshes()
        # A job that is killed between its two files is started again with nothing left to train.
        exported = (self.run_folder / "model.safetensors").read_bytes()
        (self.run_folder / "model.safetensors").unlink()
        self.assertIn("is complete", self.train(*self.resume, *self.save).stdout)
        self.assertEqual((self.run_folder / "model.safetensors").read_bytes(), exported)
        result = self.train(*self.resume, "--steps", 1)
        self.assertIn("the decay ends at step 9", result.stderr)
        self.assertIn("no --validation", result.stderr)

    @needs_mpi
    def test_processes_resume_on_other_meshes(self):
        self.resumes_on_other_meshes(processes=4)

    def test_a_snapshot_of_format_version_2_still_resumes(self):
        self.train("--resume", FIXTURES / "snapshot_v2", *VALIDATION, "--mesh", "dp=2")
        self.assert_log_is_pytorch_s(FIXTURES / "snapshot_v2", range(7, 10))

    def test_flags_and_forget_override_the_snapshot(self):
        self.train(*RECIPE, "--total-steps", 9, "--steps", 2, *self.save)
        changes = ("--forget", "clip,shuffle,lr-decay", "--lr", 0.5, "--batch", 4, "--steps", 1)
        result = self.train(*self.resume, *self.save, *changes)
        self.assertIn("learning rate 0.5, warm-up to step 2\n", result.stdout)
        self.assertIn("4 of 10 rows in a step, from row 6 of epoch 1\n", result.stdout)
        self.assertIn("--shuffle changes within an epoch", result.stderr)
        self.assertEqual(self.saved_header()["position"], {"epoch": 1, "row": 0})
        self.assertEqual(self.saved_header()["adamw"]["beta1"], 0.8)
        self.fails("was frozen, but is not", *self.command(*self.resume, "--forget", "freeze"))

    def test_another_batch_goes_on_at_the_same_row_and_another_input_at_its_start(self):
        self.train("--lr", 0, "--batch", 1, "--steps", 10)
        by_row = self.logged("loss")
        self.train("--lr", 0, "--batch", 2, "--steps", 3, *self.save)
        moved = shutil.copy(DATA / "case.safetensors", self.folder / "moved")
        self.assertEqual(
            self.train(*self.resume, "--batch", 1, "--steps", 5, data=moved).stderr, ""
        )
        self.assertEqual(self.logged("loss")[3:], by_row[6:] + by_row[:1])
        result = self.train(*self.resume, "--steps", 1, data=VALIDATION[1])
        self.assertIn("warning: the input is another one", result.stderr)
        self.assertIn("from row 0 of epoch 1", result.stdout)

    def assert_goes_on_exactly(self, *arguments):
        """Resumes a run of ENDLESS, and compares its whole log with that of one never stopped."""
        steps = self.saved_header()["steps"]
        self.train(*self.resume, "--steps", 3, *arguments)
        interrupted = self.logged("loss")
        self.train(*ENDLESS, "--steps", steps + 3, *arguments)
        self.assertEqual(interrupted, self.logged("loss"))

    def test_a_signal_finishes_the_step_and_saves(self):
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            shutil.rmtree(self.run_folder, ignore_errors=True)
            with self.running(*ENDLESS, *self.save, "--mesh", "pp=2,dp=2") as job:
                job.send_signal(number)
                stopped = re.search(r"stopped by \S+ after step (\d+) ", job.stdout.read())
                self.assertEqual(job.wait(), 128 + number)
            self.assertEqual(self.saved_header()["steps"], int(stopped[1]))
            self.assertEqual(self.logged("step")[-1], int(stopped[1]))
            self.assert_goes_on_exactly("--mesh", "pp=2,dp=2")

    def test_a_second_ctrl_c_stops_at_once(self):
        slow = write_ids(self.folder / "slow", input_ids=[1] * 30000)
        with subprocess.Popen(
            [BIN / "tpkit", *map(str, self.command("--steps", 9, *self.save, data=slow))],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
        ) as job:
            self.assertTrue(any(b"rows in a step" in line for line in job.stdout))
            time.sleep(0.1)
            job.send_signal(signal.SIGINT)
            self.assertTrue(any(b"again stops at once" in line for line in job.stderr))
            job.send_signal(signal.SIGINT)
            self.assertEqual(job.wait(), -signal.SIGINT)

    @needs_mpi
    def test_processes_agree_on_the_step_at_which_to_stop(self):
        # Each rank first notes its process id, so that the signal can go to just one.
        note = f'echo $$ > "{self.folder}/${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}"; exec "$@"'
        launcher = (MPIRUN, "-n", "3", "sh", "-c", note, "sh")
        for to_launcher in (True, False):
            shutil.rmtree(self.run_folder, ignore_errors=True)
            with self.running(*ENDLESS, *self.save, "--mesh", "pp=3", launcher=launcher) as job:
                if to_launcher:
                    job.send_signal(signal.SIGUSR1)
                else:
                    os.kill(int((self.folder / "2").read_text()), signal.SIGTERM)
                self.assertIn("go on with --resume", job.stdout.read())
                self.assertNotEqual(job.wait(), 0)
            self.assert_goes_on_exactly("--mesh", "pp=3")

    def test_a_kill_at_any_point_of_a_save_leaves_a_folder_that_resumes(self):
        saving = (*self.save, "--save-every", 1)
        began = time.monotonic()
        self.train(*ENDLESS, "--steps", 10, *saving)
        cycle = (time.monotonic() - began) / 10
        for point in range(30):
            with self.running(*self.resume, *saving, until="step ") as job:
                time.sleep(cycle * point / 30)  # A step's line is printed just before its save.
            self.assertEqual(job.returncode, -signal.SIGKILL)
        self.succeeds("run", self.run_folder)
        self.assert_goes_on_exactly()

    def test_a_second_job_is_kept_out_of_the_folder(self):
        (self.folder / "alias").symlink_to(self.run_folder)
        with self.running(*ENDLESS, *self.save):
            second = self.command("--steps", 1, "--save", self.folder / "alias")
            self.fails("another job is saving to this folder", *second)
        self.succeeds(*second)
        files = {"snapshot.safetensors", "model.safetensors", "config.json"}
        self.assertEqual({file.name for file in self.run_folder.iterdir()}, files)

    @needs_mpi
    def test_processes_that_resume_different_snapshots_are_told(self):
        self.train("--steps", 1, *self.save)
        self.train("--steps", 1, "--lr", 0.1, "--save", self.folder / "stale")
        self.fails(
            "ranks disagree on the snapshot: rank 0 has step 1 with checksum",
            *self.command("--steps", 1, *self.resume),
            *(":", "-n", 1, BIN / "tpkit"),
            *self.command("--steps", 1, "--resume", self.folder / "stale"),
            processes=1,
        )

    def test_a_step_in_which_no_label_counts_warns(self):
        ids = write_ids(self.folder / "ids", input_ids=[1, 2], attention_mask=[1, 0])
        self.assertIn("no label counts in step 2", self.train("--steps", 2, data=ids).stderr)

    def test_the_tokenizer_and_the_stop_ids_travel_with_the_weights(self):
        model = shutil.copytree(TINY, self.folder / "model")
        (model / "additional_chat_templates").mkdir()
        names = ("generation_config.json", "tokenizer.json", "chat_template.jinja", "merges.txt")
        names += ("additional_chat_templates/tools.jinja",)
        for number, name in enumerate(names):  # As links, which is how Hugging Face caches them.
            (self.folder / f"blob{number}").write_text(f'{{"name": "{name}"}}')
            (model / name).symlink_to(self.folder / f"blob{number}")
        self.train("--steps", 1, "--mesh", "pp=2", *self.save, model=model)
        converted = self.folder / "converted"
        converted.mkdir()
        self.succeeds("convert", self.run_folder, converted / "model.safetensors", "--to", "bf16")
        for copy in (folder / name for folder in (self.run_folder, converted) for name in names):
            self.assertFalse(copy.is_symlink())
            self.assertIn(copy.name, copy.read_text())

    def test_outputs_are_written_through_symbolic_links(self):
        self.run_folder.mkdir()
        (self.folder / "far").mkdir()
        links = [self.output, self.log, self.folder / "trace", self.folder / "converted"]
        links += [self.snapshot, self.run_folder / "model.safetensors"]
        for link in links:
            link.symlink_to(os.path.relpath(self.folder / "far" / link.name, link.parent))
        for _ in ("their targets are new", "and then replaced"):
            self.train("--steps", 1, *self.save, "--output", links[0], "--trace", links[2])
            self.succeeds("convert", TINY, links[3], "--to", "bf16", "--overwrite")
            self.assertTrue(all(link.is_symlink() and link.stat().st_size > 0 for link in links))
        (self.folder / "loop").symlink_to("loop")
        self.fails("form a loop", "run", "--output", self.folder / "loop")
        (self.folder / "twin").symlink_to("absent")
        twins = ("--output", self.folder / "twin", "--trace", self.folder / "absent")
        self.fails("name the same file", "run", *twins)

    def test_no_flag_takes_another_for_its_value(self):
        for command in ("run", "train", "convert", "plan"):
            flags = re.findall(r"^  (--[\w-]+) \S", self.succeeds(command, "--help").stdout, re.M)
            self.assertGreater(len(flags), 3)
            switches = {"--recompute", "--no-logits", "--stop", "--exact", "--fp8-wire"}
            switches |= {"--overwrite", "--sample", "--no-generation-config", "--keep-best"}
            switches |= {"--no-graphs", "--no-cuda-aware"}
            for flag in set(flags) - switches:
                self.fails(f"{flag} needs a value", command, flag, "--check", cwd=self.folder)
        self.fails("--output= has no value", "run", "--output=", "--check", cwd=self.folder)

    def test_bad_settings_get_one_message_before_any_step(self):
        def fails(message, *arguments):
            self.fails(message, *self.command("--steps", 2, *arguments))

        fails("no tensor matches layers.0", "--freeze", "*norm*,layers.0")
        fails("all 20 parameters are frozen", "--freeze", "*")
        fails("more total steps than the warm-up's 2, got 2", "--warmup", 2, "--lr-decay", "linear")
        fails("must be from 0 to 1, got 2", "--final-lr-fraction", 2)
        fails("betas must be at least 0 and below 1", "--beta2", 1)
        fails("requires --validation", "--validate-every", 1)
        fails("mesh not in", *self.resume, "--forget", "mesh")
        fails("--output and --log name the same file", "--output", self.log)
        write_ids(self.output, input_ids=[1, 19])
        fails("input_ids holds 19", "--validation", self.output)
        write_ids(self.log, input_ids=[1, 2])
        fails("would overwrite an input", "--validation", self.log)

    @unittest.skipUnless(REFERENCE, "TPKIT_REFERENCE_DIR is not set")
    def test_the_field_cases(self):
        def case(name, *arguments):
            model = Path(REFERENCE) / "field" / name
            files = {"model": model, "data": model / "case.safetensors"}
            return self.command("--output", self.output, "--lr", 1e-3, *arguments, **files)

        def matches(name, key="losses"):
            expected = read_tensors(Path(REFERENCE) / "field" / name / "expected.safetensors")
            self.assert_close(read_tensors(self.output), {key: expected[key]})

        name = "llama_resume_other_batch"
        self.succeeds(*case(name, "--steps", 3, "--batch", 2, *self.save))
        self.succeeds(*case(name, "--steps", 2, "--batch", 4, *self.resume))
        matches(name)

        name = "llama_masked_step"
        warnings = self.succeeds(*case(name, "--steps", 3, "--batch", 2)).stderr
        self.assertRegex(warnings, r"\Awarning: no label counts in step 2, .*\n\Z")
        matches(name)

        name = "llama_export_stop_ids"
        command = case(name, "--steps", 3, "--mesh", "pp=2", *self.save)
        self.succeeds(*command)
        matches(name)
        self.succeeds("run", self.run_folder, *command[2:4], "--output", self.output)
        matches(name, "logits")
        generation = json.loads((self.run_folder / "generation_config.json").read_text())
        self.assertEqual(generation["eos_token_id"], [57, 59])

        name = "llama_nan_gradient"
        self.succeeds(*case(name, "--batch", 1, "--steps", 2, *self.save))
        before = self.snapshot.read_bytes()
        self.fails("step 3 was not taken", *case(name, "--steps", 1, *self.resume, *self.save))
        self.assertEqual(self.snapshot.read_bytes(), before)


if __name__ == "__main__":
    unittest.main(verbosity=2)
