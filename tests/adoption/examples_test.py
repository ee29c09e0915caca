"""Runs the examples that the guides are built on, and those of a user's own layers."""

import json
import shutil
import tempfile
import unittest
from pathlib import Path

from programs import FIXTURES, ROOT, ProgramTest, read_tensors, start, write_ids

GPT2 = FIXTURES / "gpt2"
LLAMA = FIXTURES / "llama_tied"
STARCODER2 = ROOT / "tests/manual/starcoder2"


class Examples(ProgramTest):
    def output_of(self, program, *arguments):
        result = start(*arguments, program=program)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def test_the_nvfp4_mlp(self):
        self.assertIn("features [0, 96): shape [1, 17, 64]", self.output_of("nvfp4_mlp"))

    def test_a_communicator_of_ones_own(self):
        self.assertEqual(self.output_of("own_communicator"), "the communicator conforms\n")

    def test_a_device_of_ones_own(self):
        self.assertIn("conforms; against the CPU: shape [5, 7]", self.output_of("own_device"))

    def test_starcoder2_gives_the_logits_of_transformers(self):
        for mesh in ["tp=1", "tp=5", "sp=5", "ring=5"]:
            with self.subTest(mesh):
                result = self.succeeds(STARCODER2, mesh, program="starcoder2")
                self.assertIn("shape [2, 13, 31], largest difference", result.stdout)
                self.assertNotIn("unread", result.stderr)

    def test_starcoder2_notices_a_model_that_differs(self):
        model = shutil.copytree(STARCODER2, self.folder / "model")
        config = model / "config.json"
        config.write_text(config.read_text().replace('"sliding_window": 5', '"sliding_window": 6'))
        self.fails("the logits are not transformers'", model, "tp=5", program="starcoder2")

    def test_the_generation_loop_gives_the_ids_of_transformers_and_then_others(self):
        for model in (LLAMA, FIXTURES / "families/mistral"):
            with self.subTest(model.name):
                prompt = read_tensors(model / "case.safetensors")["input_ids"][1][:11]
                expected = read_tensors(model / "expected.safetensors")
                lines = self.output_of("generation_loop", model, "tp=5", 12, *prompt).splitlines()
                first, second = ([int(word) for word in line.split()] for line in lines)
                self.assertEqual(first, list(expected["greedy"][1][:12]))

                (_, _, words), logits = expected["logits"]
                last = logits[10 * words : 11 * words]
                self.assertEqual(second[0], last.index(sorted(last)[-2]))
                afresh = self.output_of("generation_loop", model, "tp=1", 11, *prompt, second[0])
                self.assertEqual(afresh.splitlines()[0].split(), lines[1].split()[1:])

    def test_the_engine_computes_each_position_once(self):
        lines = self.output_of("engine", LLAMA, "tp=2").splitlines()
        self.assertEqual(lines, self.output_of("engine", LLAMA, "tp=1").splitlines())
        self.assertEqual([len(line.split()) - 1 for line in lines[:8]], [3] + [10] * 7)
        self.assertEqual(lines[8], f"{30 + 8 * 2 + 7 * 9 + 2} computed, {7 * 30} reused")

    def test_the_policy_gradient_loop_recomputes_its_samples_and_is_the_same_on_any_meshes(self):
        model = shutil.copytree(LLAMA, self.folder / "model")
        (model / "vocab.json").write_text(json.dumps({c: i for i, c in enumerate("0123456789+=")}))
        log = self.output_of("policy_gradient", model, "tp=3", "fsdp=3", 30, 3e-3)
        self.assertEqual(log, self.output_of("policy_gradient", model, "sp=2", "tp=2", 30, 3e-3))
        self.assertEqual(log.count("log-probabilities: 128 equal, 0 not"), 30)
        self.assertLess(log.count("reward 0,"), 30)

    def test_the_clip_is_that_of_diffusers(self):
        model, clips = FIXTURES / "h3_diffusers", FIXTURES / "h3_clips"
        files = clips / "text.safetensors", self.output
        log = self.output_of("sample_clip", model, "sp=3", *files, 64, 96, 5, 3)
        self.assertEqual(log, "step 1 of 3\nstep 2 of 3\nstep 3 of 3\n")
        expected = read_tensors(clips / "expected.safetensors")
        want = {name: expected[f"text.{name}"] for name in ("latents", "audio_latents")}
        self.assert_close(read_tensors(self.output), want)

    def test_an_adapter_of_a_decoder_learns_and_loads(self):
        def losses(steps):
            arguments = LLAMA / "case.safetensors", steps, self.folder / str(steps)
            log = self.output_of("text_adapter", LLAMA, "dp=2,tp=2", *arguments)
            return [float(word) for word in log.split()[1::2]]

        first, second, third, _ = losses(3)
        (untrained,) = read_tensors(LLAMA / "expected.safetensors")["loss"][1]
        self.assertAlmostEqual(first, untrained, delta=1e-4 * untrained)
        self.assertTrue(first > second > third)
        self.assertAlmostEqual(losses(2)[-1], third, delta=1e-4 * third)

    def test_adapters_of_video_models_learn(self):
        h3, wan = FIXTURES / "adapters/h3", FIXTURES / "families/wan"
        fused = Path(self.enterContext(tempfile.TemporaryDirectory()), "h3.safetensors")
        order = ("--to", "f32", "--qkv-order", "comfy")  # The new file records it.
        self.output_of("tpkit", "convert", h3 / "original_model.safetensors", fused, *order)
        for model, inputs, targets in ((fused, h3, h3), (wan, wan, FIXTURES / "adapters/wan")):
            with self.subTest(model.name), tempfile.TemporaryDirectory() as scratch:
                files = inputs / "case.safetensors", targets / "expected.safetensors"
                log = self.output_of("video_adapter", model, "dp=2,tp=2", *files, 3, scratch)
                first, second, third = map(float, log.split()[1::2])
                self.assertTrue(first > second > third, log)
                self.output_of("tpkit", "run", model, "--input", files[0], "--lora", scratch)

    def test_gpt2_gives_the_logits_of_transformers(self):
        case = GPT2 / "case.safetensors"
        shape, want = read_tensors(case)["logits"]
        for mesh in ["tp=1", "tp=5", "sp=5", "ring=5", "tp=2,sp=2,ring=2"]:
            with self.subTest(mesh), tempfile.TemporaryDirectory() as scratch:
                self.output_of("gpt2", GPT2, mesh, case, Path(scratch, "out"))
                got_shape, got = read_tensors(Path(scratch, "out"))["logits"]
                self.assertEqual(got_shape, shape)
                limit = 1e-5 * max(map(abs, want))
                self.assertTrue(all(abs(got[i] - want[i]) < limit for i in range(len(want))))

    def test_gpt2_generates_from_its_cache_what_whole_passes_predict(self):
        with tempfile.TemporaryDirectory() as scratch:
            given, out = Path(scratch, "in"), Path(scratch, "out")
            self.output_of("gpt2", GPT2, "tp=2,ring=2", write_ids(given, input_ids=[3, 9]), out, 8)
            greedy = list(read_tensors(out)["greedy"][1])
            self.output_of("gpt2", GPT2, "tp=1", write_ids(given, input_ids=[3, 9, *greedy]), out)
            logits = read_tensors(out)["logits"][1]
        rows = [logits[31 * token : 31 * token + 31] for token in range(1, 9)]
        self.assertEqual(greedy, [row.index(max(row)) for row in rows])

    def test_gpt2_refuses_more_tokens_than_it_has_positions(self):
        with tempfile.TemporaryDirectory() as scratch:
            write_ids(Path(scratch, "in"), input_ids=[1] * 17)
            result = start(GPT2, "tp=2", Path(scratch, "in"), Path(scratch, "out"), program="gpt2")
        self.assertEqual(result.returncode, 1)
        self.assertIn("at position 16, but the model has the positions [0, 16)", result.stderr)


if __name__ == "__main__":
    unittest.main()
