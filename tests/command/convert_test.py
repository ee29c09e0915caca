"""What `tpkit convert` leaves for other tools, and files that are not what they seem."""

import json
import shutil
import struct
import unittest
from pathlib import Path
from typing import Any

from files import load, store
from programs import FIXTURES, ProgramTest, read_tensors

LLAMA = FIXTURES / "llama_biased"


def with_tensors(path, tensors):
    """Adds tensors, given by type, shape and bytes, to a safetensors file or to a new one."""
    return store(path, (load(path) if path.exists() else {}) | tensors)


def config_of(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_text())
    return config


class ConvertTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.weights = self.folder / "model.safetensors"

    def adapter(self, layer: str, outputs: int) -> Path:
        def matrix(*shape: int) -> tuple[str, list[int], bytes]:
            values = [(i * 7 % 11 - 5) / 20 for i in range(shape[0] * shape[1])]
            return "F32", list(shape), struct.pack(f"{len(values)}f", *values)

        pair = {
            f"{layer}.lora_A.weight": matrix(2, 48),
            f"{layer}.lora_B.weight": matrix(outputs, 2),
        }
        return with_tensors(self.folder / f"{layer}.safetensors", pair)

    def test_the_config_makes_transformers_read_the_weights_right_or_stop(self) -> None:
        for target, dialect, method, told in (
            ("fp8", "comfy", None, "for transformers, convert with --dialect compressed-tensors"),
            ("int8", "comfy", None, "by ComfyUI"),
            ("fp8", "modelopt", None, "by tpkit alone"),
            ("nvfp4", "modelopt", "modelopt", "engines that take ModelOpt's"),
            ("int8", "compressed-tensors", "compressed-tensors", "by transformers"),
        ):
            result = self.succeeds(
                "convert", LLAMA, self.weights, "--to", target, "--dialect", dialect, "--overwrite"
            )
            self.assertIn(told, result.stdout.splitlines()[-1])
            scheme = config_of(self.folder)["quantization_config"]
            self.assertTrue(scheme)
            self.assertEqual(scheme.get("quant_method"), method)
            self.assertEqual(self.succeeds("run", self.folder, "--ranks", 3, "--check").stderr, "")

    def test_plain_weights_get_their_own_type_in_the_config(self) -> None:
        self.succeeds("convert", LLAMA, self.output, "--to", "fp8", "--dialect", "modelopt")
        for target, name in (("f32", "float32"), ("bf16", "bfloat16")):
            self.succeeds("convert", self.output, self.weights, "--to", target, "--overwrite")
            self.assertEqual(config_of(self.folder), config_of(LLAMA) | {"dtype": name})

    def test_a_config_that_is_an_input_or_another_model_s_is_left(self) -> None:
        config = Path(shutil.copy(LLAMA / "config.json", self.folder))
        shutil.copy(LLAMA / "model.safetensors", self.output)
        for source, text, message in (
            (self.output, config.read_text(), "would overwrite an input"),
            (LLAMA, '{"model_type": "gpt2"}', "it is a model's config"),
        ):
            config.write_text(text)
            self.fails(message, "convert", source, self.weights, "--to", "fp8")
            self.assertFalse(self.weights.exists())
            self.assertEqual(config.read_text(), text)

    def test_a_scheme_for_the_cache_is_kept_or_said_to_be_dropped(self) -> None:
        source = Path(shutil.copytree(LLAMA, self.folder / "source"))
        cache = {"num_bits": 8, "type": "float"}
        scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": cache}
        config = config_of(LLAMA) | {"quantization_config": scheme}
        (source / "config.json").write_text(json.dumps(config))
        one = ("F32", [1], struct.pack("f", 1))
        names = [f"model.layers.0.self_attn.{part}_scale" for part in "qkv"]
        with_tensors(source / "model.safetensors", dict.fromkeys(names, one))
        self.assertEqual(self.succeeds("run", source, "--check").stderr, "")

        command = ("convert", source, self.weights, "--to", "fp8", "--overwrite")
        self.assertIn("KV cache is dropped", self.succeeds(*command, "--dialect", "comfy").stderr)
        self.assertEqual(self.succeeds(*command).stderr, "")
        self.assertEqual(config_of(self.folder)["quantization_config"]["kv_cache_scheme"], cache)

    def test_a_merged_adapter_gives_what_the_adapter_gives(self) -> None:
        def logits(*model: object) -> Any:
            self.succeeds("run", *model, "--output", self.output)
            return read_tensors(self.output)

        adapter = f"{self.adapter('model.layers.1.self_attn.v_proj', 32)}:0.5"
        result = self.succeeds("convert", LLAMA, self.weights, "--to", "f32", "--lora", adapter)
        self.assertIn("merged the adapters into 1 layers", result.stdout)
        self.assert_close(logits(self.weights), logits(LLAMA, "--lora", adapter))
        with self.assertRaises(AssertionError):
            self.assert_close(logits(self.weights), logits(LLAMA))

    def test_an_adapter_that_cannot_be_merged_is_an_error(self) -> None:
        adapter = self.adapter("absent", 16)
        for model, message in ((LLAMA, "matches no linear"), (FIXTURES / "gpt2", "model_type")):
            self.fails(message, "convert", model, self.output, "--to", "f32", "--lora", adapter)
        self.assertFalse(self.output.exists())
        self.fails("it is a LoRA adapter, not a model", "run", adapter)

    def test_a_tensor_of_a_foreign_type_matters_only_where_it_is_needed(self) -> None:
        model = Path(shutil.copytree(LLAMA, self.folder / "copy"))
        exponents = ("F8_E8M0", [2], b"\x7f\x7f")
        with_tensors(model / "model.safetensors", {"extra": exponents})
        self.assertIn("does not use extra", self.succeeds("run", model).stderr)
        with_tensors(model / "model.safetensors", {"lm_head.pre_quant_scale": exponents})
        self.fails("lm_head.pre_quant_scale is F8_E8M0", "run", model)


if __name__ == "__main__":
    unittest.main(verbosity=2)
