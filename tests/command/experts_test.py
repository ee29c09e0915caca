"""Runs, trains, plans and converts mixtures of experts as a user does."""

import json
import unittest

from programs import FIXTURES, ProgramTest, needs_mpi, read_tensors

QWEN = FIXTURES / "experts/qwen3_moe"
MIXTRAL = FIXTURES / "experts/mixtral_fused"


class Experts(ProgramTest):
    def matches(self, command, model, *flags, variant="", **options):
        files = ["--input", model / f"{variant}case.safetensors", "--output", self.output]
        result = self.succeeds(command, model, *files, *flags, **options)
        got = read_tensors(self.output)
        want = read_tensors(model / f"{variant}expected.safetensors")
        want.setdefault("losses", want.get("adamw_losses"))
        self.assert_close(got, {name: want[name] for name in got})
        self.assertEqual(result.stderr, "")
        return result.stdout

    def test_a_run_shows_each_rank_s_experts_and_traces_their_exchanges(self):
        trace = self.folder / "trace.json"
        shown = self.matches(
            "run", QWEN, "--mesh=tp=3", "--shares=4,2,1", "--generate=12", "--trace", trace
        )
        self.assertIn("MLP 11, 3 of 7 experts of 5", shown)
        self.assertRegex(shown, r"4 \[0, 4\)\n.*2 \[4, 6\)\n.*1 \[6, 7\)\n")
        names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
        self.assertLessEqual({"dispatch", "combine"}, names)

    def test_the_report_sets_the_busiest_rank_against_the_mean(self):
        flags = ["--mesh=dp=2,sp=2", "--experts-over=dp,sp", "--check"]
        for ranks, ratio in (("2,2,2,2", r"4\.00"), ("0,1,2,3", r"1\.\d\d")):
            shown = self.matches("run", MIXTRAL, *flags, "--expert-ranks", ranks)
            self.assertRegex(shown, f"the busiest rank has {ratio} times the mean")

    @needs_mpi
    def test_processes_train_with_experts_over_two_axes(self):
        flags = ["--steps=3", "--lr=1e-3", "--mesh=dp=2,sp=2", "--experts-over=dp,sp"]
        self.assertIn("the busiest rank", self.matches("train", QWEN, *flags, processes=4))

    def test_the_balance_loss_is_added_if_asked_for(self):
        flags = ["--steps=1", "--mesh=pp=2,tp=2", "--balance-loss=0.5"]
        self.matches("train", MIXTRAL, *flags, variant="balanced_")

    def test_experts_train_in_fp8_near_f32(self):
        flags = ["--input", QWEN / "case.safetensors", "--output", self.output, "--steps=3"]
        self.succeeds("train", QWEN, *flags, "--lr=1e-3", "--mesh=fsdp=2,tp=2", "--precision=fp8")
        want = read_tensors(QWEN / "expected.safetensors")["adamw_losses"][1]
        for got, loss in zip(read_tensors(self.output)["losses"][1], want):
            self.assertAlmostEqual(got, loss, delta=0.05 * loss)

    def test_fused_experts_are_quantised_under_the_published_names(self):
        packed = self.folder / "packed.safetensors"
        shown = self.succeeds("convert", MIXTRAL, packed, "--to=nvfp4", "--dialect=comfy").stdout
        self.assertIn("layers.1.block_sparse_moe.experts.3.w2 [16, 11]: relative RMS error", shown)
        self.assertIn("layers.1.block_sparse_moe.gate [4, 16]: kept (sensitive)", shown)
        self.assertEqual(self.succeeds("run", packed, "--mesh=tp=5", "--check").stderr, "")

    def test_the_plan_divides_the_experts_weights(self):
        config = self.folder / "config.json"
        config.write_text('{"model_type": "mixtral"}')
        flags = ["plan", config, "--mesh=sp=3", "--device=cuda", "--json"]
        copied, spread = (
            json.loads(self.succeeds(*flags, *more).stdout)["ranks"]
            for more in ([], ["--experts-over=sp"])
        )
        self.assertEqual([rank["experts"] for rank in spread], [3, 3, 2])
        saved = copied[2]["weight_bytes"] - spread[2]["weight_bytes"]
        self.assertEqual(saved, 32 * 6 * 3 * 4096 * 14336 * 2)

    def test_flags_that_do_not_fit_are_refused(self):
        self.fails("but not over pp", "run", QWEN, "--experts-over=pp")
        self.fails("2 experts, but a layer has 7", "run", QWEN, "--expert-ranks=0,0")
        self.fails("expert 3 is placed on rank 1", "run", MIXTRAL, "--expert-ranks=0,0,0,1")
        dense = FIXTURES / "families/qwen3"
        self.fails("this Qwen3 has none", "run", dense, "--experts-over=tp")
        flags = ["--input", dense / "case.safetensors", "--steps=1", "--balance-loss=1"]
        self.fails("this Qwen3 has none", "train", dense, *flags)


if __name__ == "__main__":
    unittest.main()
