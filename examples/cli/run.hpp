#pragma once

#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "tpkit/models/families.hpp"
#include "tpkit/testing/outputs.hpp"

#include "expert_loads.hpp"
#include "generate.hpp"
#include "job.hpp"
#include "shares.hpp"
#include "train.hpp"

namespace cli {

/// `tpkit run` or `tpkit sample` on one rank, for any communicator and device.
template <tpkit::Communicator Comm>
class Runner {
 public:
  /// `dtype` is the device's default.
  Runner(const Comm& world, const Job& job, const tpkit::Blueprint<Comm>& model, tpkit::DType dtype)
      : world_(world), job_(job), blueprint_(model), dtype_(job.options.dtype.value_or(dtype)) {}

  void run() const {
    if (!job_.options.trace.empty()) tpkit::start_profile(world_);
    ExpertLoads loads;
    const tpkit::TensorMap outputs =
        run_on(Mesh(world_, job_.plan, job_.options.traffic), true, loads.watching(job_));
    if (!job_.options.trace.empty()) tpkit::write_profile(world_, job_.options.trace);
    loads.print(world_, job_);
    const Comm alone = world_.split(world_.rank(), 0);
    if (world_.rank() != 0) return;
    job_.checkpoint.require_unchanged();
    tpkit::require_finite(outputs, dtype_);
    tpkit::TensorMap written = outputs;
    if (job_.options.generate.no_logits) written.erase("logits");
    if (!job_.options.output.empty()) tpkit::write_safetensors(job_.options.output, written);
    if (!job_.options.check) return;
    const bool exact = job_.options.traffic.exact;
    const tpkit::TensorMap expected = run_on(Mesh(alone, tpkit::Plan(), {.exact = exact}), false);
    tpkit::require_one_rank_answer(outputs, expected, dtype_, job_.options.traffic, std::cout);
  }

 private:
  using Mesh = tpkit::Mesh<Comm>;
  using Index = tpkit::Index;

  /// Runs one stage with a progress line, and says how long the slowest rank took.
  auto stage(const Mesh& mesh, const std::string& label, bool report, auto work) const {
    const Stopwatch watch;
    ProgressLine progress(label, world_.rank() == 0);
    auto result = work(std::ref(progress));
    tpkit::barrier(mesh.world());
    progress.clear();
    if (report && world_.rank() == 0)
      std::cout << text(label, ": ", watch.seconds(), " s\n") << std::flush;
    return result;
  }

  tpkit::TensorMap run_on(const Mesh& mesh, bool report,
                          const tpkit::ExpertOptions& experts = {}) const {
    const auto model = stage(mesh, "load", report, [&](const tpkit::Progress& progress) {
      return blueprint_.build(
          mesh, {.dtype = dtype_, .progress = progress, .offload = offload(), .experts = experts});
    });
    if (report) print_shares(mesh, model, job_.tokens, dtype_);
    if (job_.options.clip) return sample(mesh, model, *job_.options.clip, report);
    const bool with_logits = job_.model.decoder && first_rank_wants_logits(mesh.world());
    const auto forward = [&](const tpkit::Progress& progress) {
      tpkit::TensorMap outputs;
      if (with_logits || !job_.model.decoder) {
        outputs = model.forward(job_.inputs, progress);
      } else {  // Enough to tell whether the model has overflowed.
        outputs["logits"] = model.decoder().last_logits(
            tpkit::inputs_from<tpkit::DecoderInputs>(job_.inputs), progress);
      }
      for (auto& [name, tensor] : outputs) tensor = mesh.device().download(tensor);
      return outputs;
    };
    if (!job_.options.generate.count) return stage(mesh, "forward", report, forward);

    Generation generation(model.decoder(), job_, with_logits);
    tpkit::TensorMap outputs;
    if (generation.needs_separate_forward()) outputs = stage(mesh, "forward", report, forward);
    outputs.merge(stage(mesh, "generate", report,
                        [&](const tpkit::Progress& progress) { return generation.run(progress); }));
    if (report && world_.rank() == 0) generation.print();
    return outputs;
  }

  /// Only rank 0 writes or checks, so only it need have been given those flags.
  bool first_rank_wants_logits(const Comm& world) const {
    const RunOptions& flags = job_.options;
    const bool own = flags.check || (!flags.output.empty() && !flags.generate.no_logits);
    const tpkit::Tensor wish =
        tpkit::upload(world.device(), tpkit::from_values<Index>({own ? 1 : 0}));
    return tpkit::to_values<int>(world.device().download(tpkit::broadcast(world, wish, 0)))[0] != 0;
  }

  tpkit::Offload offload() const {
    if (job_.options.offload) return tpkit::Offload::blocks;
    return job_.options.clip ? tpkit::Offload::used_once : tpkit::Offload::none;
  }

  tpkit::TensorMap sample(const Mesh& mesh, const tpkit::AnyModel<Comm>& model,
                          const tpkit::ClipOptions& clip, bool report) const {
    const tpkit::Denoiser denoiser =
        stage(mesh, "prepare", report, [&](const tpkit::Progress& progress) {
          return model.denoiser(job_.inputs, clip, progress);
        });
    const Stopwatch watch;
    const auto print_step = [&](Index done, Index total) {
      if (!report || world_.rank() != 0) return true;
      const double each = watch.seconds() / static_cast<double>(done);
      std::cout << text("step ", done, '/', total, ": ", each, " s a step, ",
                        duration_text(each * static_cast<double>(total - done)), " left\n")
                << std::flush;
      return true;
    };
    return stage(mesh, "sample", report, [&](const tpkit::Progress&) {
      return denoise(mesh.world(), denoiser, print_step).value_or(tpkit::TensorMap{});
    });
  }

  const Comm& world_;
  const Job& job_;
  const tpkit::Blueprint<Comm>& blueprint_;
  tpkit::DType dtype_;
};

/// The job on one rank. `dtype` is the device's default for `run`.
template <tpkit::Communicator Comm>
void run_job(const Comm& world, const Job& job, tpkit::DType dtype) {
  tpkit::require_same(world, job.facts);
  const tpkit::Blueprint<Comm> blueprint =
      read_model(tpkit::WeightSource(job.checkpoint), tpkit::families<Comm>());
  if (!job.train) return Runner(world, job, blueprint, dtype).run();
  const tpkit::Mesh mesh(world, job.plan, {.exact = job.train->settings.exact});
  ExpertLoads loads;
  const tpkit::AnyModel<Comm> model =
      blueprint.build(mesh, {.dtype = job.train->dtype,
                             .stages_per_rank = job.train->settings.schedule.stages_per_rank,
                             .experts = loads.watching(job)});
  run_training(mesh, model, job, *job.train);
  loads.print(world, job);
}

}  // namespace cli
