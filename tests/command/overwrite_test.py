"""No command loses a model, an adapter, a run or its log, and no accident loses a run's work."""

import contextlib
import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import unittest

from files import content_of, copy_model, floats, load, rename, store, update_json
from programs import BIN, FIXTURES, ProgramTest, read_tensors, split_file

MODEL = FIXTURES / "families/qwen3"
OTHER = FIXTURES / "llama_tied"  # It has shards.
ADAPTER = FIXTURES / "adapters/llama/peft"
CASE = MODEL / "case.safetensors"
TRAIN = ("train", MODEL, "--input", CASE)
ONE_STEP = (*TRAIN, "--steps", 1)
FULL_RUN = {"snapshot.safetensors", "model.safetensors", "config.json"}
ADAPTER_RUN = {"snapshot.safetensors", "adapter_model.safetensors", "adapter_config.json"}


class OverwriteTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.run_folder = self.folder / "run"
        self.log = self.folder / "log.jsonl"
        self.save = ("--save", self.run_folder)
        self.resume = ("--resume", self.run_folder)

    def refused(self, message, *arguments):
        before = content_of(self.folder)
        self.fails(message, *arguments)
        self.assertEqual(content_of(self.folder), before)

    def names(self):
        return {path.name for path in self.run_folder.iterdir()}

    def header(self):
        file = self.run_folder / "snapshot.safetensors"
        return json.loads(split_file(file)[0]["__metadata__"]["tpkit.snapshot"])

    def test_a_model_or_an_adapter_is_replaced_only_with_overwrite_and_then_whole(self):
        convert = ("convert", MODEL, self.run_folder / "model.safetensors", "--to", "bf16")
        writers = [
            ((*ONE_STEP, *self.save), FULL_RUN),
            ((*ONE_STEP, *self.save, "--lora-rank", 2), ADAPTER_RUN),
            (convert, FULL_RUN - {"snapshot.safetensors"}),
        ]
        for there in (OTHER, FIXTURES / "families/wan", ADAPTER, FIXTURES / "adapter_0_2"):
            for command, files in writers:
                with self.subTest(there=there.name, files=files):
                    shutil.rmtree(self.run_folder, ignore_errors=True)
                    copy_model(there, self.run_folder)
                    self.refused("--overwrite", *command)
                    self.succeeds(*command, "--overwrite")
                    self.assertEqual(self.names() - {"README.md", "log.jsonl"}, files)

    def test_a_tokenizer_is_replaced_only_with_overwrite(self):
        model = copy_model(MODEL, self.folder / "model")
        (model / "tokenizer.json").write_text("mine")
        convert = ("convert", model, self.run_folder, "--to", "fp8")
        self.run_folder.mkdir()
        (self.run_folder / "tokenizer.json").write_text("theirs")
        self.refused("tokenizer.json: it is a tokenizer's", *convert)
        self.refused("tokenizer.json", "train", model, *ONE_STEP[2:], *self.save)
        self.refused("tokenizer", "convert", MODEL, model / "tokenizer.json", "--to", "f32")
        (self.run_folder / "tokenizer.json").write_text("mine")
        shutil.copy(model / "config.json", self.run_folder)
        self.succeeds(*convert)
        (self.run_folder / "merges.txt").write_text("of the old tokenizer")
        self.succeeds(*convert, "--overwrite")
        self.assertEqual(self.names(), {"model.safetensors", "config.json", "tokenizer.json"})

    def test_overwrite_never_takes_an_input(self):
        model = copy_model(MODEL, self.folder / "model")
        train = ("train", model, *ONE_STEP[2:], "--save", model, "--overwrite")
        self.refused("would overwrite an input", *train)
        self.refused("would overwrite an input", *train, "--lora-rank", 2)
        self.refused("overwrite an input", "convert", model, model, "--to", "fp8", "--overwrite")

    def test_a_run_and_its_log_are_replaced_only_by_the_run_that_resumes_them(self):
        logged = ("--log", self.log)
        self.succeeds(*TRAIN, "--steps", 3, *self.save, *logged)
        self.refused("go on with its run by --resume", *ONE_STEP, *self.save)
        self.refused("it is a training log", *ONE_STEP, *logged)
        self.refused("it is a training log", "run", "--output", self.log)
        other = self.folder / "other"
        self.succeeds(*ONE_STEP, "--lora-rank", 1, "--batch", 1, "--save", other)
        self.refused("it is a training log", *ONE_STEP, "--resume", other, *logged)
        self.refused("it is a snapshot", *ONE_STEP, "--resume", other, *self.save)

        self.succeeds(*ONE_STEP, *self.resume, "--save", f"{self.run_folder}/.", *logged)
        self.assertEqual(len(self.log.read_text().splitlines()), 4)
        self.succeeds(*ONE_STEP, *self.save, *logged, "--overwrite")
        self.assertEqual((self.header()["steps"], len(self.log.read_text().splitlines())), (1, 1))

    def test_a_result_is_written_again_but_never_over_or_before_a_model(self):
        for _ in range(2):
            self.succeeds(*ONE_STEP, "--output", self.output, "--trace", self.folder / "trace")
        model = copy_model(OTHER, self.folder / "model")
        self.succeeds("run", MODEL, "--output", model / "logits.safetensors")
        self.refused("would hide", "run", MODEL, "--output", model / "model.safetensors")
        self.refused("would hide", "run", MODEL, "--output", model / "adapter_config.json")
        small = self.folder / "small.safetensors"
        self.succeeds("convert", MODEL, small, "--to", "fp8")
        for target in (small, model / "config.json", next(model.glob("model-*"))):
            self.refused("would be lost", "run", MODEL, "--output", target)
            self.refused("would be lost", "run", MODEL, "--trace", target)
            self.refused("would be lost", *ONE_STEP, "--log", target)
            self.refused("would be lost", "convert", MODEL, target, "--to", "f32")
        self.succeeds("convert", MODEL, small, "--to", "f32", "--overwrite")

    @contextlib.contextmanager
    def training(self, *arguments, command=TRAIN, **options):
        """An endless run that has taken three steps."""
        flags = (*command, "--total-steps", 10**6, *self.save, *arguments)
        with subprocess.Popen(
            [BIN / "tpkit", *map(str, flags)], stdout=subprocess.PIPE, text=True, **options
        ) as job:
            try:
                self.assertTrue(any(line.startswith("step 3 ") for line in job.stdout))
                yield job
            finally:
                job.kill()

    def test_a_closed_terminal_or_pipe_saves_the_run(self):
        def hears_hangups():
            signal.signal(signal.SIGHUP, signal.SIG_DFL)

        for number in (signal.SIGHUP, signal.SIGPIPE):
            with self.training("--overwrite", "--ranks", 2, preexec_fn=hears_hangups) as job:
                job.send_signal(number) if number == signal.SIGHUP else job.stdout.close()
                self.assertEqual(job.wait(60), 128 + number)
            self.assertGreaterEqual(self.header()["steps"], 3)
            self.assertEqual(self.names(), FULL_RUN)
            shutil.rmtree(self.run_folder)

    def test_a_log_that_cannot_be_written_stops_the_run_once_it_is_saved(self):
        limit = 20_000  # The adapter and its snapshot fit.

        def with_little_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

        flags = ("--steps", 9999, "--lora-rank", 1, "--lora-targets", "v_proj", "--ranks", 2)
        command = (*TRAIN, *flags, *self.save, "--log", self.log)
        self.fails("log.jsonl: cannot write it", *command, preexec_fn=with_little_room)
        self.assertEqual(self.header()["steps"], self.log.read_text().count("\n") + 1)
        self.assertEqual(self.names(), ADAPTER_RUN)

    def test_files_that_change_during_training_change_nothing(self):
        for spoil in (lambda size: b"", lambda size: b"\1" * size):
            shutil.rmtree(self.folder)
            model = copy_model(MODEL, self.folder / "model")
            (model / "tokenizer.json").write_text("mine")
            data = shutil.copyfile(CASE, model / "data")
            frozen = ("--freeze", "*.embed_tokens.*", "--batch", 2)
            with self.training(*frozen, command=("train", model, "--input", data)) as job:
                for path in model.iterdir():
                    path.write_bytes(spoil(path.stat().st_size))
                job.terminate()
                self.assertEqual(job.wait(60), 128 + signal.SIGTERM)
            calm = self.folder / "calm"
            self.succeeds(*TRAIN, *frozen, "--steps", self.header()["steps"], "--save", calm)
            weights = [load(run / "model.safetensors") for run in (calm, self.run_folder)]
            self.assertEqual(*weights)
            self.assertEqual((self.run_folder / "tokenizer.json").read_text(), "mine")
            self.assertEqual(self.names(), FULL_RUN | {"tokenizer.json"})

    def test_a_run_resumes_only_under_its_own_config(self):
        self.succeeds(*ONE_STEP, *self.save)
        model = copy_model(MODEL, self.folder / "model", transformers_version="9", dtype="float16")
        command = ("train", model, *ONE_STEP[2:], *self.resume)
        self.succeeds(*command)
        rope = json.loads((model / "config.json").read_text())["rope_parameters"]
        update_json(model / "config.json", rope_parameters=rope | {"rope_theta": 301})
        self.fails("rope_parameters.rope_theta was 300.0, but is now 301.0", *command)

    def test_the_default_rate_suits_what_is_trained_and_a_resumed_run_keeps_its_own(self):
        for flags, rate in (((), 2e-5), (("--lora-rank", 2), 1e-3), (("--lr", 0.5), 0.5)):
            result = self.succeeds(*ONE_STEP, *self.save, "--overwrite", *flags)
            self.assertNotIn("will be kept", result.stdout)
            self.succeeds(*ONE_STEP, *self.save, *self.resume)
            self.assertEqual(self.header()["adamw"]["learning_rate"], rate)
        told = self.succeeds(*ONE_STEP).stdout
        self.assertLess(told.index("nothing that this run learns"), told.index("step 1 "))

    def test_overwriting_takes_all_of_the_old_model_and_nothing_of_another(self):
        convert = ("convert", MODEL, self.run_folder, "--to", "f32", "--overwrite")
        copy_model(OTHER, self.run_folder)
        update_json(self.run_folder / "generation_config.json", repetition_penalty=2)
        store(self.run_folder / "pytorch_lora_weights.safetensors", {"a.alpha": floats([1])})
        self.succeeds(*convert)
        self.assertEqual(self.names(), {"model.safetensors", "config.json"})

        other = copy_model(MODEL, self.folder / "other")
        (self.run_folder / "model.safetensors").unlink()
        (self.run_folder / "model.safetensors").symlink_to(other / "model.safetensors")
        self.refused("whose model would be lost", *convert)

    def test_weights_under_a_name_of_their_own_keep_their_config_and_their_folder(self):
        copy_model(MODEL, self.run_folder, note="theirs")
        (self.run_folder / "model.safetensors").rename(self.run_folder / "mine.safetensors")
        self.refused("--overwrite", *ONE_STEP, *self.save)
        (self.run_folder / "config.json").unlink()
        hiding = ("--output", self.run_folder / "model.safetensors")
        self.refused("would hide or spoil the model that mine", "run", MODEL, *hiding)

    def test_convert_keeps_out_of_a_folder_that_a_run_has_locked(self):
        self.run_folder.mkdir()
        with open(self.run_folder / ".tpkit.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.refused("another job", "convert", MODEL, self.run_folder, "--to", "f32")

    def test_a_log_replaces_no_lines_that_it_cannot_tell_for_its_own(self):
        self.succeeds(*ONE_STEP, *self.save)
        for text in ('{"step": 2, "loss": 1}\n', '{"text": "a data set"}\n'):
            self.log.write_text(text)
            self.refused("--overwrite", *ONE_STEP, *self.resume, "--log", self.log)

    def test_an_adapter_is_not_converted_without_its_model(self):
        self.refused("with --lora", "convert", ADAPTER, self.run_folder, "--to", "f32")

    def test_a_large_update_of_the_head_hides_no_loss_in_the_blocks(self):
        base = self.folder / "base.safetensors"
        self.succeeds("convert", FIXTURES / "llama_biased", base, "--to", "nvfp4")
        layers = {"model.layers.1.mlp.down_proj": (48, 80, 1e-3), "lm_head": (31, 48, 1)}
        pairs = {}
        for layer, (outputs, inputs, size) in layers.items():
            pairs[f"{layer}.lora_A.weight"] = floats([size] * inputs, 1, inputs)
            pairs[f"{layer}.lora_B.weight"] = floats([size] * outputs, outputs, 1)
        lora = ("--lora", store(self.folder / "adapter.safetensors", pairs))
        self.refused("would survive rounding", "convert", base, self.output, *lora, "--to", "nvfp4")

    def test_a_saved_adapter_has_peft_s_names_and_names_no_base_that_lacks_an_adapter(self):
        bare = copy_model(MODEL, self.folder / "bare")
        rename(bare / "model.safetensors", lambda name: name.removeprefix("model."))
        self.succeeds("train", bare, *ONE_STEP[2:], "--lora-rank", 2, *self.save)
        name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
        self.assertIn(name, load(self.run_folder / "adapter_model.safetensors"))
        second = self.folder / "second"
        self.succeeds(*ONE_STEP, "--lora", self.run_folder, "--lora-rank", 2, "--save", second)
        config = json.loads((second / "adapter_config.json").read_text())
        self.assertIsNone(config["base_model_name_or_path"])

    def test_transformers_is_kept_from_experts_that_it_would_misread(self):
        for target, guarded in (("nvfp4", True), ("int8", True), ("fp8", False)):
            out = self.folder / target
            out.mkdir()
            result = self.succeeds("convert", FIXTURES / "experts/qwen3_moe", out, "--to", target)
            self.assertEqual("but not transformers" in result.stdout, guarded)
            config = json.loads((out / "config.json").read_text())
            self.assertEqual("attn_implementation" in config, guarded)
            self.succeeds("run", out)

    def test_transformers_is_kept_from_separate_experts_that_it_reads_only_fused(self):
        for source, target, guarded in (
            ("gguf/gpt_oss_mxfp4", "f32", True),
            ("gguf/gemma4_moe.gguf", "bf16", True),
            ("hybrids/gemma4_moe", "fp8", True),
            ("hybrids/gpt_oss", "f32", False),
        ):
            out = self.folder / f"{source.replace('/', '-')}-{target}"
            out.mkdir()
            result = self.succeeds("convert", FIXTURES / source, out, "--to", target)
            self.assertEqual("transformers" in result.stdout.splitlines()[-1], guarded)
            config = json.loads((out / "config.json").read_text())
            self.assertEqual("attn_implementation" in config, guarded)
            self.succeeds("run", out)

    def test_a_merge_that_rounding_would_undo_is_refused(self):
        def adapter(size):
            def matrix(rows, columns):
                return floats(
                    [(i * 7 % 11 - 5) * size for i in range(rows * columns)], rows, columns
                )

            layer = "model.layers.1.mlp.down_proj"
            pair = {
                f"{layer}.lora_A.weight": matrix(2, 80),
                f"{layer}.lora_B.weight": matrix(48, 2),
            }
            return store(self.folder / "adapter.safetensors", pair)

        for target in ("nvfp4", "fp8", "int8", "bf16"):
            base, merged = self.folder / f"{target}.base", self.folder / f"{target}.merged"
            self.succeeds("convert", FIXTURES / "llama_biased", base, "--to", target)
            merge = ("convert", base, merged, "--lora")
            self.refused("would survive rounding", *merge, adapter(1e-3), "--to", target)
            self.succeeds(*merge, adapter(1e-3), "--to", "f32")
            self.succeeds(*merge, adapter(0.1), "--to", target, "--overwrite")

    def test_a_saved_adapter_names_its_task_and_its_base_without_a_local_path(self):
        cached = self.folder / "hub/models--some-org--a-model/snapshots/0123"
        copy_model(MODEL, cached)
        model = copy_model(MODEL, self.folder / "model")
        self.succeeds("convert", OTHER, model / "small.safetensors", "--to", "nvfp4")
        bases = {"model": "model", model: "model", cached: "some-org/a-model"}
        for given, recorded in (bases | {model / "small.safetensors": None}).items():
            flags = ("--lora-rank", 2, "--overwrite", *self.save)
            self.succeeds("train", given, *ONE_STEP[2:], *flags, cwd=self.folder)
            config = json.loads((self.run_folder / "adapter_config.json").read_text())
            self.assertEqual(config["base_model_name_or_path"], recorded)
            self.assertEqual(config["task_type"], "CAUSAL_LM")

    def test_an_adapter_for_experts_is_saved_with_targets_that_peft_can_fuse(self):
        experts = FIXTURES / "experts/qwen3_moe"
        case = ("--input", experts / "case.safetensors", "--steps", 1)
        self.succeeds("train", experts, *case, "--lora-rank", 2, *self.save)
        config = json.loads((self.run_folder / "adapter_config.json").read_text())
        self.assertLess({"gate_proj", "up_proj", "down_proj"}, set(config["target_modules"]))
        self.assertNotIn("experts", str(config["target_modules"]))

    @unittest.skipUnless(os.path.exists("/dev/full"), "needs /dev/full")
    def test_a_result_is_written_though_nothing_can_be_printed(self):
        with open("/dev/full", "w") as full:
            command = [BIN / "tpkit", "run", MODEL, "--input", CASE, "--output", self.output]
            result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, check=False)
        self.assertEqual(result.returncode, 1)
        expected = read_tensors(MODEL / "expected.safetensors")
        self.assert_close(read_tensors(self.output), {"logits": expected["logits"]})


if __name__ == "__main__":
    unittest.main(verbosity=2)
