"""Models and adapters as people really have them: each gives the right answer, or is refused."""

import json
import re
import shutil
import unittest

from files import copy_model, floats, load, rename, store, update_json
from programs import FIXTURES, ProgramTest, read_tensors

QWEN3 = FIXTURES / "families/qwen3"
GEMMA3 = FIXTURES / "families/gemma3"
WAN = FIXTURES / "families/wan"
LLAMA = FIXTURES / "llama_biased"
WAN_WEIGHTS = "diffusion_pytorch_model.safetensors"
ORIGINAL_WAN = {
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    r"\.to_": ".",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
}


def original_wan_name(name):
    for pattern, replacement in ORIGINAL_WAN.items():
        name = re.sub(pattern, replacement, name)
    return name


class FoldersTest(ProgramTest):
    def outputs(self, model, like, *arguments, command="run"):
        case = ("--input", like / "case.safetensors", "--output", self.output)
        self.result = self.succeeds(command, model, *case, *arguments)
        return read_tensors(self.output)

    def runs_as(self, model, like, *arguments, name="logits", answers=None):
        expected = read_tensors((answers or like) / "expected.safetensors")
        got = self.outputs(model, like, "--ranks", 3, *arguments)
        self.assert_close(got, {name: expected[name]})
        self.assertEqual(self.result.stderr, "")

    def copy(self, source, **settings):
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        return copy_model(source, self.folder / "model", **settings)

    def test_an_adapter_in_the_model_s_folder_is_applied_once(self):
        model, adapter = self.copy(LLAMA), FIXTURES / "adapters/llama"
        shutil.copytree(adapter / "peft", model, dirs_exist_ok=True)
        self.runs_as(model, LLAMA, answers=adapter)
        self.runs_as(model, LLAMA, "--lora", model, answers=adapter)
        self.runs_as(model / "model.safetensors", LLAMA)

    def test_of_a_file_and_an_index_the_model_s_own_library_decides(self):
        for like, weights, name in (
            (QWEN3, "model.safetensors", "logits"),
            (WAN, WAN_WEIGHTS, "sample"),
        ):
            model = self.copy(like)
            right = load(model / weights)
            wrong = {
                key: (kind, shape, bytes(len(data))) for key, (kind, shape, data) in right.items()
            }
            store(model / weights, wrong if like == WAN else right)
            store(model / "shard.safetensors", right if like == WAN else wrong)
            index = dict.fromkeys(right, "shard.safetensors")
            update_json(model / f"{weights}.index.json", weight_map=index)
            self.runs_as(model, like, name=name)

    def test_a_pipeline_with_two_transformers_is_refused_naming_both(self):
        copy_model(WAN, self.folder / "transformer")
        self.runs_as(self.folder, WAN, name="sample")
        copy_model(WAN, self.folder / "transformer_2")
        self.fails(
            "transformer for timesteps from its boundary up and transformer_2", "run", self.folder
        )
        self.runs_as(self.folder / "transformer_2", WAN, name="sample")

    def test_a_converted_folder_follows_its_edited_config(self):
        edited = copy_model(QWEN3, self.folder / "edited", rms_norm_eps=0.5)
        converted = self.folder / "converted/model.safetensors"
        self.succeeds("convert", QWEN3, converted, "--to", "f32")
        self.runs_as(converted.parent, QWEN3)
        update_json(converted.with_name("config.json"), rms_norm_eps=0.5)
        self.assert_close(self.outputs(converted.parent, QWEN3), self.outputs(edited, QWEN3))

    def test_a_tensor_that_the_index_leaves_out_is_not_passed_over(self):
        model = copy_model(FIXTURES / "llama_tied", self.folder / "model")
        shard = model / "model-00001-of-00003.safetensors"
        store(shard, load(shard) | {"model.layers.0.extra.weight": floats([1])})
        self.fails("model.layers.0.extra.weight", "run", model)

    def test_the_halves_of_a_copied_layer_s_wrapper_change_nothing(self):
        kind = FIXTURES / "adapter_kinds/embedding_copy"
        adapter = copy_model(kind, self.folder / "adapter")
        tensors = load(adapter / "adapter_model.safetensors")
        stem = "base_model.model.model.embed_tokens"
        dtype, shape, data = tensors[f"{stem}.modules_to_save.weight"] = tensors[f"{stem}.weight"]
        tensors[f"{stem}.original_module.weight"] = dtype, shape, bytes(len(data))
        store(adapter / "adapter_model.safetensors", tensors)
        base = FIXTURES / "families/qwen2"
        self.runs_as(base, base, "--lora", adapter, answers=kind)

    def test_a_router_s_alpha_goes_by_its_parameter_s_name(self):
        base = FIXTURES / "experts/qwen3_moe"
        experts, width = load(base / "model.safetensors")["model.layers.1.mlp.gate.weight"][1]
        adapter = self.folder / "adapter"
        adapter.mkdir()
        stem = "base_model.model.model.layers.1.mlp.gate"
        pair = {
            f"{stem}.lora_A.weight": floats([0.1 * (i % 3) for i in range(width)], 1, width),
            f"{stem}.lora_B.weight": floats(list(range(experts)), experts, 1),
        }
        store(adapter / "adapter_model.safetensors", pair)
        config = adapter / "adapter_config.json"
        update_json(config, r=1, lora_alpha=16, target_parameters=["mlp.gate.weight"])
        want = self.outputs(base, base, "--lora", adapter)
        update_json(config, lora_alpha=0.01, alpha_pattern={"gate.weight": 16})
        self.assert_close(self.outputs(base, base, "--lora", adapter), want)

    def test_names_under_a_wrapper_are_read(self):
        for wrapped in (
            lambda name: "_orig_mod." + name,
            lambda name: "module." + name,
            lambda name: "module._orig_mod." + name,
            lambda name: re.sub(r"(\.\d+\.)", r"\1_checkpoint_wrapped_module.", name, count=1),
            lambda name: "model." + name,
            lambda name: "module._forward_module.module." + name,
        ):
            rename(self.copy(QWEN3) / "model.safetensors", wrapped)
            self.runs_as(self.folder / "model", QWEN3)
            rename(self.copy(WAN) / WAN_WEIGHTS, wrapped)
            self.runs_as(self.folder / "model", WAN, name="sample")

    def test_a_multimodal_folder_runs_and_trains_its_text_model(self):
        for prefix in ("language_model.model.", "model.language_model."):
            model = self.copy(GEMMA3)
            text = json.loads((model / "config.json").read_text())
            (model / "config.json").write_text(
                json.dumps({"model_type": "gemma3", "text_config": text})
            )
            tensors = {
                prefix + name[6:]: one for name, one in load(model / "model.safetensors").items()
            }
            towers = {
                "model.vision_tower.layers.0.fc.weight": floats([1, 2]),
                "multi_modal_projector.weight": floats([3]),
            }
            store(model / "model.safetensors", tensors | towers)
            self.runs_as(model, GEMMA3)
            flags = ("--steps", 3, "--lr", 1e-3, "--save", self.folder / prefix)
            losses = self.outputs(model, GEMMA3, *flags, command="train")["losses"]
            expected = read_tensors(GEMMA3 / "expected.safetensors")["adamw_losses"]
            self.assert_close({"losses": losses}, {"losses": expected})
            exported = load(self.folder / prefix / "model.safetensors")
            self.assertEqual(exported.keys(), (tensors | towers).keys())

    def test_wan_is_read_under_its_original_names(self):
        for prefix in ("", "model.diffusion_model."):
            model = self.copy(WAN)
            rename(model / WAN_WEIGHTS, lambda name, start=prefix: start + original_wan_name(name))
            config = {"_class_name": "WanModel", "model_type": "t2v", "num_heads": 3, "eps": 0.001}
            (model / "config.json").write_text(json.dumps(config))
            self.runs_as(model, WAN, name="sample")
            for adapter in ("peft", "comfy.safetensors"):
                lora = ("--lora", FIXTURES / "adapters/wan" / adapter)
                self.runs_as(model, WAN, *lora, name="sample", answers=FIXTURES / "adapters/wan")
        (model / "config.json").unlink()
        self.fails("needs a config.json with num_heads", "run", model)

    def test_differences_of_biases_norms_and_tables_are_added(self):
        model = self.copy(WAN)
        tensors, differences = load(model / WAN_WEIGHTS), {}
        for name, (_, shape, _) in tensors.items():
            if len(shape) == 2:
                continue
            ending = ".diff_b" if name.endswith(".bias") else ".diff"
            stem = re.sub(r"\.(weight|bias)$", "", original_wan_name(name))
            differences[f"diffusion_model.{stem}{ending}"] = tensors[name]
            tensors[name] = (*tensors[name][:2], bytes(len(tensors[name][2])))
        store(model / WAN_WEIGHTS, tensors)
        adapter = store(self.folder / "adapter.safetensors", differences)
        halves = ("--lora", f"{adapter}:0.25", "--lora", f"{adapter}:0.75")
        self.runs_as(model, WAN, *halves, name="sample")
        self.succeeds("convert", model, self.folder / "merged", "--to", "f32", *halves)
        self.runs_as(self.folder / "merged", WAN, name="sample")

    def test_each_kind_of_adapter_runs_merges_trains_and_is_saved_as_in_peft(self):
        kinds = sorted((FIXTURES / "adapter_kinds").iterdir())
        self.assertEqual(len(kinds), 10)
        for kind in kinds:
            with self.subTest(kind.name):
                config = json.loads((kind / "adapter_config.json").read_text())
                base, lora = FIXTURES / config["base_model_name_or_path"], ("--lora", kind)
                self.runs_as(base, base, *lora, answers=kind)

                merge = ("convert", base, self.folder / kind.name, "--to", "f32", *lora)
                if kind.name == "lora_bias":
                    self.fails("which the model has no place for", *merge)
                else:
                    self.succeeds(*merge)
                    self.runs_as(merge[2], base, answers=kind)

                run = self.folder / f"{kind.name} run"
                train = (*lora, "--steps", 2, "--mesh", "fsdp=2,tp=3", "--save", run)
                if "bias" in kind.name:
                    case = ("--input", base / "case.safetensors")
                    self.fails("applies but cannot train", "train", base, *case, *train)
                    continue
                losses = read_tensors(kind / "expected.safetensors")["losses"][1]
                got = self.outputs(base, base, *train, command="train")
                self.assert_close(got, {"losses": ([2], losses[:2])})
                saved, given = (load(one / "adapter_model.safetensors") for one in (run, kind))
                self.assertEqual(
                    {k: v[1] for k, v in saved.items()}, {k: v[1] for k, v in given.items()}
                )
                again = ("--steps", 2, "--resume", run, "--mesh", "pp=2")
                got = self.outputs(base, base, *lora, *again, command="train")
                self.assert_close(got, {"losses": ([2], losses[2:])})
                got = self.outputs(base, base, "--lora", run, "--steps", 1, command="train")
                self.assert_close(got, {"losses": ([1], losses[2:3])})

    def test_tensors_that_would_go_unread_are_refused_unless_known_to_be_harmless(self):
        def with_tensor(name, **settings):
            model = self.copy(QWEN3, **settings)
            weights = model / "model.safetensors"
            store(weights, load(weights) | {name: floats([1, 2])})
            return model

        for name in (
            "model.layers.0.self_attn.sinks",
            "model.layers.2.mlp.up_proj.weight",
            "model.norm.bias",
            "extra_blocks.0.weight",
        ):
            self.fails(f"does not use {name}", "run", with_tensor(name))
        for name in (
            "visual.blocks.0.weight",
            "mtp.layers.0.weight",
            "v_head.summary.weight",
            "model.layers.0.self_attn.k_scale",
            "model.layers.0.self_attn.rotary_emb.inv_freq",
        ):
            self.runs_as(with_tensor(name), QWEN3)
        self.runs_as(
            with_tensor("model.layers.2.eh_proj.weight", num_nextn_predict_layers=1), QWEN3
        )

    def test_settings_whose_meaning_is_unknown_are_refused(self):
        code = {"AutoModelForCausalLM": "modeling.Mine"}
        self.runs_as(self.copy(QWEN3, auto_map=code), QWEN3)
        self.fails("keys scale_depth", "run", self.copy(QWEN3, auto_map=code, scale_depth=1.4))
        mixtral = FIXTURES / "experts/mixtral_fused"
        self.runs_as(self.copy(mixtral, layer_types=["full_attention"] * 2), mixtral)
        mixed = ["full_attention", "sliding_attention"]
        model = self.copy(mixtral, sliding_window=3, layer_types=mixed)
        self.fails("transformers ignores it in this family", "run", model)

    def test_an_h3_whose_qkv_order_nothing_tells_is_refused(self):
        h3 = FIXTURES / "h3_original"
        self.fails("--qkv-order", "run", h3)
        self.fails("--qkv-order", "convert", h3, self.output, "--to", "fp8")
        self.assertIn("The mesh", self.succeeds("plan", h3, "--ranks", 3).stdout)

    def test_a_model_is_converted_for_its_own_library_into_a_new_folder(self):
        for model, file, told in (
            (LLAMA, "model.safetensors", "by transformers"),
            (WAN, WAN_WEIGHTS, "by ComfyUI"),
        ):
            folder = self.folder / model.name / "new"
            self.assertIn(told, self.succeeds("convert", model, f"{folder}/", "--to", "fp8").stdout)
            self.assertEqual({path.name for path in folder.iterdir()}, {file, "config.json"})

    def test_the_wrong_kind_of_file_is_named(self):
        self.fails("it is a LoRA adapter", "run", FIXTURES / "adapter_0_2")
        self.fails("it is a training snapshot", "run", FIXTURES / "snapshot_v2")
        chats = self.folder / "chats.jsonl"
        for encoding in ("utf-8", "utf-8-sig"):
            chats.write_text('{"text": "Hello"}\n' * 9, encoding)
            self.fails("tokenise the text", "train", QWEN3, "--input", chats, "--steps", 1)
        self.succeeds("convert", LLAMA, self.output, "--to", "nvfp4")
        flags = ("--input", LLAMA / "case.safetensors", "--steps", 1, "--lora-rank", 2)
        self.fails("quantised already", "train", self.output, *flags, "--precision", "fp8")


if __name__ == "__main__":
    unittest.main(verbosity=2)
