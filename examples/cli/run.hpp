#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "tpkit/testing/parity.hpp"

#include "job.hpp"
#include "shares.hpp"
#include "train.hpp"

namespace cli {

/// `tpkit run` on one rank, for any communicator and device.
template <tpkit::Communicator Comm>
class Runner {
 public:
  /// `dtype` is the device's default.
  Runner(const Comm& world, const Job& job, tpkit::DType dtype)
      : world_(world), job_(job), dtype_(job.options.dtype.value_or(dtype)) {}

  void run() const {
    if (!job_.options.trace.empty()) tpkit::start_profile(world_);
    const tpkit::TensorMap outputs = run_on(Mesh(world_, job_.plan, job_.options.traffic), true);
    if (!job_.options.trace.empty()) tpkit::write_profile(world_, job_.options.trace);
    const Comm alone = world_.split(world_.rank(), 0);
    if (world_.rank() != 0) return;
    warn_if_not_finite(outputs);
    if (!job_.options.output.empty()) tpkit::write_safetensors(job_.options.output, outputs);
    if (job_.options.check) check(outputs, run_on(Mesh(alone, tpkit::Plan()), false));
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

  tpkit::TensorMap run_on(const Mesh& mesh, bool report) const {
    return std::visit([&](const auto& model) { return run_model(mesh, model, report); },
                      job_.model);
  }

  tpkit::TensorMap run_model(const Mesh& mesh, const H3Job& job, bool report) const {
    const auto model = stage(mesh, "load", report, [&](const tpkit::Progress& progress) {
      const tpkit::QkvOrder order = job_.options.qkv_order.value_or(tpkit::QkvOrder::stacked);
      return tpkit::H3(mesh, job_.checkpoint, job.config, {dtype_, order, progress});
    });
    if (report) print_shares(mesh, model, job.inputs.token_tags.count(), dtype_);
    return stage(mesh, "forward", report, [&](const tpkit::Progress& progress) {
      const tpkit::H3Outputs outputs = model.forward(job.inputs, progress);
      return tpkit::TensorMap{{"sample", mesh.device().download(outputs.video)},
                              {"audio_sample", mesh.device().download(outputs.audio)}};
    });
  }

  tpkit::TensorMap run_model(const Mesh& mesh, const LlamaJob& job, bool report) const {
    const auto model = stage(mesh, "load", report, [&](const tpkit::Progress& progress) {
      return tpkit::Llama(mesh, job_.checkpoint, job.config, {dtype_, progress});
    });
    if (report) print_shares(mesh, model, job.inputs.input_ids.size(1), dtype_);
    tpkit::TensorMap outputs;
    outputs["logits"] = stage(mesh, "forward", report, [&](const tpkit::Progress& progress) {
      return mesh.device().download(model.forward(job.inputs, progress));
    });
    if (const std::optional<Index> count = job_.options.generate) {
      const tpkit::Tensor& ids = outputs["greedy"] =
          stage(mesh, "generate", report, [&](const tpkit::Progress& progress) {
            return model.generate(job.inputs, *count, progress);
          });
      for (Index row = 0; report && world_.rank() == 0 && row < ids.size(0); ++row) {
        std::cout << "greedy:";
        for (const Index id : tpkit::to_values<Index>(ids.select(0, row))) std::cout << ' ' << id;
        std::cout << '\n';
      }
    }
    return outputs;
  }

  void warn_if_not_finite(const tpkit::TensorMap& outputs) const {
    for (const auto& [name, tensor] : outputs) {
      if (tensor.dtype() != tpkit::DType::f32) continue;
      const std::span values(tensor.template data<float>(),
                             static_cast<std::size_t>(tensor.count()));
      if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) continue;
      std::cerr << "warning: " << name << " is not all finite"
                << (dtype_ == tpkit::DType::f16 ? "; f16 overflows easily, try bf16\n" : "\n");
    }
  }

  bool is_exact() const { return dtype_ == tpkit::DType::f32 && !job_.options.traffic.fp8_wire; }

  void check(const tpkit::TensorMap& outputs, const tpkit::TensorMap& expected) const {
    const double allowed = is_exact() ? 1e-4 : 5e-2;
    for (const auto& [name, got] : outputs) {
      if (name == "greedy") continue;
      const tpkit::Comparison result =
          tpkit::compare(got, expected.at(name), {.of_largest = allowed});
      std::cout << text("check ", name, ": ", result, '\n');
      if (!result)
        throw tpkit::ParityError(text(name, " differs from one rank's by more than ", allowed,
                                      " of its largest value; if layers quantise their input, "
                                      "which magnifies rounding, compare with --activations full"));
    }
    if (outputs.contains("greedy")) {
      const Index differing = tpkit::compare(outputs.at("greedy"), expected.at("greedy")).outliers;
      std::cout << text("check greedy: ", differing, " of ", outputs.at("greedy").count(),
                        " ids differ\n");
      // In 16 bits a near tie may fall either way, and every later id follows from it.
      if (differing > 0 && is_exact()) throw tpkit::ParityError("greedy differs from one rank's");
    }
    std::cout << "check passed: the same answer as one rank\n";
  }

  const Comm& world_;
  const Job& job_;
  tpkit::DType dtype_;
};

/// The job on one rank. `dtype` is the device's default for `run`.
template <tpkit::Communicator Comm>
void run_job(const Comm& world, const Job& job, tpkit::DType dtype) {
  tpkit::require_same(world, job.facts);
  if (!job.train) return Runner(world, job, dtype).run();
  const tpkit::Mesh mesh(world, job.plan);
  const tpkit::Llama model(
      mesh, job.checkpoint, std::get<LlamaJob>(job.model).config,
      {.dtype = job.train->dtype, .stages_per_rank = job.train->settings.schedule.stages_per_rank});
  Training(mesh, model, job, *job.train).run();
}

}  // namespace cli
