#include "tpkit/decoder/generation_config.hpp"
#include "tpkit/io/read_linear.hpp"

#include "support/support.hpp"

namespace tests {
namespace {

std::string gguf_bytes(const std::string& name) {
  return std::string(detail::MappedFile(fixture("gguf") / name).bytes);
}

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string gguf_string(std::string_view text) {
  return bytes_of<std::uint64_t>(text.size()).append(text);
}

/// `file` with `bytes` in place of those `offset` after the end of the key or name `anchor`.
std::string patched(std::string file, std::string_view anchor, std::ptrdiff_t offset,
                    const std::string& bytes) {
  const std::size_t place = file.find(gguf_string(anchor));
  REQUIRE(place != std::string::npos);
  return file.replace(place + 8 + detail::to_size(std::ssize(anchor) + offset), bytes.size(),
                      bytes);
}

/// `file` with more `entries` of metadata. One more pads them, so that its tensors stay aligned.
std::string with_entries(std::string file, const std::vector<std::string>& entries) {
  std::string added;
  for (const std::string& entry : entries) added += entry;
  added += gguf_string("general.padding") + bytes_of(8U);
  added += gguf_string(std::string(32 - (added.size() + 8) % 32, ' '));
  file.replace(16, 8, bytes_of(detail::load<std::uint64_t>(&file[16]) + entries.size() + 1));
  return file.insert(24, added);
}

}  // namespace

TEST_SUITE("gguf") {
  TEST_CASE("a GGUF file presents transformers' names, and keeps its weights packed") {
    const Checkpoint checkpoint(fixture("gguf/llama.gguf"));
    CHECK(checkpoint.config().text("model_type") == "llama");
    CHECK(checkpoint.config().number("rms_norm_eps") == 1e-6);
    CHECK(checkpoint.config().flag("tie_word_embeddings") == true);
    const Linear queries =
        read_linear(checkpoint, "model.layers.1.self_attn.q_proj", Shape{64, 32});
    CHECK(queries.weight.format == formats::q8_0);
    CHECK(queries.bias.shape() == Shape{64});
    CHECK(Text{read_gguf_metadata(fixture("gguf/llama.gguf"))} == R"("llama.block_count":2)");
  }

  TEST_CASE("inputs are rounded as in llama.cpp, unless activations are full") {
    const auto rounding = [](const char* file, ActivationPrecision activations) {
      return read_linear(Checkpoint(fixture("gguf") / file, {.activations = activations}),
                         "model.layers.0.mlp.up_proj")
          .input.rounding;
    };
    for (const auto& [file, usual] :
         {std::pair{"qwen2.gguf", InputRounding::int8_blocks},
          {"mistral-00001-of-00003.gguf", InputRounding::weight_type}}) {
      CHECK(rounding(file, ActivationPrecision::as_stored) == usual);
      CHECK(rounding(file, ActivationPrecision::full) == InputRounding::none);
    }
  }

  TEST_CASE("a split file opens from any part or from its folder, and needs all its parts") {
    const TemporaryFolder folder;
    const auto part = [](int number) {
      return detail::concat("mistral-0000", number, "-of-00003.gguf");
    };
    for (const int number : {1, 2, 3}) folder.write(part(number), gguf_bytes(part(number)));
    folder.write("mmproj-F16.gguf", "");
    for (const Path& path : {folder / part(1), folder / part(3), folder.path()}) {
      CHECK(Checkpoint(path).tensors().size() == 21);
      CHECK(Checkpoint(path).files().size() == 3);
    }
    folder.write("other.gguf", gguf_bytes(part(2)));
    CHECK_FAILS(FileError, "name one file", Checkpoint(folder.path()));
    CHECK_FAILS(FileError, "one of 3 parts, but its name", Checkpoint(folder / "other.gguf"));
    folder.write(part(3), gguf_bytes(part(2)));
    CHECK_FAILS(FileError, "it is not part 3 of 3", Checkpoint(folder / part(1)));
    std::filesystem::remove(folder / part(3));
    CHECK_FAILS(FileError, "00003-of-00003.gguf is missing", Checkpoint(folder / part(1)));
  }

  TEST_CASE("the end ids and the sampling come from the file, not from its folder") {
    const TemporaryFolder folder;
    folder.write("generation_config.json", R"({"eos_token_id": 9})");
    std::string tokens = gguf_string("tokenizer.ggml.tokens") + bytes_of(9U) + bytes_of(8U) +
                         bytes_of<std::uint64_t>(4);
    for (const char* token : {"a", "<|im_end|>", "b", "<|im_start|>"}) tokens += gguf_string(token);
    const Checkpoint checkpoint(folder.write(
        "no ending",
        with_entries(
            gguf_bytes("qwen3.gguf"),
            {tokens, gguf_string("tokenizer.ggml.eos_token_id") + bytes_of(4U) + bytes_of(2U),
             gguf_string("general.sampling.temp") + bytes_of(6U) + bytes_of(0.6F)})));
    CHECK(EndIds::read(checkpoint).ids == std::vector<Index>{2, 1});
    CHECK(read_sampling(checkpoint).temperature == 0.6);
    CHECK(read_sampling(Checkpoint(fixture("gguf/qwen3.gguf"))).temperature == 0);
  }

  TEST_CASE("what is damaged or unknown in a GGUF file is refused by name") {
    const std::string good = gguf_bytes("qwen3.gguf");
    const std::string huge = bytes_of(std::uint64_t{1} << 62);
    const auto at = [&](std::size_t place, const std::string& bytes) {
      return std::string(good).replace(place, bytes.size(), bytes);
    };
    const char* weight = "blk.0.ffn_up.weight";  // Then 2 dimensions, a type and an offset.
    const std::string list = gguf_string("general.tags") + bytes_of(9U);
    const std::vector<std::pair<const char*, std::string>> cases{
        {"not a GGUF file", at(0, "GGML")},
        {"a Git LFS pointer", "version https://git-lfs.github.com/spec/v1"},
        {"GGUF version 4", at(4, bytes_of(4U))},
        {"big-endian", at(4, bytes_of(3U << 24))},
        {"4611686018427387904 tensors", at(8, huge)},
        {"4611686018427387904 keys", at(16, huge)},
        {"needs 4611686018427387904 bytes", at(24, huge)},
        {"items in lists", with_entries(good, {list + bytes_of(8U) + huge})},
        {"general.tags has the type 9",
         with_entries(good, {list + bytes_of(9U) + bytes_of<std::uint64_t>(1)})},
        {"its type is IQ2_XXS", patched(good, weight, 20, bytes_of(16U))},
        {"its type is number 77", patched(good, weight, 20, bytes_of(77U))},
        {"no whole blocks of Q4_K", patched(good, weight, 20, bytes_of(12U))},
        {"has 9 dimensions", patched(good, weight, 0, bytes_of(9U))},
        {"overflows", patched(good, weight, 4,
                              bytes_of(std::uint64_t{1} << 40) + bytes_of(std::uint64_t{1} << 40))},
        {"the file is damaged", patched(good, weight, 24, bytes_of<std::uint64_t>(0))},
        {"blk.0.ffn_up.weighs: tpkit does not know it", patched(good, weight, -1, "s")},
        {"general.architecture is \"qwen9\"", patched(good, "general.architecture", 12, "qwen9")},
        {"general.type is \"mmprj\"", patched(good, "general.type", 12, "mmprj")},
        {"qwen3.block_count is 99999", patched(good, "qwen3.block_count", 4, bytes_of(99999U))},
        {"qwen3.block_count is missing", patched(good, "qwen3.block_count", -1, "_")},
        {"qwen3.rope.freq_base is \"nan\"",
         patched(good, "qwen3.rope.freq_base", 4, bytes_of(NAN))},
        {"qwen3.novelty is 1",
         with_entries(good, {gguf_string("qwen3.novelty") + bytes_of(4U) + bytes_of(1U)})}};
    const TemporaryFolder folder;
    for (const auto& one : cases)
      CHECK_FAILS(FileError, one.first, Checkpoint(folder.write("a.gguf", one.second)));
    for (std::size_t size = 4; size < good.size() - 32; size += size < 2000 ? 7 : 997)
      CHECK_FAILS(FileError, "truncated", detail::parse_gguf(good.substr(0, size), "a.gguf"));
  }
}

}  // namespace tests
