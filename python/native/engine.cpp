// tpkit._engine: the C++ decoder and its engine. python/tpkit/_engine.pyi gives the types.

#include <map>
#include <string>
#include <tuple>

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine_threads.hpp"

namespace tpkit::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// The members of a `Sampling` but for its stream, in order.
using SamplingFields = std::tuple<double, Index, double, std::uint64_t, double, double>;

template <class T>
T named(const char* what, const std::string& name, const std::map<std::string, T>& choices) {
  std::vector<std::string> names;
  for (const auto& [known, value] : choices) names.push_back(known);
  detail::require(choices.contains(name), what, " must be one of ", detail::join(names), ", got ",
                  printable(name));
  return choices.at(name);
}

/// A checkpoint, and the decoder that it holds.
struct Model {
  Model(const Path& path, const std::string& activations,
        const std::vector<std::pair<Path, float>>& adapters)
      : checkpoint(path, options_of(activations, adapters)),
        spec(read_decoder(checkpoint, decoder_families())) {}

  static CheckpointOptions options_of(const std::string& activations,
                                      const std::vector<std::pair<Path, float>>& adapters) {
    using enum ActivationPrecision;
    CheckpointOptions options{.activations = named<ActivationPrecision>("activations", activations,
                                                                        {{"as-stored", as_stored},
                                                                         {"full", full},
                                                                         {"quantized", quantized},
                                                                         {"int8", int8},
                                                                         {"fast", fast}})};
    for (const auto& [file, scale] : adapters) options.adapters.push_back({file, scale});
    return options;
  }

  SamplingFields sampling(std::optional<bool> do_sample) const {
    const Sampling own = read_sampling(checkpoint, do_sample);
    return {own.temperature, own.top_k, own.top_p, own.seed, own.min_p, own.repetition_penalty};
  }

  Checkpoint checkpoint;
  DecoderSpec spec;
};

MeshShape mesh_of(const Model& model, const std::optional<std::string>& axes,
                  std::optional<int> ranks) {
  if (!axes) return MeshShape::automatic(ranks.value_or(1), model.spec.attention.heads);
  MeshShape mesh = MeshShape::parse(*axes);
  for (const Axis& axis : mesh.axes())
    named<bool>("a mesh's axis", axis.name,
                {{"dp", {}}, {"tp", {}}, {"sp", {}}, {"ring", {}}, {"pp", {}}});
  detail::require(ranks.value_or(mesh.ranks()) == mesh.ranks(), "the mesh ", mesh, " needs ",
                  mesh.ranks(), " ranks, but there are ", ranks.value_or(0));
  return mesh;
}

void start(EngineThreads* place, const Model& model, const std::optional<std::string>& axes,
           std::optional<int> ranks, const std::string& dtype, bool exact, Index tokens,
           Index chunk) {
  // A chat's next prompt may drop the last few tokens of the reply before.
  const CacheOptions cache{.rewind = page_tokens, .chunk = chunk, .tokens = tokens};
  new (place)
      EngineThreads(model.checkpoint, model.spec, mesh_of(model, axes, ranks), {.exact = exact},
                    named<DType>("dtype", dtype,
                                 {{"f32", DType::f32}, {"bf16", DType::bf16}, {"f16", DType::f16}}),
                    cache);
}

Index submit(EngineThreads& engine, std::vector<Index> prompt, std::optional<Index> count,
             const SamplingFields& sampling, std::vector<Index> stop) {
  return static_cast<Index>(engine.submit(
      {std::move(prompt), count, std::make_from_tuple<Sampling>(sampling), std::move(stop)}));
}

auto take_events(EngineThreads& engine) {
  std::vector<std::tuple<Index, Index, float, int>> events;
  for (const auto& [request, id, log_probability, finish] : engine.take_events())
    events.emplace_back(static_cast<Index>(request), id, log_probability, static_cast<int>(finish));
  return events;
}

auto stats(EngineThreads& engine) {
  const auto [computed, reused, preempted, requests, pages] = engine.stats();
  return std::tuple(computed, reused, preempted, requests, pages);
}

void translate(const std::exception_ptr& error, void* /*payload*/) try {
  std::rethrow_exception(error);
} catch (const InvalidArgument& wrong) {
  PyErr_SetString(PyExc_ValueError, wrong.what());
} catch (const FileError& wrong) {
  PyErr_SetString(PyExc_OSError, wrong.what());
}

void bind(nb::module_& module) {
  nb::register_exception_translator(translate);
  module.def("gguf_metadata", read_gguf_metadata, Unlocked());
  nb::class_<Model>(module, "Model")
      .def(nb::init<const Path&, const std::string&, const std::vector<std::pair<Path, float>>&>(),
           Unlocked())
      .def("warnings", [](const Model& model) { return model.spec.warnings; })
      .def("end_ids", [](const Model& model) { return EndIds::read(model.checkpoint).ids; })
      .def("sampling", &Model::sampling, "do_sample"_a.none());
  nb::class_<EngineThreads>(module, "Engine")
      .def("__init__", start, "model"_a, "mesh"_a.none(), "ranks"_a.none(), "dtype"_a, "exact"_a,
           "tokens"_a, "chunk"_a, Unlocked())
      .def("submit", submit, "prompt"_a, "count"_a.none(), "sampling"_a, "stop"_a)
      .def("cancel", [](EngineThreads& engine, Index id) { engine.cancel(RequestId{id}); })
      .def("close", &EngineThreads::close)
      .def("stats", stats)
      .def("longest_request", &EngineThreads::longest_request)
      .def("take_events", take_events, Unlocked());
}

}  // namespace
}  // namespace tpkit::python

NB_MODULE(_engine, module) {
  nanobind::set_leak_warnings(false);  // An engine may last as long as the interpreter.
  tpkit::python::bind(module);
}
