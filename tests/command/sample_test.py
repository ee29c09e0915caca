"""Runs `tpkit sample` as a user does, against the clips of diffusers' denoising loop."""

from __future__ import annotations

import array
import json
import math
import os
import re
import struct
import unittest
from itertools import product
from pathlib import Path

from programs import FIXTURES, ProgramTest, measure, needs_mpi, read_tensors, split_file

MODEL = FIXTURES / "h3_diffusers"
CLIPS = FIXTURES / "h3_clips"
REFERENCE = os.environ.get("TPKIT_REFERENCE_DIR")
SIZE = ["--width=64", "--height=96", "--frames=5"]
MESHES = ["tp=1", "pp=2", "sp=3", "tp=2,pp=2", "ring=5", "tp=3,sp=2", "tp=7", "sp=2,ring=2,pp=2"]


def flags_of(request: Path) -> list[str]:
    """A request's metadata gives the flags that its expected clip was made with."""
    settings = split_file(request)[0]["__metadata__"]
    return ["--input", str(request), *(f"--{name}={value}" for name, value in settings.items())]


class Sample(ProgramTest):
    def clip(self, model: Path, *flags: object, processes: int | None = None) -> dict:
        self.succeeds("sample", model, "--output", self.output, *flags, processes=processes)
        return read_tensors(self.output)

    def assert_is_case(self, got: dict, folder: Path, case: str) -> None:
        expected = read_tensors(folder / "expected.safetensors")
        self.assertEqual(set(got), {"latents", "audio_latents"})
        self.assert_close(got, {name: expected[f"{case}.{name}"] for name in got})

    def request_with(self, **changes: tuple[list[int], float] | None) -> Path:
        """The request "text", with some tensors left out, or filled with one value."""
        tensors = read_tensors(CLIPS / "text.safetensors")
        for name, change in changes.items():
            tensors.pop(name, None)
            if change:
                tensors[name] = (change[0], array.array("f", [change[1]] * math.prod(change[0])))
        header, data = {}, b""
        for name, (shape, values) in tensors.items():
            offsets = [len(data), len(data) + 4 * len(values)]
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
            data += values.tobytes()
        text = json.dumps(header).encode()
        path = self.folder / "request.safetensors"
        path.write_bytes(struct.pack("<Q", len(text)) + text + data)
        return path

    def test_clips_are_those_of_diffusers_on_any_mesh(self) -> None:
        # On the last mesh one rank has no tokens.
        meshes = [["--mesh", mesh] for mesh in MESHES] + [["--mesh=sp=3", "--shares=4,0,1"]]
        for case, mesh, offload in product(["text", "both", "last"], meshes, [[], ["--offload"]]):
            with self.subTest(case=case, mesh=mesh, offload=offload):
                got = self.clip(MODEL, *flags_of(CLIPS / f"{case}.safetensors"), *mesh, *offload)
                self.assert_is_case(got, CLIPS, case)

    @needs_mpi
    def test_processes_give_the_same_clip(self) -> None:
        flags = [*flags_of(CLIPS / "both.safetensors"), "--mesh", "tp=2,pp=2", "--offload"]
        self.assert_is_case(self.clip(MODEL, *flags, processes=4), CLIPS, "both")

    def test_noise_follows_the_seed_and_not_the_mesh(self) -> None:
        flags = [*SIZE, "--steps=2", "--input", self.request_with(latents=None, audio_latents=None)]
        first = self.clip(MODEL, *flags, "--seed", 7)
        self.assert_close(self.clip(MODEL, *flags, "--seed", 7, "--mesh", "ring=3,pp=2"), first)
        other = self.clip(MODEL, *flags, "--seed", 8)
        for name, (_, values) in first.items():
            self.assertGreater(math.dist(values, other[name][1]), 0.5 * math.hypot(*values))

    def test_it_reports_steps_and_rounded_frames_and_checks(self) -> None:
        flags = flags_of(CLIPS / "last.safetensors")
        result = self.succeeds("sample", MODEL, *flags, "--ranks", 3, "--dtype", "bf16", "--check")
        steps = re.findall(r"^step (\d)/5: \S+ s a step, \S+ s left$", result.stdout, re.M)
        self.assertEqual(steps, list("12345"))
        self.assertIn("check passed", result.stdout)
        self.assertIn("so 30 become 39", result.stderr)

    def test_bad_requests_are_named_and_leave_the_output_alone(self) -> None:
        self.output.write_text("kept")
        frame = ([1, 3, 1, 6, 4], 0.0)
        for message, changes, flags in [
            ("the nearest are 64 and 96", {}, ["--width=70", *SIZE[1:]]),
            (
                "but a clip of 64x96 and 22 frames needs [1, 3, 7, 6, 4]",
                {},
                [*SIZE[:2], "--frames=6"],
            ),
            ("--frames is required", {}, SIZE[:2]),
            ("a shift must be positive, got 0", {}, [*SIZE, "--audio-shift=0"]),
            ("prompt_embeds is missing", {"prompt_embeds": None}, SIZE),
            ("first_frames is unknown", {"first_frames": frame}, SIZE),
            ("last_frame_noise needs a last_frame", {"last_frame_noise": frame}, SIZE),
            ("prompt_embeds holds nan", {"prompt_embeds": ([1, 7, 22], math.nan)}, SIZE),
            (
                "latents is not finite after step 1 of 20",
                {"latents": ([1, 3, 2, 6, 4], 1e6)},
                [*SIZE, "--dtype=f16", "--ranks=3"],
            ),
        ]:
            with self.subTest(message):
                files = ["--input", self.request_with(**changes), "--output", self.output]
                self.fails(message, "sample", MODEL, *files, *flags)
                self.assertEqual(self.output.read_text(), "kept")
        text = flags_of(CLIPS / "text.safetensors")
        self.fails("but this is Llama", "sample", FIXTURES / "llama_tied", *text)

    def test_offloading_changes_no_bit_with_quantised_weights(self) -> None:
        for kind in ["nvfp4", "fp8"]:
            with self.subTest(kind):
                model = self.folder / f"{kind}.safetensors"
                self.succeeds("convert", MODEL, model, "--to", kind)
                flags = [*flags_of(CLIPS / "both.safetensors"), "--mesh", "tp=2"]
                self.assertEqual(self.clip(model, *flags, "--offload"), self.clip(model, *flags))

    def test_run_generates_with_offloaded_blocks(self) -> None:
        model = FIXTURES / "llama_tied"
        flags = ["--input", model / "case.safetensors", "--output", self.output, "--ranks", 2]
        self.succeeds("run", model, *flags, "--generate", 12, "--offload")
        got, expected = read_tensors(self.output), read_tensors(model / "expected.safetensors")
        self.assert_close(got, {name: expected[name] for name in ("logits", "greedy")})

    @unittest.skipIf(os.environ.get("TPKIT_SANITIZED"), "a sanitizer adds memory of its own")
    def test_offloading_bounds_the_resident_memory(self) -> None:
        width, blocks = 1024, 16
        config = {
            "model_type": "llama",
            "vocab_size": 8,
            "tie_word_embeddings": True,
            "num_attention_heads": 8,
        }
        config |= {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": blocks}
        (self.folder / "config.json").write_text(json.dumps(config))
        block = {f"self_attn.{part}_proj": [width, width] for part in "qkvo"}
        block |= {f"mlp.{part}_proj": [width, width] for part in ("gate", "up", "down")}
        block |= {"input_layernorm": [width], "post_attention_layernorm": [width]}
        shapes = {"embed_tokens": [8, width], "norm": [width]}
        shapes |= {
            f"layers.{i}.{name}": size for i in range(blocks) for name, size in block.items()
        }
        header, size = {}, 0
        for name, shape in shapes.items():
            offsets = [size, size := size + 2 * math.prod(shape)]
            header[f"model.{name}.weight"] = {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header).encode()
        with (self.folder / "model.safetensors").open("wb") as file:  # Zeros that take no disk.
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + size)

        def megabytes(*arguments: object) -> float:
            errors, _, peak = measure("run", *arguments, "--tokens=2")
            self.assertEqual(errors, "")
            return peak

        idle = megabytes(FIXTURES / "llama_tied")
        self.assertGreater(megabytes(self.folder) - idle, size / 1e6)
        # Two blocks, the pages of the one that is being copied, and those that Linux maps ahead.
        self.assertLess(megabytes(self.folder, "--offload") - idle, 4 * size / blocks / 1e6)

    @unittest.skipUnless(REFERENCE, "TPKIT_REFERENCE_DIR is not set")
    def test_the_reference_clips(self) -> None:
        folder = Path(str(REFERENCE)) / "h3_sampling"
        adapters = ["lora_comfy", "lora_diffsynth", "lora_diffusers", "lora_kohya"]
        for case in ["text", "keyframes", *adapters]:
            flags = flags_of(folder / f"{'text' if case in adapters else case}.safetensors")
            if case in adapters:
                flags += ["--lora", str(folder / f"{case}.safetensors")]
            for mesh, offload in product(MESHES, [[], ["--offload"]]):
                with self.subTest(case=case, mesh=mesh, offload=offload):
                    got = self.clip(folder, *flags, "--mesh", mesh, *offload)
                    self.assert_is_case(got, folder, case)


if __name__ == "__main__":
    unittest.main()
