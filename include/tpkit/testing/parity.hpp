#pragma once

#include <iostream>
#include <map>
#include <string>

#include "tpkit/comm/mesh.hpp"
#include "tpkit/testing/compare.hpp"

namespace tpkit {

/// A sharded model did not give the one-rank answer.
struct ParityError : Error {
  using Error::Error;
};

/// A model as `check_parity` takes it:
///
/// - `weights()` and `inputs()` make host data of any type, the same on every rank;
/// - `build(mesh, weights)` makes the rank's shard, of any type;
/// - `run(model, inputs)` returns its whole outputs by name, on the device.
template <class Description, class Comm>
concept ModelDescription = requires(const Description description, const Mesh<Comm>& mesh) {
  {
    description.run(description.build(mesh, description.weights()), description.inputs())
  } -> std::convertible_to<TensorMap>;
};

/// How strict `check_parity` is, and where it reports.
struct ParityOptions {
  /// How far each output may be from the one-rank answer. The default suits f32.
  Tolerance tolerance = Tolerance::for_type(DType::f32);
  std::ostream* log = &std::cout;  ///< Where rank 0 prints a line per output; null for silence.
};

/// Runs the model twice, on each rank alone and sharded under `plan`, and compares the outputs'
/// shapes, finiteness and closeness. If any rank's outputs fail, all ranks throw a ParityError.
/// Otherwise it returns this rank's comparison for each output's name. All ranks must call it.
template <Communicator Comm, ModelDescription<Comm> Description>
std::map<std::string, Comparison> check_parity(const Comm& world, const Plan& plan,
                                               const Description& description,
                                               const ParityOptions& options = {}) {
  const auto weights = description.weights();
  const auto inputs = description.inputs();
  const auto run_on = [&](const Mesh<Comm>& mesh) {
    TensorMap outputs = description.run(description.build(mesh, weights), inputs);
    for (auto& [name, tensor] : outputs) {
      if (tensor.memory() != Memory::host) tensor = world.device().download(tensor);
    }
    return outputs;
  };
  const TensorMap expected = run_on(Mesh<Comm>(world.split(world.rank(), 0), Plan()));
  const TensorMap outputs = run_on(Mesh<Comm>(world, plan));

  std::map<std::string, Comparison> results;
  std::string fault = expected.empty() ? "the model has no outputs" : "";
  for (const auto& [name, want] : expected) {
    if (!outputs.contains(name)) {
      fault = name + " is missing";
      continue;
    }
    const Comparison& result = results[name] = compare(outputs.at(name), want, options.tolerance);
    if (!result) fault = detail::concat(name, ": ", result);
    if (options.log != nullptr && world.rank() == 0) {
      *options.log << detail::concat(name, " on ", world.size(), " ranks (", plan.mesh(),
                                     "): ", result, '\n');
    }
  }

  detail::Call verdict("check_parity");
  verdict.values[0] = fault.empty() ? 0 : 1;
  std::vector<int> failed;
  int rank = 0;
  for (const detail::Call& peer : detail::gather_calls(world, verdict)) {
    if (peer.values[0] != 0) failed.push_back(rank);
    ++rank;
  }
  detail::require<ParityError>(failed.empty(), "the mesh ", plan.mesh(),
                               " differs from one rank on rank ", detail::join(failed),
                               fault.empty() ? "" : "; ", fault);
  return results;
}

}  // namespace tpkit
