"""Runs and trains adapters with the command."""

import json
import shutil
import unittest

from programs import FIXTURES, ProgramTest, needs_mpi, read_tensors, split_file

BASE = FIXTURES / "llama_biased"
ADAPTER = FIXTURES / "adapters/llama/peft"
CASE = ("--input", BASE / "case.safetensors")
TRAIN = ("train", BASE, *CASE, "--steps", 1)
EXPECTED = read_tensors(ADAPTER.parent / "expected.safetensors")


class LoraTest(ProgramTest):
    def result(self, name, command, *arguments, model=BASE, **options):
        self.succeeds(command, model, *CASE, "--output", self.output, *arguments, **options)
        return {name: read_tensors(self.output)[name]}

    def test_scales_multiply_and_adapters_add(self):
        halves = ("--lora", f"{ADAPTER}:0.25", "--lora", f"{ADAPTER}:0.75")
        got = self.result("logits", "run", *halves, "--mesh", "tp=3", "--check")
        self.assert_close(got, {"logits": EXPECTED["logits"]})
        plain = self.result("logits", "run")
        self.assert_close(self.result("logits", "run", "--lora", f"{ADAPTER}:0"), plain)

    def test_a_path_may_hold_a_colon(self):
        copy = shutil.copytree(ADAPTER, self.folder / "step:2")
        got = self.result("logits", "run", "--lora", copy)
        self.assert_close(got, {"logits": EXPECTED["logits"]})

    @needs_mpi
    def test_training_goes_on_from_an_adapter_as_in_peft(self):
        flags = ("--lora", ADAPTER, "--steps", 4, "--mesh", "fsdp=2,tp=2")
        got = self.result("losses", "train", *flags, processes=4)
        self.assert_close(got, {"losses": EXPECTED["losses"]})

    def test_an_adapter_over_packed_weights_trains_as_over_their_values(self):
        new = ("--lora-rank", 3, "--lora-alpha", 6, "--steps", 3)
        for form in ("nvfp4", "fp8"):
            with self.subTest(form):
                packed, plain = (self.folder / form / name for name in ("packed", "plain"))
                packed.parent.mkdir()
                self.succeeds("convert", BASE, packed, "--to", form)
                self.succeeds("convert", packed, plain, "--to", "f32")
                self.fails("--lora-rank", "train", packed, *CASE, "--steps", 1)
                want = self.result("losses", "train", *new, model=plain)
                flags = ("--activations", "full", "--mesh", "fsdp=2,tp=3")
                self.assert_close(self.result("losses", "train", *new, *flags, model=packed), want)
                self.assertLess(want["losses"][1][2], want["losses"][1][0])

    def test_a_new_adapter_is_saved_for_peft_and_resumed_without_its_flags(self):
        run = self.folder / "run"
        new = ("--lora-rank", 3, "--lora-alpha", 6, "--lora-targets", "q_proj,down_proj")
        straight = self.result("losses", "train", *new, "--steps", 4)["losses"][1]
        self.result("losses", "train", *new, "--steps", 2, "--save", run)
        config = json.loads((run / "adapter_config.json").read_text())
        self.assertEqual((config["r"], config["lora_alpha"]), (3, 6))
        header = split_file(run / "adapter_model.safetensors")[0]
        name = "base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"
        self.assertEqual((header[name]["shape"], len(header)), ([3, 80], 9))
        self.assertFalse((run / "model.safetensors").exists())

        want = {"losses": ([2], straight[2:])}
        self.assert_close(self.result("losses", "train", "--resume", run, "--steps", 2), want)
        got = self.result("losses", "train", "--lora", run, "--steps", 1)
        self.assert_close(got, {"losses": ([1], straight[2:3])})

    def test_an_adapter_that_is_read_is_not_overwritten(self):
        copy = shutil.copytree(ADAPTER, self.folder / "adapter")
        self.fails("choose another folder", *TRAIN, "--lora", copy, "--save", copy)

    def test_a_resumed_run_needs_the_adapter_that_it_began_with(self):
        run = self.folder / "run"
        self.succeeds(*TRAIN, "--lora", ADAPTER, "--save", run)
        self.fails("it trained an adapter", *TRAIN, "--resume", run)
        got = self.result("losses", "train", "--resume", run, "--lora", ADAPTER, "--steps", 3)
        self.assert_close(got, {"losses": ([3], EXPECTED["losses"][1][1:])})

    def test_mistakes_are_named(self):
        self.fails("another model's adapter", "run", FIXTURES / "llama_tied", "--lora", ADAPTER)
        self.fails("nowhere", "run", BASE, "--lora", self.folder / "nowhere")
        self.fails("ends in qproj", *TRAIN, "--lora-targets", "qproj")
        self.fails("--lora-rank", *TRAIN, "--lora-rank", 0)


if __name__ == "__main__":
    unittest.main()
