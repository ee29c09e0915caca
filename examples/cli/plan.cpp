#include <iostream>

#include <nlohmann/json.hpp>

#include "tpkit/planning/cost_model.hpp"

#include "commands.hpp"
#include "terminal.hpp"

namespace cli {
namespace {

using namespace tpkit;
using Json = nlohmann::ordered_json;

/// As cuda::Device, which only nvcc can compile, holds weights.
DType as_activations(DType /*stored*/, DType activations) { return activations; }

Checkpoint open_weights(const Path& model) try {
  return Checkpoint(model);
} catch (const FileError& error) {
  if (std::error_code ignored; !std::filesystem::exists(model / "config.json", ignored)) throw;
  throw FileError(
      text(error.what(), "; to plan without weights, name ", escaped(model / "config.json")));
}

/// A checkpoint, or a config with no tensors.
Checkpoint open_model(const std::string& model) {
  if (model == "h3") {
    return Checkpoint(TensorMap{},
                      Config::parse(R"({"_class_name": "MiniMaxH3Transformer3DModel"})", model));
  }
  if (!model.ends_with(".json") || model.ends_with(".index.json")) return open_weights(model);
  const Config json = Config::read(model);
  if (json.has("quantization_config"))
    json.refuse("quantization_config",
                "only the weights tell the layers' formats; name their folder");
  return Checkpoint(TensorMap{}, json);
}

ModelSummary read_summary(const PlanCommand& command) {
  const Checkpoint checkpoint = open_model(command.model);
  const Config& json = checkpoint.config();
  ModelSummary model = describe_model(WeightSource::shapes(checkpoint));
  if (checkpoint.tensors().empty() &&
      json.text(json.has("dtype") ? "dtype" : "torch_dtype") == "float32") {
    for (StatedWeight& weight : model.statement.weights) {
      if (weight.stored) weight.stored = DType::f32;
    }
  }
  if (command.weights) model.statement = with_bulk_weights(model.statement, *command.weights);
  return model;
}

Workload workload_of(const PlanCommand& command, const ModelSummary& model) {
  const bool gpu = command.device == DeviceKind::cuda;
  Workload work{.flops = 1e12 * command.teraflops.value_or(gpu ? 400 : 1),
                .link = 1e9 * command.link.value_or(gpu ? 100 : 10),
                .latency = command.latency.value_or(10) / 1e6,
                .offload = command.offload,
                .fetch = 1e9 * command.fetch.value_or(10),
                .exact = command.exact,
                .experts = command.experts};
  work.tokens = command.tokens.value_or(work.tokens);
  work.ranks_per_host = command.ranks_per_host;
  work.network = 1e9 * command.network.value_or(gpu ? 25 : 1);
  work.memory = command.memory.value_or(work.memory);
  if (command.clip.size.width > 0) {
    const CheckedInputs clip =
        clips_of(model, "--width")
            .check_size(command.clip.size, command.prompt_tokens, command.keyframes);
    for (const std::string& warning : clip.warnings) std::cerr << "warning: " << warning << '\n';
    work.tokens = clip.tokens;
    work.steps = command.clip.steps;
    work.keyframes = command.keyframes > 0;
  }
  return work;
}

double clip_seconds(const MeshCost& cost, const Workload& work) {
  return cost.seconds * static_cast<double>(work.steps);
}

std::string size_text(Index bytes) {
  if (bytes < 1024) return text(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  for (; value >= 1024; prefixes.remove_prefix(1)) value /= 1024;
  return text(std::fixed, std::setprecision(value < 10 ? 2 : 1), value, ' ', prefixes[0], "iB");
}

std::string share_text(Range share) { return share.empty() ? "0" : text(share.size(), ' ', share); }

void print_ranking(const std::vector<MeshCost>& meshes, const Workload& work) {
  constexpr std::size_t shown = 10;
  std::cout << text(
      "\nThe meshes, by time = arithmetic / ", work.flops / 1e12, " TFLOP/s + bytes sent / ",
      work.link / 1e9, " GB/s",
      work.ranks_per_host > 0 ? text(" (", work.network / 1e9, " between hosts)") : "",
      " + exchanges x ", work.latency * 1e6, " us:\n");
  std::vector<std::vector<std::string>> table{
      {"mesh", "seconds", "imbalance", "sent per block", "memory"}};
  for (const MeshCost& cost : std::span(meshes).first(std::min(shown, meshes.size()))) {
    table.push_back({text(cost.mesh), text(cost.seconds), text(cost.imbalance),
                     size_text(cost.sent_per_block),
                     size_text(cost.memory) + (cost.fits ? "" : " (does not fit)")});
  }
  print_table(std::cout, table);
  if (meshes.size() > shown) {
    std::cout << "  and " << meshes.size() - shown << " more, which --json lists\n";
  }
}

void print_ranks(const PlanCost& cost, const Workload& work) {
  std::cout << text("\nThe mesh ", cost.total.mesh, ":\n");
  std::vector<std::vector<std::string>> table{{"rank", "tokens", "heads", "KV heads",
                                               "MLP features", "blocks", "weights", "activations",
                                               "sent per block"}};
  const bool has_experts = std::ranges::max(cost.ranks, {}, &RankCost::experts).experts > 0;
  for (const RankCost& rank : cost.ranks) {
    table.push_back({text(table.size() - 1), text(rank.tokens), share_text(rank.heads.query),
                     share_text(rank.heads.kv()), share_text(rank.features),
                     share_text(rank.blocks), size_text(rank.weight_bytes),
                     size_text(rank.activation_bytes), size_text(rank.sent_per_block)});
    if (work.steps > 0)
      table.back().insert(table.back().end() - 2, size_text(rank.modulation_bytes));
    if (has_experts) table.back().insert(table.back().begin() + 5, text(rank.experts));
    if (work.ranks_per_host > 0) table.back().push_back(size_text(rank.sent_to_other_hosts));
    table.back().push_back(text(rank.messages_per_block));
  }
  if (work.steps > 0) table[0].insert(table[0].end() - 2, "modulation");
  if (work.ranks_per_host > 0) table[0].emplace_back("to other hosts");
  table[0].emplace_back("messages");
  if (has_experts) table[0].insert(table[0].begin() + 5, "experts");
  print_table(std::cout, table);
  std::cout << text("Imbalance ", cost.total.imbalance,
                    " (the busiest rank's arithmetic over the mean), at most ",
                    size_text(cost.total.memory), " on a rank, about ", cost.total.seconds,
                    " s a pass",
                    work.steps > 0 ? text(" and ", std::fixed, std::setprecision(1),
                                          clip_seconds(cost.total, work), " s a clip")
                                   : "",
                    ".\n");
  if (const auto most =
          std::ranges::max(cost.ranks, {}, &RankCost::sent_in_training).sent_in_training)
    std::cout << text("In training, a rank sends at most ", size_text(*most), " per block.\n");
}

Json json_of(const MeshCost& cost, const Workload& work) {
  Json all{{"mesh", text(cost.mesh)},     {"seconds", cost.seconds},
           {"imbalance", cost.imbalance}, {"sent_bytes_per_block", cost.sent_per_block},
           {"memory_bytes", cost.memory}, {"fits", cost.fits}};
  if (work.steps > 0) all["clip_seconds"] = clip_seconds(cost, work);
  return all;
}

void print_json(const ModelOutline& model, const Workload& work, const PlanCost& cost,
                const std::vector<MeshCost>& meshes) {
  const auto pair = [](Range range) { return Json::array({range.start, range.stop}); };
  Json all = json_of(cost.total, work);
  all["tokens"] = work.tokens;
  all["dtype"] = text(model.dtype);
  all["cost_model"] = {{"flops_per_second", work.flops},
                       {"bytes_per_second", work.link},
                       {"latency_seconds", work.latency}};
  if (work.ranks_per_host > 0) {
    all["cost_model"]["ranks_per_host"] = work.ranks_per_host;
    all["cost_model"]["bytes_per_second_between_hosts"] = work.network;
  }
  for (const RankCost& rank : cost.ranks) {
    all["ranks"].push_back({{"tokens", rank.tokens},
                            {"heads", pair(rank.heads.query)},
                            {"kv_heads", pair(rank.heads.kv())},
                            {"features", pair(rank.features)},
                            {"blocks", pair(rank.blocks)},
                            {"weight_bytes", rank.weight_bytes},
                            {"modulation_bytes", rank.modulation_bytes},
                            {"activation_bytes", rank.activation_bytes},
                            {"sent_bytes_per_block", rank.sent_per_block},
                            {"sent_bytes_to_other_hosts", rank.sent_to_other_hosts},
                            {"messages_per_block", rank.messages_per_block}});
    if (!model.experts.blocks.empty()) all["ranks"].back()["experts"] = rank.experts;
    if (rank.sent_in_training)
      all["ranks"].back()["sent_bytes_in_training"] = *rank.sent_in_training;
  }
  for (const MeshCost& mesh : meshes) all["meshes"].push_back(json_of(mesh, work));
  std::cout << all.dump() << '\n';
}

}  // namespace

void plan(const PlanCommand& command) {
  if (!command.mesh && !command.ranks && command.clip.size.width == 0)
    throw InvalidArgument("plan needs --ranks or --mesh");
  const bool gpu = command.device == DeviceKind::cuda;
  const ModelSummary summary = read_summary(command);
  require_experts_for(command.experts, summary);
  const ModelOutline model = outline_of(summary.sizes, summary.statement,
                                        command.dtype.value_or(gpu ? DType::bf16 : DType::f32),
                                        gpu ? as_activations : cpu::Device::weight_dtype);
  const Workload work = workload_of(command, summary);
  const std::vector<MeshCost> meshes =
      command.mesh ? std::vector<MeshCost>{} : rank_meshes(model, command.ranks.value_or(1), work);
  const MeshShape mesh = command.mesh ? given_mesh(*command.mesh, command.ranks) : meshes[0].mesh;
  const PlanCost cost = estimate(model, {mesh, command.shares}, work);

  if (command.json) {
    print_json(model, work, cost, meshes);
  } else {
    std::cout << text(model.blocks(), " blocks, width ", model.hidden, ", ", model.heads,
                      " heads of ", model.head_dim, " over ", model.kv_heads, " KV heads",
                      feed_forward_text(model), "; ", work.tokens, " tokens in ", model.dtype,
                      '\n');
    if (!meshes.empty() && command.ranks) print_ranking(meshes, work);
    print_ranks(cost, work);
  }
  if (!cost.total.fits) {
    std::cout.flush();
    std::cerr << text(
        "warning: ", meshes.empty() ? "the mesh needs " : "every mesh needs at least ",
        size_text(cost.total.memory), " on a rank, but --memory gives ",
        size_text(static_cast<Index>(work.memory)), '\n');
  }
}

}  // namespace cli
