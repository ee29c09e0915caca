#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "tpkit/io/gguf_file.hpp"
#include "tpkit/io/packed_weights.hpp"

// From a GGUF file's metadata to the config.json that transformers has for the same model. What the
// file does not record is set as llama.cpp sets it.

namespace tpkit::detail {

/// Throws a FileError for an unknown architecture, or a setting that is missing or unknown.
Config gguf_config(const GgufFile& file);

#if TPKIT_DEFINITIONS

class GgufConfigReader {
 public:
  explicit GgufConfigReader(const GgufFile& file) : file_(file) {}

  Config read() && {
    constexpr const char* type_key = "general.type";
    if (const Config type = file_.settings(type_key);
        type.text(type_key).value_or("model") != "model")
      type.refuse(type_key,
                  "the file holds no language model; tpkit reads adapters as safetensors");
    for (const auto& [key, value] : file_.values) {
      if (key.starts_with("prism."))
        fail_in(file_.name, "it has ", key.substr(0, 200), ", and tpkit applies no such transform");
    }
    constexpr const char* key = "general.architecture";
    const Config general = file_.settings(key);
    const std::string name = general.text(key).value_or("");
    using Reader = void (GgufConfigReader::*)();
    const std::map<std::string, std::pair<const char*, Reader>> known{
        {"llama", {"llama", &GgufConfigReader::llama}},
        {"qwen2", {"qwen2", &GgufConfigReader::plain}},
        {"qwen3", {"qwen3", &GgufConfigReader::plain}},
        {"qwen3moe", {"qwen3_moe", &GgufConfigReader::qwen3_moe}},
        {"qwen35", {"qwen3_5_text", &GgufConfigReader::qwen3_5}},
        {"qwen35moe", {"qwen3_5_moe_text", &GgufConfigReader::qwen3_5}},
        {"gemma3", {"gemma3_text", &GgufConfigReader::gemma3}},
        {"gemma4", {"gemma4_text", &GgufConfigReader::gemma4}},
        {"gpt-oss", {"gpt_oss", &GgufConfigReader::gpt_oss}},
        {"deepseek2", {"deepseek_v3", &GgufConfigReader::deepseek_v3}}};
    if (!known.contains(name)) {
      std::vector<std::string> names;
      for (const auto& entry : known) names.push_back(entry.first);
      general.refuse(key, "of GGUF's architectures, tpkit reads " + join(names));
    }
    prefix_ = name + '.';
    settings_ = file_.settings(prefix_);
    out_["model_type"] = known.at(name).first;
    shared();
    (this->*known.at(name).second)();
    for (const std::string& other : settings_.keys_besides({})) {
      if (!used_.contains(other))
        settings_.refuse(other, "tpkit does not know that setting, and will not guess");
    }
    return Config::parse(to_text(out_), file_.name);
  }

 private:
  /// The whole name of a setting, which now counts as known.
  const std::string& use(std::string_view key) { return *used_.insert(concat(prefix_, key)).first; }

  Index size(std::string_view key, std::optional<Index> usual = {}) {
    const std::optional<Index> value = settings_.size(use(key), usual == 0 ? 0 : 1);
    if (!value && !usual) settings_.refuse(use(key), "the model needs it");
    return value.value_or(usual.value_or(0));
  }

  void expect(std::string_view key, Index value) {
    if (size(key, value) != value)
      settings_.refuse(use(key), concat("tpkit needs it to be ", value));
  }

  /// Gives `to` each of the settings that is there, under another key.
  void copy(Json& to, std::initializer_list<std::pair<const char*, const char*>> keys) {
    for (const auto& [ours, theirs] : keys) {
      if (settings_.has(use(ours))) to[theirs] = settings_.json()[use(ours)];
    }
  }

  /// A setting that is one number, or one for each block.
  Index size_in(Index block, std::string_view key) {
    const std::vector<Index> all = settings_.sizes(use(key));
    if (all.size() != 1 && std::ssize(all) < layers_)
      settings_.refuse(use(key), "expected a number for each block");
    return at(all, all.size() == 1 ? 0 : block);
  }

  bool has(Index block, const char* tensor) const {
    return file_.tensors.contains(concat("blk.", block, '.', tensor));
  }

