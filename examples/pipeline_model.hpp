#pragma once

#include <string>
#include <vector>

#include "tpkit/io/read_linear.hpp"
#include "tpkit/layers/linear.hpp"
#include "tpkit/layers/norm.hpp"
#include "tpkit/pipeline/unit.hpp"

// A small model, written once as calls of named units, with no thought of where it will be cut.
// Nothing is read from the checkpoint until a rank builds the units of its own stage.

template <tpkit::Communicator Comm>
class PipelineModel {
 public:
  using Unit = tpkit::Unit;
  using Value = tpkit::Value;
  using Tensor = tpkit::Tensor;

  /// `weights` must outlive the building of the pipeline.
  PipelineModel(const tpkit::Mesh<Comm>& mesh, const tpkit::Checkpoint& weights)
      : mesh_(mesh), weights_(weights) {}

  tpkit::Index layers() const { return size("n_layers"); }

  /// From x [rows, dim] and an optional mask, which the blocks are given and make no use of.
  Unit unit() const {
    std::vector<Unit> units;
    for (tpkit::Index i = 0; i < layers(); ++i)
      units.push_back(block("layers." + std::to_string(i)));
    const std::vector<Unit> blocks = units;
    const Unit last_norm = units.emplace_back(norm("norm"));
    const Unit output = units.emplace_back(linear("output", size("dim"), size("dim")));
    return Unit::composite("model", units, [=](Value x, const Value& mask) {
      for (const Unit& layer : blocks) x = layer(x, mask);
      return output(last_norm(x));
    });
  }

 private:
  Unit block(const std::string& name) const {
    const auto device = mesh_.device();
    const Unit attention_norm = norm(name + ".attention_norm");
    const Unit attention = linear(name + ".attention", size("dim"), size("dim"));
    const Unit ffn_norm = norm(name + ".ffn_norm");
    const Unit up = linear(name + ".feed_forward.0", size("ffn_dim"), size("dim"));
    const Unit gelu = Unit::function(name + ".feed_forward.1", [device](const Tensor& x) {
      return activate(device, x, tpkit::Activation::gelu);
    });
    const Unit down = linear(name + ".feed_forward.2", size("dim"), size("ffn_dim"));
    const Unit plus = Unit::function(
        name + ".residual",
        [device](const Tensor& x, const Tensor& update) { return add(device, x, update); });
    return Unit::composite(name, {attention_norm, attention, ffn_norm, up, gelu, down, plus},
                           [=](Value x, const Value& /*mask*/) {
                             x = plus(x, attention(attention_norm(x)));
                             return plus(x, down(gelu(up(ffn_norm(x)))));
                           });
  }

  Unit linear(const std::string& name, tpkit::Index outputs, tpkit::Index inputs) const {
    const auto build = [=, *this] {
      return tpkit::ReplicatedLinear(mesh_,
                                     read_linear(weights_, name, tpkit::Shape{outputs, inputs}));
    };
    return Unit::leaf(name, build, {.cost = static_cast<double>(outputs * inputs)});
  }

  Unit norm(const std::string& name) const {
    return Unit::leaf(name, [=, *this] {
      const double epsilon = weights_.config().positive("layer_norm_eps").value_or(1e-5);
      return tpkit::Norm(mesh_, {weights_.floats(name + ".weight", {size("dim")}),
                                 weights_.floats(name + ".bias", {size("dim")}),
                                 static_cast<float>(epsilon), tpkit::NormKind::layer, name});
    });
  }

  tpkit::Index size(const char* key) const {
    const std::optional<tpkit::Index> value = weights_.config().size(key);
    if (!value) weights_.config().refuse(key, "the model needs it");
    return *value;
  }

  tpkit::Mesh<Comm> mesh_;
  const tpkit::Checkpoint& weights_;
};
