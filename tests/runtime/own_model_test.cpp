#include "support/training.hpp"

namespace tests {
namespace {

/// A model that is no decoder: three linears in a row.
struct Chain {
  struct Inputs {
    Tensor x{};

    static InputNames<Inputs> names() { return {InputName<Inputs>{"x", &Inputs::x, false}}; }
    static Inputs random(const Chain& /*config*/, Index tokens, std::uint64_t seed) {
      return {Random(seed).normal({tokens, 2})};
    }
    Index checked_tokens(const Chain& /*config*/) const {
      const Index tokens = checked_floats(x, {-1, 2}, "x", "[tokens, 2]")[0];
      if (tokens == 0) refuse_input("x has ", tokens, " tokens");
      return tokens;
    }
  };

  std::vector<Linear> weights(const WeightSource& source) const {
    std::vector<Linear> all;
    for (Index index = 0; index < 3; ++index)
      all.push_back(source.block("links.", index).linear("mix", {2, 2}, LinearUse{.bias = false}));
    return all;
  }
  ModelOutline sizes() const { return {.hidden = 2, .costs = piece_costs(0, 3, 1, 0)}; }
};

}  // namespace

TEST_CASE("a weight source records the name, shape and role of each weight") {
  const WeightSource source = WeightSource::shapes();
  source.add_aliases(LayerAliases{{"a", LayerAlias{"b", 1, Ranges{{0, 1}}, Ranges{{0, 1}}}}});
  source.embedding("words", {5, 2});
  source.under("last.").for_piece(StatedWeight::every_piece).tensor("gain", {2}, WeightCut::none);
  source.block("blocks.", 0).of_experts().stack("all", {3, 2, 2});
  source.require_nothing_left();
  const Statement& statement = source.statement();
  CHECK((statement.schema().at("last.gain") == Shape{2} && source.full_name("a") == "a"));
  CHECK((statement.roles().at("words.weight") == WeightRole::sensitive &&
         statement.weights.at(2).cut == WeightCut::experts));
  CHECK(source.afresh().statement().weights.empty());
  CHECK_THROWS_AS(require_blocks(source.checkpoint(), 1001), FileError);
}

TEST_CASE("a model of a user's own runs and trains in pipeline stages") {
  const ModelSummary summary = describe<Chain::Inputs>("Chain", Chain{}, WeightSource::shapes());
  CHECK(summary.check_inputs(summary.seeded_inputs(4, 1)).tokens == 4);
  CHECK(summary.statement.bulk_layers()("links.2.mix"));
  CHECK(checked_indices(from_values<Index>({1, 2}), {2}, {0, 3}, "ids") ==
        std::vector<Index>{1, 2});
  TensorMap tensors;
  for (const auto& [name, shape] : summary.statement.schema()) tensors[name] = filled(shape, 1);

  on_ranks(2, [&](const World& world) {
    const Mesh mesh(world, MeshShape{{"pp", 2}});
    const Checkpoint checkpoint(tensors);
    const std::vector<Linear> links = Chain{}.weights(WeightSource(checkpoint));
    const Stages stages(mesh, Chain{}.sizes().costs, 1, Offload::none);
    const BlockStore<ReplicatedLinear<World>> blocks =
        stages.own_blocks(checkpoint, {}, [mesh, links](Index index) {
          return ReplicatedLinear(mesh, links.at(static_cast<std::size_t>(index)));
        });
    CHECK(blocks.numbers().size() == blocks.size());
    const auto input = stages.holds_input() ? std::optional(filled({1, 2}, 1)) : std::nullopt;
    const Stages<World>::Forward run = [&](const StageWork& work, Tensors x) {
      if (work.input) x = {work.tape.constant(held(input))};
      x = stages.through_blocks(work, std::move(x), [blocks](Index index, const Tensors& in) {
        return blocks.use(index)->forward(in[0]);
      });
      return work.output ? Tensors{stages.term_of(sum(mesh.device(), x[0]))} : x;
    };
    CHECK(first_value(stages.from_output(stages.forward(run), 0, {}, DType::f32)) == 16);
    CHECK(stages.loss(1, BackwardOptions{}, run) == 16);
    CHECK(first_value(blocks.parameters().at(0).gradient()) == 4);
    CHECK(stages.holds_output() == (world.rank() == 1));
  });
}

TEST_CASE("a family of a user's own joins the list of families") {
  const Checkpoint checkpoint(fixture("families/mistral"));
  std::vector<Family<World>> known;
  CHECK(find_family(checkpoint, known) == nullptr);
  const DecoderFamily own{.name = "mistral", .title = "My Mistral", .spec = mistral_spec};
  known.push_back(family_of<World>(own));
  const Blueprint<World> blueprint = read_model(WeightSource(checkpoint), known);
  CHECK((blueprint.title == "My Mistral" && blueprint.decoder && !blueprint.clips));
  on_ranks(2, [&](const World& world) {
    const AnyModel<World> model = blueprint.build(Mesh(world, MeshShape{{"sp", 2}}), {});
    CHECK(compare(model.forward(fixture_tensors("families/mistral/case")).at("logits"),
                  fixture_tensors("families/mistral/expected").at("logits"), training_tolerance));
    CHECK(model.share(8).tokens == 4);
    CHECK(model.parameters().size() == model.decoder().parameters().size());
  });
}

}  // namespace tests