  void shared() {
    const auto table = file_.tensors.find("token_embd.weight");
    if (table == file_.tensors.end()) fail_in(file_.name, "tensor token_embd.weight is missing");
    layers_ = size("block_count") - size("nextn_predict_layers", 0);
    if (layers_ < 1 || layers_ > std::ssize(file_.tensors))
      settings_.refuse(use("block_count"),
                       concat("the file has ", file_.tensors.size(), " tensors"));
    const Index heads = size("attention.head_count");
    head_dim_ = size("attention.key_length", size("embedding_length") / heads);
    out_.update({{"vocab_size", table->second.matrix.shape()[0]},
                 {"hidden_size", size("embedding_length")},
                 {"num_hidden_layers", layers_},
                 {"num_attention_heads", heads},
                 {"num_key_value_heads", heads},
                 {"head_dim", head_dim_},
                 {"tie_word_embeddings", !file_.tensors.contains("output.weight")}});
    if (!settings_.has(use("attention.layer_norm_rms_epsilon")))
      size("attention.layer_norm_rms_epsilon");
    copy(out_, {{"context_length", "max_position_embeddings"},
                {"feed_forward_length", "intermediate_size"},
                {"attention.head_count_kv", "num_key_value_heads"},
                {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
                {"attention.causal", "is_causal"},
                {"final_logit_softcapping", "final_logit_softcapping"}});
    if (has(0, "attn_output.bias")) out_["attention_bias"] = true;
    use("vocab_size");
  }

  /// What `rope_freqs` divides each frequency by. Empty if there is no such tensor.
  std::vector<float> rope_divisors() const {
    const auto found = file_.tensors.find("rope_freqs.weight");
    if (found == file_.tensors.end()) return {};
    if (found->second.shape != Shape{head_dim_ / 2} || head_dim_ > 1 << 16)
      fail_in(file_.name, "tensor rope_freqs.weight has shape ", found->second.shape,
              ", but heads have ", head_dim_, " channels");
    return to_values<float>(host_values(found->second.matrix));
  }

  Json rope() {
    Json rope{{"rope_type", "default"},
              {"rope_theta", settings_.positive(use("rope.freq_base")).value_or(1e4)}};
    const double factor = settings_.positive(use("rope.scaling.factor"), true).value_or(0);
    const std::string type =
        settings_.text(use("rope.scaling.type")).value_or(factor == 0 ? "none" : "linear");
    use("rope.scaling.finetuned");
    use("rope.scaling.original_context_length");
    if (type != "none") rope.update({{"rope_type", type}, {"factor", factor}});
    if (type == "yarn") {
      copy(rope, {{"rope.scaling.original_context_length", "original_max_position_embeddings"},
                  {"rope.scaling.yarn_truncate", "truncate"},
                  {"rope.scaling.yarn_attn_factor", "attention_factor"},
                  {"rope.scaling.yarn_beta_fast", "beta_fast"},
                  {"rope.scaling.yarn_beta_slow", "beta_slow"}});
    }
    // Llama 3's scaling is stored as its result, which is a longrope with one set of factors.
    if (const std::vector<float> divisors = rope_divisors(); !divisors.empty()) {
      if (type != "none") settings_.refuse(use("rope.scaling.type"), "the file has rope_freqs too");
      rope.update({{"rope_type", "longrope"},
                   {"short_factor", divisors},
                   {"long_factor", divisors},
                   {"factor", 1}});
    }
    return rope;
  }

  Json local_rope() {
    return {{"rope_type", "default"},
            {"rope_theta", settings_.positive(use("rope.freq_base_swa")).value_or(1e4)}};
  }

  /// All but the last of each `period` blocks have a window, unless the file says which.
  void windows(Index period) {
    const std::string key = use("attention.sliding_window_pattern");
    const Json listed = settings_.json().value(key, Json());
    if (!listed.is_array()) period = settings_.size(key).value_or(period);
    if (listed.is_array() && (std::ssize(listed) < layers_ || !listed[0].is_boolean()))
      settings_.refuse(key, "expected true or false for each block");
    const Index window = size("attention.sliding_window", 0);
    out_["sliding_window"] = window == 0 ? Json() : Json(window);
    for (Index block = 0; block < layers_; ++block) {
      const bool local = listed.is_array() ? at(listed, block) == true : (block + 1) % period != 0;
      out_["layer_types"].push_back(local && window > 0 ? "sliding_attention" : "full_attention");
    }
  }

  void experts(const char* count_key, const char* chosen_key = "num_experts_per_tok") {
    out_.update({{count_key, size("expert_count")}, {chosen_key, size("expert_used_count")}});
  }

  void plain() {
    expect("attention.value_length", head_dim_);
    expect("rope.dimension_count", head_dim_);
    out_["rope_parameters"] = rope();
  }

  /// A Mistral is converted as a Llama, and loses its window.
  void llama() {
    plain();
    if (has(0, "ffn_down.bias")) out_["mlp_bias"] = true;
    use("expert_used_count");
    if (size("expert_count", 0) == 0) return;
    out_["model_type"] = "mixtral";
    experts("num_local_experts");
  }

  void qwen3_moe() {
    plain();
    experts("num_experts");
    out_.update(
        {{"moe_intermediate_size", size("expert_feed_forward_length")}, {"norm_topk_prob", true}});
    for (Index block = 0; block < layers_; ++block) {
      if (!has(block, "ffn_gate_inp.weight")) out_["mlp_only_layers"].push_back(block);
    }
  }

  void qwen3_5() {
    expect("attention.value_length", head_dim_);
    Json& rotation = out_["rope_parameters"] = rope();
    rotation["partial_rotary_factor"] =
        static_cast<double>(size("rope.dimension_count")) / static_cast<double>(head_dim_);
    if (std::vector<Index> sections = settings_.sizes(use("rope.dimension_sections"), 0);
        sections.size() == 4)
      rotation["mrope_section"] = {sections[0], sections[1], sections[2]};
    const Index value_heads = size("ssm.time_step_rank");
    out_.update({{"linear_conv_kernel_dim", size("ssm.conv_kernel")},
                 {"linear_key_head_dim", size("ssm.state_size")},
                 {"linear_num_key_heads", size("ssm.group_count")},
                 {"linear_num_value_heads", value_heads},
                 {"linear_value_head_dim", size("ssm.inner_size") / value_heads}});
    use("full_attention_interval");  // The tensors show what these two say.
    use("attention.recurrent_layers");
    for (Index block = 0; block < layers_; ++block)
      out_["layer_types"].push_back(has(block, "ssm_a") ? "linear_attention" : "full_attention");
    if (prefix_ == "qwen35.") return;
    experts("num_experts");
    out_.update({{"moe_intermediate_size", size("expert_feed_forward_length")},
                 {"shared_expert_intermediate_size", size("expert_shared_feed_forward_length")}});
  }

  void gemma3() {
    plain();
    windows(6);
    out_["rope_parameters"] = {{"full_attention", rope()}, {"sliding_attention", local_rope()}};
    // Only the model of 27B, which has 62 blocks, does not scale by the size of a head.
    out_["query_pre_attn_scalar"] =
        layers_ == 62 ? size("embedding_length") / size("attention.head_count") : head_dim_;
  }

  void gemma4() {
    const Index local_dim = size("attention.key_length_swa");
    expect("attention.value_length", head_dim_);
    expect("rope.dimension_count", head_dim_);
    expect("attention.value_length_swa", local_dim);
    expect("rope.dimension_count_swa", local_dim);
    windows(6);
    // The channels that are not rotated have their frequencies divided by a huge number.
    const std::vector<float> divisors = rope_divisors();
    const auto still = std::ranges::find_if(divisors, [](float divisor) { return divisor != 1; });
    if (divisors.empty() ||
        !std::all_of(still, divisors.end(), [](float divisor) { return divisor > 1e20F; }))
      fail_in(file_.name,
              "tensor rope_freqs.weight is missing, or is not that of a proportional rope");
    const Json global{{"rope_type", "proportional"},
                      {"rope_theta", rope()["rope_theta"]},
                      {"partial_rotary_factor", static_cast<double>(still - divisors.begin()) /
                                                    static_cast<double>(divisors.size())}};
    const Index sharing = size("attention.shared_kv_layers", 0);
    const Index features = size_in(0, "feed_forward_length");
    out_.update(
        {{"rope_parameters", {{"full_attention", global}, {"sliding_attention", local_rope()}}},
         {"head_dim", local_dim},
         {"num_key_value_heads", size_in(0, "attention.head_count_kv")},
         {"intermediate_size", features},
         {"use_double_wide_mlp", size_in(layers_ - 1, "feed_forward_length") != features},
         {"num_kv_shared_layers", sharing},
         {"hidden_size_per_layer_input", size("embedding_length_per_layer_input", 0)},
         {"attention_k_eq_v", false},
         {"per_layer_config", Json::object()},
         {"enable_moe_block", size("expert_count", 0) > 0}});
    if (const auto table = file_.tensors.find("per_layer_token_embd.weight");
        table != file_.tensors.end())
      out_["vocab_size_per_layer_input"] = table->second.matrix.shape()[0];
    for (Index block = 0; block < layers_; ++block) {
      const Index kv_heads = size_in(block, "attention.head_count_kv");
      if (at(out_["layer_types"], block) == "sliding_attention") {
        out_["num_key_value_heads"] = kv_heads;
        continue;
      }
      out_["per_layer_config"][std::to_string(block)] = {{"head_dim", head_dim_},
                                                         {"num_key_value_heads", kv_heads}};
      if (has(block, "attn_k.weight") && !has(block, "attn_v.weight"))
        out_["attention_k_eq_v"] = true;
    }
    use("expert_feed_forward_length");
    use("expert_used_count");
    if (out_["enable_moe_block"] == false) return;
    experts("num_experts", "top_k_experts");
    out_["moe_intermediate_size"] = size("expert_feed_forward_length");
  }

  void gpt_oss() {
    plain();
    windows(2);
    experts("num_local_experts");
    out_["intermediate_size"] = size("expert_feed_forward_length");
    // Early files do not record it.
    if (Json& rotation = out_["rope_parameters"]; rotation["rope_type"] == "yarn")
      rotation.emplace("truncate", false);
  }

  void deepseek_v3() {
    // Newer files give the latent's sizes as those of a single head, and the true ones apart.
    const Index keys = size("attention.key_length_mla", head_dim_);
    const Index rotated = size("rope.dimension_count");
    experts("n_routed_experts");
    const Index dense = size("leading_dense_block_count", 0);
    if (size("expert_gating_func", 2) != 2 || (dense < layers_ && !has(dense, "exp_probs_b.bias")))
      settings_.refuse(
          use("expert_gating_func"),
          "of DeepSeek's models tpkit reads V3, whose router has a sigmoid (2) and a bias");
    Json rotation = rope();
    // llama.cpp takes mscale to be mscale_all_dim, of which the file has a tenth.
    if (const auto tenth = settings_.positive(use("rope.scaling.yarn_log_multiplier"), true);
        tenth && rotation["rope_type"] == "yarn")
      rotation["mscale"] = rotation["mscale_all_dim"] =
          GgufCursor::decimal(static_cast<float>(10 * *tenth));
    const Index query_rank = size("attention.q_lora_rank", 0);
    out_.update(
        {{"rope_parameters", rotation},
         {"rope_interleave", true},
         {"num_nextn_predict_layers", size("nextn_predict_layers", 0)},
         {"head_dim", rotated},
         {"num_key_value_heads", size("attention.head_count")},
         {"qk_rope_head_dim", rotated},
         {"qk_nope_head_dim", keys - rotated},
         {"v_head_dim", size("attention.value_length_mla", size("attention.value_length"))},
         {"q_lora_rank", query_rank == 0 ? Json() : Json(query_rank)},
         {"kv_lora_rank", size("attention.kv_lora_rank")},
         {"first_k_dense_replace", dense},
         {"moe_intermediate_size", size("expert_feed_forward_length")},
         {"n_shared_experts", size("expert_shared_count", 0)},
         {"n_group", size("expert_group_count", 1)},
         {"topk_group", size("expert_group_used_count", 1)},
         {"routed_scaling_factor", settings_.positive(use("expert_weights_scale")).value_or(1)},
         {"norm_topk_prob", settings_.flag(use("expert_weights_norm")).value_or(false)}});
  }

  const GgufFile& file_;
  std::string prefix_;
  Config settings_;
  std::set<std::string> used_;
  Json out_;
  Index layers_ = 0;
  Index head_dim_ = 0;
};

TPKIT_INLINE Config gguf_config(const GgufFile& file) { return GgufConfigReader(file).read(); }

#endif

}  // namespace tpkit::detail
