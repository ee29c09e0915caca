"""Runs each family, and generates, through the command as a user does."""

import array
import json
import os
import re
import shutil
import struct
import unittest

from programs import FIXTURES, ProgramTest, measure, needs_mpi, read_tensors, write_ids

FAMILIES = FIXTURES / "families"
QWEN3 = FAMILIES / "qwen3"
DECODERS = [FAMILIES / name for name in ("mistral", "qwen2", "qwen3", "gemma3", "llama_yarn")]


def write_wide_model(folder, words, width):
    """A tied Llama with one block, all of whose weights are 1/16."""
    shapes = {"embed_tokens": [words, width], "norm": [width]}
    shapes |= {f"layers.0.{name}_layernorm": [width] for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": [width, width] for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": [width, width] for name in ("gate", "up", "down")}
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size + 4 * shape[0] * (shape[1] if len(shape) > 1 else 1)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        size = offsets[1]
    text = json.dumps(header).encode()
    data = array.array("f", [1 / 16]).tobytes() * (size // 4)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": width}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes))


class GenerateTest(ProgramTest):
    def outputs(self, model, *arguments, command="run", case="case", **options):
        inputs = (model if (model / "case.safetensors").exists() else QWEN3) / f"{case}.safetensors"
        self.result = self.succeeds(
            command, model, "--input", inputs, "--output", self.output, *arguments, **options
        )
        return read_tensors(self.output)

    def assert_expected(self, got, folder, names):
        expected = read_tensors(folder / "expected.safetensors")
        self.assert_close(got, {name: expected[names[name]] for name in names})

    def altered(self, **settings):
        model = shutil.copytree(QWEN3, self.folder / "model", dirs_exist_ok=True)
        config = json.loads((QWEN3 / "config.json").read_text()) | settings
        (model / "config.json").write_text(json.dumps(config))
        return model

    def test_each_decoder_runs_generates_and_trains(self):
        for folder in DECODERS:
            with self.subTest(folder.name):
                got = self.outputs(folder, "--ranks", 3, "--generate", 12, "--check")
                self.assertEqual(self.result.stderr, "")
                self.assert_expected(got, folder, {"logits": "logits", "greedy": "greedy"})
                got = self.outputs(folder, "--generate", 12, "--no-logits", case="padded_case")
                self.assertEqual(list(got), ["greedy"])
                self.assert_expected(got, folder, {"greedy": "padded_greedy"})
                got = self.outputs(folder, "--mesh", "ring=2", case="packed_case")
                self.assert_expected(got, folder, {"logits": "packed_logits"})
                flags = ("--steps", 3, "--lr", 1e-3, "--mesh", "dp=2,tp=2")
                got = self.outputs(folder, *flags, command="train")
                names = {name: name for name in got} | {"losses": "adamw_losses"}
                self.assert_expected(got, folder, names)

    def test_wan_runs_but_neither_generates_nor_trains(self):
        wan = FAMILIES / "wan"
        got = self.outputs(wan, "--mesh", "tp=2,sp=2", "--check")
        self.assert_expected(got, wan, {"sample": "sample"})
        self.succeeds("run", wan, "--ranks", 5, "--tokens", 3, "--check")
        self.fails("decoders, but this is Wan", "run", wan, "--generate", 1)
        self.fails("decoders, but this is Wan", "train", wan, "--input", self.output, "--steps", 1)

    def test_each_family_plans_and_converts(self):
        for folder in [*DECODERS, FAMILIES / "wan"]:
            with self.subTest(folder.name):
                for model in (folder, folder / "config.json"):
                    self.assertIn("The mesh", self.succeeds("plan", model, "--ranks", 5).stdout)
                for target in ("nvfp4", "fp8"):
                    flags = ("--to", target, "--dialect", "comfy", "--overwrite")  # It pads.
                    self.succeeds("convert", folder, self.output, *flags)
                    self.succeeds("run", self.output, "--ranks", 3, "--tokens", 9, "--check")

    def test_a_draw_depends_on_the_seed_and_not_on_the_mesh(self):
        flags = ["--generate", 9, "--temperature", 2, "--top-k", 15, "--top-p", 0.9]
        alone = self.outputs(QWEN3, *flags, "--seed", 5)
        self.assertEqual(sorted(alone), ["generated", "logits"])
        for more in (["--mesh", "tp=3,ring=2", "--check"], ["--mesh", "pp=2,tp=2", "--no-logits"]):
            got = self.outputs(QWEN3, *flags, "--seed", 5, *more)
            self.assertEqual(got["generated"], alone["generated"])
        self.assertNotEqual(self.outputs(QWEN3, *flags)["generated"], alone["generated"])

    def test_the_narrowest_filters_give_the_greedy_ids(self):
        for flag, value, name in [
            ("--top-k", 1, "generated"),
            ("--top-p", 1e-9, "generated"),
            ("--temperature", 0, "greedy"),
        ]:
            got = self.outputs(QWEN3, "--generate", 12, "--ranks", 2, flag, value)
            self.assert_expected(got, QWEN3, {name: "greedy"})

    def test_rows_stop_only_if_asked_to(self):
        ids = list(read_tensors(QWEN3 / "expected.safetensors")["greedy"][1])
        rows = [ids[start : start + 12] for start in (0, 12, 24)]
        ends = [row[2] for row in rows]
        model = self.altered(eos_token_id=rows[0][0])
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        self.assertEqual(list(self.outputs(model, "--generate", 12)["greedy"][1]), ids)

        shape, got = self.outputs(model, "--generate", 12, "--stop", "--ranks", 2)["greedy"]
        kept = [row[: 1 + min(row.index(end) for end in ends if end in row)] for row in rows]
        self.assertEqual(shape, [3, max(map(len, kept))])
        self.assertEqual(list(got), [i for row in kept for i in (row + [ends[0]] * 3)[: shape[1]]])
        printed = re.findall(r"^greedy: (.*)", self.result.stdout, re.MULTILINE)
        self.assertEqual([list(map(int, line.split())) for line in printed], kept)

    def test_the_prompt_is_read_once_and_speeds_are_printed(self):
        self.outputs(QWEN3, "--generate", 5)
        self.assertNotIn("forward:", self.result.stdout)
        self.assertRegex(self.result.stdout, r"prompt: 33 tokens, [\d.]+ tokens/s")
        self.assertRegex(self.result.stdout, r"decoding: 12 tokens, [\d.]+ tokens/s")
        self.assertEqual(self.outputs(QWEN3, "--generate", 0)["logits"][0], [3, 11, 23])

    @unittest.skipIf(os.environ.get("TPKIT_SANITIZED"), "sanitizers cost memory")
    def test_memory_does_not_grow_with_tokens_times_words(self):
        write_wide_model(self.folder, 128_000, 28)
        ids = write_ids(self.folder / "ids", input_ids=range(4096))
        flags = ["--generate", "4", "--output", self.output, "--no-logits"]
        errors, _, megabytes = measure("run", self.folder, "--input", ids, *flags)
        self.assertEqual((errors, read_tensors(self.output)["greedy"][0]), ("", [1, 4]))
        self.assertLess(megabytes, 300)

    def test_flags_that_do_not_fit_are_refused_or_warned_of(self):
        self.fails("--top-k requires --generate", "run", QWEN3, "--top-k", 3)
        self.fails("--top-p: expected at most 1", "run", QWEN3, "--generate", 1, "--top-p", 2)
        self.fails("not negative", "run", QWEN3, "--generate", 1, "--temperature", "nan")
        self.fails("qkv-order means nothing", "run", QWEN3, "--qkv-order", "original")
        for flags in (["--seed", 3], ["--stop"]):
            errors = self.succeeds("run", QWEN3, "--generate", 1, *flags).stderr
            self.assertIn(f"{flags[0]} does nothing", errors)

    def test_another_family_s_weights_are_refused(self):
        model = self.altered(model_type="llama", sliding_window=None)
        unread = "model.layers.0.self_attn.k_norm.weight, model.layers.0.self_attn.q_norm.weight"
        self.fails(unread, "run", model)

    def test_attention_s_dropout_is_refused_only_in_training(self):
        model = self.altered(attention_dropout=0.1)
        self.outputs(model)
        self.assertEqual(self.result.stderr, "")
        flags = ("--input", QWEN3 / "case.safetensors", "--steps", 1)
        self.fails("attention_dropout is 0.1", "train", model, *flags)

    @needs_mpi
    def test_processes_sample_what_threads_do(self):
        flags = ["--generate", 9, "--top-p", 0.9, "--mesh", "tp=2,ring=2"]
        self.assertEqual(self.outputs(QWEN3, *flags, processes=4), self.outputs(QWEN3, *flags))


if __name__ == "__main__":
    unittest.main(verbosity=2)
