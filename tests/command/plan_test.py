"""Runs `tpkit plan` as a user does. cost_model_test.cpp holds its figures to real runs."""

import itertools
import json
import os
import re
import tempfile
import unittest
from pathlib import Path

from programs import FIXTURES, start


def plan(*arguments):
    result = start("plan", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class Plan(unittest.TestCase):
    def test_the_released_h3_on_six_ranks(self):
        ranks = plan("h3", "--mesh", "sp=6", "--tokens", 1001, "--dtype", "bf16")["ranks"]
        self.assertEqual([r["heads"][1] - r["heads"][0] for r in ranks], [10, 10, 9, 9, 9, 9])
        self.assertEqual([r["tokens"] for r in ranks], [167] * 5 + [166])
        self.assertEqual(ranks[0]["sent_bytes_per_block"], (3 * 167 * 46 + 834 * 10) * 128 * 2)
        self.assertEqual(round(ranks[0]["weight_bytes"] / 2e9), 33)

    def test_the_shares_are_those_that_run_reports(self):
        for model, shares in itertools.product(
            ["llama_tied", "h3_curve_table"], [[], ["--shares", "5,1,2,1"]]
        ):
            arguments = [FIXTURES / model, "--mesh", "tp=2,sp=2", "--tokens", 19, *shares]
            ran, planned = (
                [re.split(r"  +", line) for line in re.findall(r"^  \d.*", result.stdout, re.M)]
                for result in (start("run", *arguments), start("plan", *arguments))
            )
            self.assertEqual(len(ran), 4)
            self.assertEqual([row[:6] for row in planned], ran)

    def test_a_config_alone_gives_the_plan_of_its_weights(self):
        # H3's modulations stay in their stored type, which diffusers leaves out of a config.
        for model, device, stored in [
            ("llama_tied", "cpu", {}),
            ("llama_tied", "cuda", {}),
            ("h3_diffusers", "cuda", {"dtype": "float32"}),
        ]:
            arguments = ["--ranks", 6, "--device", device]
            settings = json.loads((FIXTURES / model / "config.json").read_text())
            with tempfile.TemporaryDirectory() as folder:
                config = Path(folder) / "config.json"
                config.write_text(json.dumps(settings | stored))
                self.assertEqual(plan(config, *arguments), plan(FIXTURES / model, *arguments))

    def test_a_clip_of_the_released_h3_fits_one_card(self):
        clip = ["h3", "--device", "cuda", "--width", 1344, "--height", 768, "--frames", 124]
        block = 2 * 5376 * (4 * 56 * 128 + 3 * 14336)
        for flags, card, blocks in [
            ([], 48, 50),
            (["--weights", "fp8"], 24, 25),
            (["--weights", "int8"], 24, 25),
            (["--weights", "nvfp4"], 24, 50 * 4.5 / 16),
            (["--offload"], 12, 2),
        ]:
            with self.subTest(flags):
                got = plan(*clip, "--steps", 20, "--ranks", 1, "--memory", f"{card}GiB", *flags)
                (rank,) = got["ranks"]
                self.assertTrue(got["fits"])
                self.assertEqual(got["tokens"], 512 + 2 * 207 + 37 * 24 * 42)
                self.assertAlmostEqual(rank["weight_bytes"] / block, blocks, delta=0.4)
                self.assertEqual(rank["modulation_bytes"], 20 * 18 * 5376 * 50 * 4)
                parts = (rank[f"{part}_bytes"] for part in ("weight", "modulation", "activation"))
                self.assertEqual(got["memory_bytes"], sum(parts))
                self.assertAlmostEqual(got["clip_seconds"], 20 * got["seconds"])
        self.assertRegex(start("plan", *clip).stdout, r"(?s)weights +modulation +act.* s a clip")
        self.assertAlmostEqual(
            plan(*clip, "--offload", "--fetch", 1)["seconds"], 50 * block / 1e9, 1
        )

    def test_a_config_that_cannot_stand_alone_is_refused(self):
        llama = {"model_type": "llama"}
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder) / "config.json"
            for settings, command, model, message in [
                (llama, "plan", folder, f"to plan without weights, name {config}"),
                (llama, "run", config, "name the model's folder"),
                ({}, "plan", config, "model_type is missing"),
                ({"model_type": "gpt2"}, "plan", config, "tpkit runs llama"),
                (llama | {"num_hidden_layers": 10**6}, "plan", config, "the limit is 1000"),
                (llama | {"quantization_config": {}}, "plan", config, "only the weights tell"),
            ]:
                with self.subTest(message):
                    config.write_text(json.dumps(settings))
                    result = start(command, model, "--ranks", 2)
                    self.assertEqual((result.returncode, result.stdout), (1, ""))
                    self.assertIn(message, result.stderr)

    def test_memory_decides_which_mesh_comes_first(self):
        arguments = ["h3", "--ranks", 8, "--device", "cuda", "--link", 200]
        free, tight = plan(*arguments), plan(*arguments, "--memory", "24GiB")
        self.assertEqual(len(free["meshes"]), 20)
        self.assertEqual(tight["mesh"], tight["meshes"][0]["mesh"])
        self.assertEqual(free["cost_model"]["bytes_per_second"], 2e11)
        self.assertLessEqual(tight["memory_bytes"], 24 << 30)
        self.assertGreater(free["memory_bytes"], 24 << 30)

        result = start("plan", *arguments, "--memory", "1.5 GiB")
        self.assertIn("(does not fit)", result.stdout)
        self.assertRegex(result.stderr, "every mesh needs at least .* gives 1.50 GiB")

    def test_a_slow_network_keeps_tp_inside_a_host(self):
        arguments = ["h3", "--ranks", 8, "--device", "cuda", "--link", 400, "--memory", "48GiB"]
        hosts = ["--ranks-per-host", 4, "--network", 1]
        one, two = (
            {mesh["mesh"]: mesh["seconds"] for mesh in plan(*arguments, *more)["meshes"]}
            for more in ([], hosts)
        )
        self.assertLess(one["tp=8"], one["tp=4,pp=2"])
        self.assertGreater(two["tp=8"], 10 * two["tp=4,pp=2"])
        self.assertRegex(
            start("plan", *arguments, *hosts).stdout,
            r"(?s)400 GB/s \(1 between hosts\).*sent per block +to other hosts +messages",
        )

    @unittest.skipIf(os.environ.get("TPKIT_SANITIZED"), "a sanitizer slows it down")
    def test_1024_ranks_take_under_a_second(self):
        before = os.times().children_user
        result = plan("h3", "--ranks", 1024)
        self.assertLess(os.times().children_user - before, 1)
        self.assertEqual((len(result["ranks"]), len(result["meshes"])), (1024, 251))

    def test_bad_input_is_named(self):
        for arguments, message in [
            (["h3"], "needs --ranks or --mesh"),
            (["h3", "--width", 1000, "--height", 64, "--frames", 5], "nearest are 992 and 1024"),
            (["h3", "--ranks", 1, "--steps", 5], "--steps requires --width"),
            ([FIXTURES / "llama_tied", "--width=32", "--height=32", "--frames=5"], "this is Llama"),
            (["h3", "--ranks", 0], "from 1 to 16384, got 0"),
            (["h3", "--ranks", 5, "--mesh", "tp=2"], "needs 2 ranks, but there are 5"),
            (["h3", "--mesh", "\x1b=2"], "an axis \\x1b"),
            (["h3", "--mesh", "dp=2"], "only for train"),
            (["h3", "--ranks", 2, "--shares", "2,1"], "--shares requires --mesh"),
            (["h3", "--mesh", "tp=3", "--shares", "2,1"], "2 shares were given for 3 ranks"),
            (["h3", "--ranks", 2, "--network", 1], "--network requires --ranks-per-host"),
            (["h3", "--ranks", 2, "--ranks-per-host", 0], "from 1 to"),
            (["h3", "--ranks", 2, "--memory", "24"], "such as 24GiB"),
            (["h3", "--ranks", 2, "--tflops", 0], "must be positive"),
            ([FIXTURES / "absent", "--ranks", 2], "absent"),
        ]:
            with self.subTest(arguments):
                result = start("plan", *arguments)
                self.assertEqual((result.returncode, result.stdout), (1, ""))
                self.assertIn(message, result.stderr)


if __name__ == "__main__":
    unittest.main()
