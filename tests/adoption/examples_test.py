"""Runs the examples that show a user's own layers, communicator and model."""

import tempfile
import unittest
from pathlib import Path

from programs import FIXTURES, read_tensors, start, write_ids

GPT2 = FIXTURES / "gpt2"


class Examples(unittest.TestCase):
    def output_of(self, program, *arguments):
        result = start(*arguments, program=program)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def test_the_nvfp4_mlp(self):
        self.assertIn("features [0, 96): shape [1, 17, 64]", self.output_of("nvfp4_mlp"))

    def test_a_communicator_of_ones_own(self):
        self.assertEqual(self.output_of("own_communicator"), "the communicator conforms\n")

    def test_adapters_of_video_models_learn(self):
        h3, wan = FIXTURES / "adapters/h3", FIXTURES / "families/wan"
        for model, inputs, targets in (
            (h3 / "original_model.safetensors", h3, h3),
            (wan, wan, FIXTURES / "adapters/wan"),
        ):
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
