#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <string>
#include <vector>

#include "tpkit/models/families.hpp"
#include "tpkit/testing/parity.hpp"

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
    require_finite(outputs);
    tpkit::TensorMap written = outputs;
    if (job_.options.generate.no_logits) written.erase("logits");
    if (!job_.options.output.empty()) tpkit::write_safetensors(job_.options.output, written);
    if (!job_.options.check) return;
    const bool exact = job_.options.traffic.exact;
    const tpkit::TensorMap expected = run_on(Mesh(alone, tpkit::Plan(), {.exact = exact}), false);
    exact ? check_bits(outputs, expected) : check(outputs, expected);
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
    const auto forward = [&](const tpkit::Progress& progress) {
      tpkit::TensorMap outputs = model.forward(job_.inputs, progress);
      for (auto& [name, tensor] : outputs) tensor = mesh.device().download(tensor);
      return outputs;
    };
    if (!job_.options.generate.count) return stage(mesh, "forward", report, forward);

    Generation generation(model.decoder(), job_);
    tpkit::TensorMap outputs;
    if (generation.needs_separate_forward()) outputs = stage(mesh, "forward", report, forward);
    outputs.merge(stage(mesh, "generate", report,
                        [&](const tpkit::Progress& progress) { return generation.run(progress); }));
    if (report && world_.rank() == 0) generation.print();
    return outputs;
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

  void require_finite(const tpkit::TensorMap& outputs) const {
    for (const auto& [name, tensor] : outputs) {
      if (tensor.dtype() != tpkit::DType::f32) continue;
      const std::span values(tensor.template data<float>(),
                             static_cast<std::size_t>(tensor.count()));
      if (std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) continue;
      throw tpkit::NotFiniteError(
          text("the output ", name, " is not all finite, so nothing is written",
               dtype_ == tpkit::DType::f16 ? "; f16 overflows easily, try bf16" : ""));
    }
  }

  bool is_precise() const { return dtype_ == tpkit::DType::f32 && !job_.options.traffic.fp8_wire; }

  void check(const tpkit::TensorMap& outputs, const tpkit::TensorMap& expected) const {
    const double allowed = is_precise() ? 1e-4 : 5e-2;
    for (const auto& [name, got] : outputs) {
      if (is_integer(got.dtype())) continue;
      const tpkit::Comparison result =
          tpkit::compare(got, expected.at(name), {.of_largest = allowed});
      std::cout << text("check ", name, ": ", result, '\n');
      if (!result)
        throw tpkit::ParityError(
            text(name, " differs from one rank's by more than ", allowed,
                 " of its largest value; on a GPU, layers that quantise their input "
                 "magnify rounding, so use --exact or --activations full"));
    }
    for (const auto& [name, got] : outputs) {
      if (!is_integer(got.dtype())) continue;
      // Rows that differ may also end at different lengths.
      const tpkit::Tensor& want = expected.at(name);
      const tpkit::Range both{0, std::min(got.size(1), want.size(1))};
      const Index differing = tpkit::compare(got.slice(1, both), want.slice(1, both)).outliers;
      std::cout << text("check ", name, ": ", differing, " of ", got.count(), " ids differ\n");
      // In 16 bits a near tie may fall either way, and every later id follows from it.
      if (differing > 0 && is_precise())
        throw tpkit::ParityError(name + " differs from one rank's");
    }
    std::cout << "check passed: the same answer as one rank\n";
  }

  static void check_bits(const tpkit::TensorMap& outputs, const tpkit::TensorMap& expected) {
    const auto bytes = [](const tpkit::Tensor& tensor) {
      return std::span(tensor.address(), static_cast<std::size_t>(tensor.bytes()));
    };
    for (const auto& [name, got] : outputs) {
      if (!std::ranges::equal(bytes(got), bytes(expected.at(name))))
        throw tpkit::ParityError(name + " does not have the same bits as one rank's");
    }
    std::cout << "check passed: the same bits as one rank\n";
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
  const tpkit::Mesh mesh(world, job.plan);
  ExpertLoads loads;
  const tpkit::AnyModel<Comm> model =
      blueprint.build(mesh, {.dtype = job.train->dtype,
                             .stages_per_rank = job.train->settings.schedule.stages_per_rank,
                             .experts = loads.watching(job)});
  Training(mesh, model, job, *job.train).run();
  loads.print(world, job);
}

}  // namespace cli
