"""Inputs, settings and environments that must not give a wrong answer in silence."""

import json
import math
import os
import re
import shutil
import unittest
from pathlib import Path

from files import copy_model, floats, integers, load, store, update_json
from programs import FIXTURES, ProgramTest, needs_mpi, read_tensors

QWEN3 = FIXTURES / "families/qwen3"
CASE = QWEN3 / "case.safetensors"
REFERENCE = os.environ.get("TPKIT_REFERENCE_DIR")


class AnswersTest(ProgramTest):
    def outputs(self, *arguments, model=QWEN3, command="run", data=CASE, **options):
        files = ("--input", data, "--output", self.output)
        self.result = self.succeeds(command, model, *files, *arguments, **options)
        return read_tensors(self.output)

    def inputs(self, **rows):
        return store(self.folder / "in", {name: integers(*one) for name, one in rows.items()})

    def with_generation_config(self, **settings):
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        model = copy_model(QWEN3, self.folder / "model")
        update_json(model / "generation_config.json", **settings)
        return model

    def test_the_model_s_repetition_penalty_is_followed_unless_a_flag_overrides_it(self):
        penalised = read_tensors(QWEN3 / "penalised_expected.safetensors")["greedy"]
        plain = read_tensors(QWEN3 / "expected.safetensors")["greedy"]
        self.assertNotEqual(penalised, plain)
        model = self.with_generation_config(repetition_penalty=1.3, do_sample=True, top_k=5)
        small = self.folder / "small.safetensors"
        self.succeeds("convert", model, small, "--to", "f32")
        for where, flags, want in (
            (model, ("--mesh", "tp=3,pp=2", "--no-logits"), penalised),
            (model, ("--mesh", "ring=2"), penalised),
            (small, (), penalised),
            (QWEN3, ("--repetition-penalty", 1.3), penalised),
            (model, ("--repetition-penalty", 1), plain),
            (model, ("--no-generation-config",), plain),
        ):
            self.assertEqual(self.outputs("--generate", 12, *flags, model=where)["greedy"], want)

    def test_the_model_s_file_gives_the_defaults_for_sampling(self):
        def drawn(*flags, model=QWEN3):
            return self.outputs("--generate", 12, *flags, model=model)["generated"]

        model = self.with_generation_config(temperature=3, top_k=9, top_p=0.95, min_p=0.5)
        flags = {"--temperature": 3, "--top-k": 9, "--top-p": 0.95, "--min-p": 0.5}
        self.assertEqual(drawn("--sample", model=model), drawn(*sum(flags.items(), ())))
        for change in ({"--temperature": 9}, {"--top-k": 1}, {"--top-p": 0.1}, {"--min-p": 0}):
            got = drawn(*sum(change.items(), ()), model=model)
            self.assertEqual(got, drawn(*sum((flags | change).items(), ())))
            self.assertNotEqual(got, drawn("--sample", model=model))

    def test_min_p_draws_from_just_the_tokens_that_are_likely_enough(self):
        data = self.inputs(input_ids=[[3, 1, 4]] * 400)
        flags = ("--generate", 1, "--temperature", 2, "--min-p", 0.6, "--ranks", 3)
        got = self.outputs(*flags, data=data)
        logits = got["logits"][1][46:69]
        kept = {i for i, logit in enumerate(logits) if math.exp((logit - max(logits)) / 2) >= 0.6}
        self.assertTrue(1 < len(kept) < len(logits))
        self.assertEqual(set(got["generated"][1]), kept)

    def test_other_keys_that_change_the_ids_are_refused(self):
        neutral = {"num_beams": 1, "no_repeat_ngram_size": 0, "bad_words_ids": [], "max_length": 9}
        self.outputs("--generate", 1, model=self.with_generation_config(**neutral, typical_p=0.5))
        self.fails("typical_p is 0.5", "run", self.folder / "model", "--generate", 1, "--sample")
        for key, value in (("num_beams", 4), ("suppress_tokens", [3]), ("forced_bos_token_id", 0)):
            model = self.with_generation_config(**{key: value})
            self.fails(f"{key} is", "run", model, "--generate", 1)
            self.succeeds("run", model, "--generate", 1, "--no-generation-config")

    def test_right_padded_rows_get_their_own_replies(self):
        prompts = [[3, 1, 4, 1, 5, 9, 2], [6, 5], [8, 9, 7, 9]]
        for family in ("qwen3", "gemma3", "mistral"):  # The last two have windows.
            flags = ("--generate", 9, "--repetition-penalty", 1.2)
            model = FIXTURES / "families" / family
            alone = [
                id_
                for prompt in prompts
                for id_ in self.outputs(*flags, model=model, data=self.inputs(input_ids=[prompt]))[
                    "greedy"
                ][1]
            ]
            ids = [(prompt + [0] * 7)[:7] for prompt in prompts]
            masked = {
                "input_ids": ids,
                "attention_mask": [[int(i > 0) for i in row] for row in ids],
            }
            for more in ({}, {"position_ids": [range(7)]}):
                data = self.inputs(**masked, **more)
                got = self.outputs(*flags, "--mesh", "tp=2,ring=2", model=model, data=data)
                self.assertEqual(list(got["greedy"][1]), alone)
        data = self.inputs(input_ids=[[1, 2], [0, 0]], attention_mask=[[1, 1], [0, 0]])
        self.fails(
            "row 1 of the prompt is all padding", "run", QWEN3, "--input", data, "--generate", 1
        )

    def test_packed_sequences_train_as_they_would_in_rows_of_their_own(self):
        def step(**rows):
            flags = ("--steps", 1, "--mesh", "sp=2", "--validation", self.inputs(**rows))
            got = self.outputs(*flags, command="train", data=flags[-1])
            return got, re.search(r"validation loss (.*)", self.result.stdout)[1]

        want, validated = step(
            input_ids=[[3, 1, 4, 1], [5, 9, 2, 0]], attention_mask=[[1, 1, 1, 1], [1, 1, 1, 0]]
        )
        ids, positions = [3, 1, 4, 1, 5, 9, 2], [0, 1, 2, 3, 0, 1, 2]
        for rows in (
            {"position_ids": [positions]},
            {"position_ids": [positions], "labels": [ids]},
            {"position_ids": [positions], "attention_mask": [[1] * 7]},
            {"position_ids": [positions], "sequence_ids": [[0, 0, 0, 0, 1, 1, 1]]},
            {
                "input_ids": [[*ids, 0]],
                "position_ids": [[*positions, 1]],
                "attention_mask": [[1] * 7 + [0]],
            },
        ):
            got, loss = step(**{"input_ids": [ids]} | rows)
            self.assert_close(got, want)
            self.assertEqual(loss, validated)

    def test_a_misspelt_input_is_refused_and_a_tokenizer_s_extras_are_not(self):
        extras = {"token_type_ids": [[0, 0]], "special_tokens_mask": [[1, 0]], "labels": [[1, 2]]}
        for command in (("run",), ("train", "--steps", 1)):
            data = self.inputs(input_ids=[[1, 2]], **extras)
            self.assertEqual(self.succeeds(*command, QWEN3, "--input", data).stderr, "")
            for name in ("label", "attention_masks", "loss_mask", "token_type_ids"):
                data = self.inputs(input_ids=[[1, 2]], **{name: [[1, 1]]})
                self.fails(f"the input {name} is unknown", *command, QWEN3, "--input", data)

    def test_an_adapter_s_dropout_is_the_same_on_every_mesh_and_across_a_resume(self):
        def losses(*flags, steps=4):
            adapter = ("--lora", FIXTURES / "adapter_kinds/tied_head", "--lora-rank", 2)
            flags = (*adapter, "--lr", 0.05, "--steps", steps, *flags)
            model = FIXTURES / "families/qwen2"
            got = self.outputs(
                *flags, model=model, command="train", data=model / "case.safetensors"
            )
            return {"losses": got["losses"]}

        rate, run = ("--lora-dropout", 0.3), self.folder / "run"
        want = losses(*rate)
        with self.assertRaises(AssertionError):
            self.assert_close(losses(), want)
        for mesh in ("tp=3", "sp=2,ring=2", "dp=2,pp=2", "fsdp=2,tp=2,sp=2"):
            self.assert_close(losses(*rate, "--mesh", mesh, "--microbatches", 2), want)
        self.assert_close(losses(*rate, "--recompute"), want)
        losses(*rate, "--save", run, steps=2)
        self.assertEqual(json.loads((run / "adapter_config.json").read_text())["lora_dropout"], 0.3)
        rest = losses("--resume", run, "--mesh", "tp=2", steps=2)
        self.assert_close(rest, {"losses": ([2], want["losses"][1][2:])})

    def test_a_stored_adapter_s_dropout_applies_in_training_only(self):
        base, stored = FIXTURES / "llama_biased", FIXTURES / "adapters/llama"
        adapter = copy_model(stored / "peft", self.folder / "adapter")
        update_json(adapter / "adapter_config.json", lora_dropout=0.2)
        expected = read_tensors(stored / "expected.safetensors")
        files = {"model": base, "data": base / "case.safetensors"}
        self.assert_close(self.outputs("--lora", adapter, **files), {"logits": expected["logits"]})
        flags = ("--lora", adapter, "--lr", 0, "--steps", 2, "--validation", files["data"])
        first, second = self.outputs(*flags, command="train", **files)["losses"][1]
        self.assertIn(f"validation loss {expected['losses'][1][0]:.4f}", self.result.stdout)
        self.assertEqual(
            len({round(loss, 3) for loss in (first, second, expected["losses"][1][0])}), 3
        )
        got = self.outputs(
            "--lora", adapter, "--lora-dropout", 0, "--steps", 4, command="train", **files
        )
        self.assert_close(got, {"losses": expected["losses"]})
        experts = FIXTURES / "experts/qwen3_moe"
        flags = ("--input", experts / "case.safetensors", "--steps", 1, "--lora-dropout", 0.1)
        self.fails("cannot apply dropout to the adapter of", "train", experts, *flags)

    def test_a_config_that_asks_for_the_balance_loss_gets_it(self):
        experts = FIXTURES / "experts/qwen3_moe"
        asking = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
        model = copy_model(experts, self.folder / "model", **asking)
        files = {"command": "train", "data": experts / "case.safetensors"}
        for own, given in (((), 0.5), (("--balance-loss", 0), 0)):
            want = self.outputs("--steps", 2, "--balance-loss", given, model=experts, **files)
            self.assertEqual(self.outputs("--steps", 2, *own, model=model, **files), want)

    def test_outputs_that_are_not_finite_are_an_error(self):
        model = copy_model(QWEN3, self.folder / "model")
        weights = model / "model.safetensors"
        store(weights, load(weights) | {"model.norm.weight": floats([math.inf] * 20)})
        self.output.write_text("old")
        self.fails("logits is not all finite", "run", model, "--ranks", 2, "--output", self.output)
        self.assertEqual(self.output.read_text(), "old")

    def test_processes_that_nothing_joins_are_refused(self):
        task = {"SLURM_NTASKS": "3", "SLURM_PROCID": "0"}
        script = task | {"ENVIRONMENT": "BATCH"}
        for variables in ({"WORLD_SIZE": "3"}, task, script | {"SLURM_STEP_NUM_TASKS": "3"}):
            self.fails(
                "3 processes, but nothing joins them", "run", QWEN3, env=os.environ | variables
            )
        for variables in ({"WORLD_SIZE": "1"}, script, task | {"SLURM_STEP_NUM_TASKS": "1"}):
            self.succeeds("run", QWEN3, "--ranks", 2, env=os.environ | variables)

    @needs_mpi
    def test_processes_that_mpi_joins_run_whatever_else_is_set(self):
        self.succeeds("run", QWEN3, processes=2, env=os.environ | {"WORLD_SIZE": "2"})

    def test_a_model_that_rounds_its_inputs_gets_the_one_rank_answer(self):
        model = self.folder / "small.safetensors"
        self.succeeds(
            "convert", FIXTURES / "llama_biased", model, "--to", "nvfp4", "--dialect", "comfy"
        )

        def result(*flags):
            self.succeeds(
                "run", model, "--tokens", 150, "--generate", 4, "--output", self.output, *flags
            )
            return self.output.read_bytes()

        for activations in ("quantized", "int8"):
            want = result("--activations", activations)
            for mesh in ("tp=3", "sp=2,ring=3", "pp=2,tp=2"):
                self.assertEqual(result("--activations", activations, "--mesh", mesh), want)

    def test_openmp_s_pinning_leaves_all_the_cores(self):
        def threads(**variables):
            plain = {key: value for key, value in os.environ.items() if not key.startswith("OMP_")}
            told = self.succeeds("doctor", "--ranks", 1, env=plain | variables).stdout
            return re.search(r"threads: (\d+)", told)[1]

        self.assertEqual({threads(OMP_PROC_BIND="true"), threads(OMP_PLACES="cores")}, {threads()})

    @unittest.skipUnless(REFERENCE, "TPKIT_REFERENCE_DIR is not set")
    def test_the_field_cases(self):
        decoders = ("--generate", 8, "--ranks", 3)
        cases = {
            "adapter_inside_model": ("run", "", *decoders),
            "ct_mixed_precision": ("run", "", *decoders, "--activations", "full"),
            "gemma3_multimodal_folder": ("run", "", *decoders),
            "lora_modules_to_save": ("run", "", *decoders, "--lora", "adapter"),
            "moe_lora_fused": ("run", "", *decoders, "--lora", "adapter"),
            "moe_lora_by_expert": ("run", "", "--ranks", 3, "--lora", "adapter"),
            "packed_with_mask": ("train", "", "--steps", 1, "--mesh", "sp=3"),
            "qwen2_repetition_penalty": ("run", "", *decoders),
            "wan_lora_diff": ("run", "", "--ranks", 3, "--lora", "adapter/lora.safetensors"),
            "wan_original_names": ("run", "wan.safetensors", "--ranks", 3),
            "wan22_two_transformers": ("run", "pipeline/transformer_2", "--ranks", 3),
        }
        for name, (command, model, *flags) in cases.items():
            with self.subTest(name):
                folder = Path(REFERENCE) / "field" / name
                files = {"model": folder / model, "data": folder / "case.safetensors"}
                got = self.outputs(*flags, command=command, cwd=folder, **files)
                expected = read_tensors(folder / "expected.safetensors")
                self.assert_close(got, {key: expected[key] for key in expected.keys() & got.keys()})

        folder, base = Path(REFERENCE) / "field/lora_merge_quantised", self.folder / "base"
        self.succeeds("convert", folder, base, "--to", "nvfp4")
        merge = (self.folder / "merged", "--to", "nvfp4", "--lora", folder / "adapter")
        self.fails("would survive rounding", "convert", base, *merge)
        self.succeeds("convert", folder, *merge)


if __name__ == "__main__":
    unittest.main(verbosity=2)
