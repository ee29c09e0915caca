"""Runs `tpkit run` and `tpkit convert` as a user does."""

import json
import os
import re
import resource
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

from programs import (
    BIN,
    FIXTURES,
    ROOT,
    ProgramTest,
    measure,
    needs_mpi,
    read_tensors,
    split_file,
    write_ids,
)

CPP_SUFFIXES = (".cpp", ".hpp", ".cu", ".cuh")


def write_header(path, start, middle, end):
    """A safetensors file with `middle` repeated to make a header of 99 MB."""
    block = middle * (1_000_000 // len(middle))
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(start) + 99 * len(block) + len(end)) + start)
        file.writelines([block] * 99 + [end])
    return path


class CommandTest(ProgramTest):
    def matches(self, name, *arguments, case="", **options):
        folder = FIXTURES / name
        inputs = folder / f"{case}case.safetensors"
        result = self.succeeds(
            "run", folder, "--input", inputs, "--output", self.output, *arguments, **options
        )
        got = read_tensors(self.output)
        expected = read_tensors(folder / f"{case}expected.safetensors")
        expected.pop("loss", None)
        self.assertEqual(got.keys(), expected.keys())
        self.assert_close(got, expected)
        return result

    def altered(self, name, **settings):
        """A copy of a fixture, with other settings in its config."""
        model = shutil.copytree(FIXTURES / name, tempfile.mktemp(dir=self.folder))
        config = Path(model) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return Path(model)

    def test_the_built_in_model_passes_its_check_and_shows_the_shares(self):
        out = self.succeeds("run", "--ranks", 6, "--check").stdout
        heads = re.findall(r"^  \d +\d+ +(\d+) ", out, re.MULTILINE)
        self.assertEqual(heads, ["10", "10", "9", "9", "9", "9"])
        self.assertIn("check passed", out)

    def test_any_rank_count_gets_a_mesh(self):
        for ranks in (1, 7, 11):
            self.matches("llama_biased", "--ranks", ranks, "--generate", 12)

    def test_unequal_shares_keep_the_answer(self):
        out = self.matches("h3_diffusers", "--shares", "2,1,1").stdout
        self.assertEqual(re.findall(r"^  \d +(\d+) ", out, re.MULTILINE), ["15", "8", "8"])

    def test_masks_and_positions_are_honoured(self):
        for case in ("padded_", "positioned_"):
            self.matches("llama_tied", "--mesh", "sp=2,ring=2", "--generate", 12, case=case)

    def test_replicas_divide_the_rows_and_spare_stages_pass_them_on(self):
        for mesh in ("dp=2,tp=2", "dp=4", "pp=6"):
            self.matches("llama_tied", "--mesh", mesh, "--generate", 12, case="padded_")

    def test_the_qkv_order_is_an_option_and_is_printed(self):
        result = self.matches("h3_original", "--qkv-order", "original", "--ranks", 3)
        self.assertIn("qkv order: interleaved", result.stdout)
        self.assertIn("qkv order: stacked", self.matches("h3_curve_table").stdout)

    def test_16_bit_runs_pass_their_check(self):
        for dtype in ("bf16", "f16"):
            self.succeeds(
                "run", "--mesh", "tp=3,ring=2", "--dtype", dtype, "--tokens", 40, "--check"
            )

    def test_weights_that_the_config_leaves_out_are_refused(self):
        self.assertEqual(self.succeeds("run", self.altered("llama_biased")).stderr, "")
        model = self.altered("llama_biased", num_hidden_layers=1)
        self.fails("does not use model.layers.1.", "run", model)

    def test_the_version_is_printed(self):
        self.assertRegex(self.succeeds("--version").stdout, r"^tpkit \d+\.\d+\.\d+\n$")

    def test_bad_input_gets_one_message(self):
        llama = FIXTURES / "llama_tied"
        inputs = write_ids(self.folder / "in", input_ids=[1, 53])
        self.fails("needs 6 ranks, but there are 4", "run", "--mesh", "tp=2,sp=3", "--ranks", 4)
        self.fails("the axes are tp, sp, ring and pp", "run", "--mesh", "tq=2")
        self.fails("2 shares were given for 3", "run", "--ranks", 3, "--shares", "1,2")
        self.fails("--ranks: expected a whole number", "run", "--ranks", 0)
        self.fails("expected f32|bf16|f16", "run", "--dtype", "f8")
        self.fails("No such file", "run", self.folder / "absent")
        self.fails("--generate is for Llama", "run", "--generate", 3)
        self.fails("the input hidden_states is missing", "run", "--input", inputs)
        outside = f"{inputs}: input_ids holds 53 at element 1, outside [0, 53)"
        self.fails(outside, "run", llama, "--input", inputs, "--ranks", 3)
        valid = write_ids(self.folder / "valid", input_ids=[1, 52])
        self.fails("would overwrite an input", "run", llama, "--input", valid, "--output", valid)
        self.fails("cannot create it", "run", "--output", self.folder / "absent/out")
        self.fails("only for train", "run", "--mesh", "dp=2")
        self.fails("the argument after run is empty", "run", "", "--check")
        self.fails("the argument after --output is empty", "run", "--output", "")
        copy = shutil.copytree(llama, self.folder / "copy")
        self.fails("overwrite an input", "convert", copy, copy / "model.safetensors", "--to", "f32")

    @unittest.skipIf(os.environ.get("TPKIT_SANITIZED"), "sanitizers cost time and memory")
    def test_what_is_past_a_limit_is_refused_at_little_cost(self):
        # Where CUDA's libraries are linked, loading them takes 200 MB or more.
        _, _, at_rest = measure("run", self.folder / "absent")

        def refused(message, model):
            errors, seconds, megabytes = measure("run", model)
            self.assertIn(message, errors)
            self.assertLess(seconds, 1, message)
            self.assertLess(megabytes - at_rest, 32, message)

        path = self.folder / "model.safetensors"
        entry = b'"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'.replace(b"a", b"a" * 40, 1)
        refused("at most 8 dimensions", write_header(path, b'{"a":{"shape":[', b"1,", b"1]}}"))
        refused("nested more than 64", write_header(path, b"{", entry, b'"b":' + b"[" * 64))
        refused("JSON values", write_header(path, b"{", b'"a":1,', b'"a":1}'))
        path.write_bytes(struct.pack("<Q", 2**40) + b"{}")
        refused("header too large", path)
        refused("from 1 to 16777216", self.altered("llama_biased", vocab_size=2**24 + 1))
        refused("only 35 tensors", self.altered("llama_biased", num_hidden_layers=2**24))
        refused("the limit is 65536", self.altered("llama_biased", head_dim=2**24))
        for key in ("text_dim", "audio_in_channels", "in_channels"):
            refused("the model needs", self.altered("h3_diffusers", **{key: 2**24}))
        refused("product is from 1", self.altered("h3_diffusers", patch_size=[2**24] * 3))

    def test_a_model_is_read_from_a_hub_cache_with_a_config_saved_on_windows(self):
        source = FIXTURES / "llama_tied"
        config = json.loads((source / "config.json").read_text())
        config |= {"vocab_size": 53.0, "unknown": float("inf"), "sliding_window": None}
        text = json.dumps(dict(reversed(config.items())), indent=2).replace("\n", "\r\n")
        blobs = shutil.copytree(source, self.folder / "blobs")
        (blobs / "config.json").write_bytes(text.encode("utf-8-sig"))
        snapshot = self.folder / "snapshots/main"
        snapshot.mkdir(parents=True)
        for number, file in enumerate(list(blobs.iterdir())):
            file.rename(blobs / str(number))
            (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        self.matches(snapshot, "--generate", 12, env=os.environ | {"LC_ALL": "de_DE.UTF-8"})

    def test_a_position_that_is_not_finite_is_refused(self):
        source = FIXTURES / "h3_diffusers/case.safetensors"
        header, data = split_file(source)
        entry = header["position_ids"]
        content = bytearray(source.read_bytes())
        start = len(content) - len(data) + entry["data_offsets"][0]
        struct.pack_into({"F32": "f", "F64": "d"}[entry["dtype"]], content, start, float("inf"))
        self.output.write_bytes(content)
        self.fails("position_ids holds inf", "run", source.parent, "--input", self.output)

    def test_a_full_disk_leaves_the_old_output_as_it_was(self):
        def with_little_room():
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

        model = FIXTURES / "llama_biased"
        self.output.write_text("old")
        for command in (
            ["run", model, "--ranks", 2, "--output", self.output],
            ["convert", model, self.output, "--to", "nvfp4"],
        ):
            self.fails(f"{self.output}: cannot write it", *command, preexec_fn=with_little_room)
            self.assertEqual(self.output.read_text(), "old")
            self.assertEqual(list(self.folder.iterdir()), [self.output])

    def test_a_killed_conversion_leaves_the_old_output_as_it_was(self):
        # Its report of these layers overfills the pipe, so it cannot finish.
        names = [f"{'layer' * 40}{i}.weight" for i in range(2000)]
        header = {
            name: {"dtype": "F32", "shape": [1, 16], "data_offsets": [64 * i, 64 * i + 64]}
            for i, name in enumerate(names)
        }
        text = json.dumps(header).encode()
        model = self.folder / "model.safetensors"
        model.write_bytes(struct.pack("<Q", len(text)) + text + bytes(64 * len(names)))
        self.output.write_text("old")
        command = [BIN / "tpkit", "convert", model, self.output, "--to", "nvfp4"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
            self.assertIn(b"relative RMS error", job.stdout.readline())
            job.kill()
        self.assertEqual(job.returncode, -9)
        self.assertEqual(self.output.read_text(), "old")

    def test_a_checkpoint_of_format_version_1_still_runs(self):
        self.matches("converted_v1", "--ranks", 2, "--generate", 12)

    def test_a_converted_model_runs_with_no_config_beside_it(self):
        for name, target in (("llama_biased", "nvfp4"), ("h3_diffusers", "fp8")):
            self.output.unlink(missing_ok=True)
            out = self.succeeds("convert", FIXTURES / name, self.output, "--to", target).stdout
            self.assertIn("relative RMS error", out)
            self.assertIn("kept (sensitive)", out)
            self.succeeds("run", self.output, "--mesh", "tp=3,ring=2", "--tokens", 9, "--check")

    def test_a_dialect_that_is_not_recorded_must_be_given(self):
        source = FIXTURES / "llama_biased"
        self.succeeds("convert", source, self.output, "--to", "nvfp4", "--dialect", "modelopt")
        header, data = split_file(self.output)
        del header["__metadata__"]
        text = json.dumps(header).encode()
        self.output.write_bytes(struct.pack("<Q", len(text)) + text + data)
        shutil.copy(source / "config.json", self.folder)
        for command in (
            ["run", self.output],
            ["convert", self.output, self.folder / "b", "--to", "f32"],
        ):
            self.fails("--from-dialect", *command)
            self.succeeds(*command, "--from-dialect", "modelopt")

    def test_the_code_in_the_docs_is_compiled_somewhere(self):
        sources = [
            *ROOT.glob("examples/*.?pp"),
            ROOT / "tests/manual/snippets.hpp",
            ROOT / "tests/decoder/own_mixer_test.cpp",
            ROOT / "tests/models/own_format_test.cpp",
            ROOT / "tests/cuda/checks/manual.cuh",
        ]
        compiled = "".join("".join(path.read_text().split()) for path in sources)
        for page in ROOT.glob("docs/**/*.md"):
            for code in re.findall(r"```cpp\n(.*?)```", page.read_text(), re.DOTALL):
                self.assertTrue("".join(code.split()) in compiled, f"{page.name}:\n{code}")

    def test_the_first_program_is_the_readme_s(self):
        self.assertEqual(self.succeeds(program="ulysses").stdout, "[17, 10, 128] -> [3, 56, 128]\n")
        shown = (ROOT / "README.md").read_text().split("```cpp\n")[1].split("```")[0]
        self.assertIn(shown, (ROOT / "examples/ulysses.cpp").read_text())

    def test_runs_that_release_0_2_saved_are_resumed_without_their_flags(self):
        flags = ("--input", FIXTURES / "snapshot_v1/case.safetensors", "--output", self.output)
        for model, run in (("snapshot_v1", "adapter_0_2"), ("experts_snapshot_0_2",) * 2):
            with self.subTest(run):
                result = self.succeeds(
                    "train", FIXTURES / model, "--resume", FIXTURES / run, "--steps", 3, *flags
                )
                self.assertNotIn("warning", result.stderr)
                want = read_tensors(FIXTURES / run / "expected.safetensors")["losses"]
                self.assert_close({"losses": read_tensors(self.output)["losses"]}, {"losses": want})

    def test_the_examples_use_only_public_names(self):
        sources = [path for path in (ROOT / "examples").rglob("*") if path.suffix in CPP_SUFFIXES]
        self.assertIn(ROOT / "examples/cli/main.cpp", sources)
        private = [path.name for path in sources if re.search(r"\bdetail\b", path.read_text())]
        self.assertEqual(private, [])

    @needs_mpi
    def test_processes_give_what_threads_give_to_the_bit(self):
        arguments = ("llama_tied", "--mesh", "tp=2,ring=2", "--generate", 12, "--check")
        self.matches(*arguments)
        on_threads = self.output.read_bytes()
        self.matches(*arguments, processes=4)
        self.assertEqual(self.output.read_bytes(), on_threads)

    @needs_mpi
    def test_processes_report_bad_input_once(self):
        self.fails("needs 2 ranks, but there are 3", "run", "--mesh", "tp=2", processes=3)
        self.fails("--nonsense", "run", "--nonsense", processes=3)
        self.fails("cannot create it", "run", "--output", self.folder / "absent/out", processes=3)

    @needs_mpi
    def test_processes_that_load_different_things_are_told(self):
        def disagree(message, first, second):
            self.fails(
                message, "run", *first, ":", "-n", 1, BIN / "tpkit", "run", *second, processes=2
            )

        model = FIXTURES / "llama_biased"
        tuned = self.altered("llama_biased")
        weights = tuned / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
        disagree(
            "on the checkpoint's tensor model.norm.weight: rank 0 has f16 [48]", [model], [tuned]
        )
        disagree(
            "on the config's rms_norm_eps: rank 0 has 0.001 but rank 2 has 0.1",
            [model],
            [self.altered("llama_biased", rms_norm_eps=0.1)],
        )
        one, two = (write_ids(self.folder / str(i), input_ids=[1, i]) for i in (1, 2))
        disagree(
            "on the input's tensor input_ids", [model, "--input", one], [model, "--input", two]
        )
        disagree("Mesh(tp=3) but rank 2 called Mesh(sp=3)", [model], [model, "--mesh", "sp=3"])

    @needs_mpi
    def test_a_parity_failure_fails_the_job(self):
        self.assertIn("y on 5 ranks", self.succeeds(program="parity", processes=5).stdout)
        self.fails("differs from one rank", "--wrong", program="parity", processes=5)


if __name__ == "__main__":
    unittest.main(verbosity=2)
