#include <ctime>
#include <locale>

#include "tpkit/comm/mesh.hpp"
#include "tpkit/io/facts.hpp"
#include "tpkit/io/read_linear.hpp"
#include "tpkit/layers/linear.hpp"

#include "fuzz/parsers.hpp"
#include "support/support.hpp"

namespace tests {
namespace {

std::string safetensors_bytes(const std::string& header, std::size_t data_bytes) {
  std::string bytes(8, '\0');
  const std::uint64_t length = header.size();
  std::memcpy(bytes.data(), &length, 8);
  return bytes + header + std::string(data_bytes, '\1');
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + offsets + "]}";
}

}  // namespace

TEST_SUITE("io") {
  TEST_CASE("tensors of every type, strided, empty or scalar, survive a round trip") {
    const TemporaryFolder folder;
    Random random(1);
    TensorMap tensors{{"empty", host_tensor({0, 3})}, {"scalar \"\u00e9\"", filled({}, 2)}};
    for (int type = 0; type <= static_cast<int>(DType::boolean); ++type) {
      tensors[std::to_string(type)] =
          scattered(host_clone(random.integers({3, 5}, {0, 9}), static_cast<DType>(type)), random);
    }
    write_safetensors(folder / "a.safetensors", tensors, {{"note", "text"}});
    const Safetensors read = read_safetensors(folder / "a.safetensors");
    CHECK(read.metadata == Metadata{{"note", "text"}});
    CHECK(read.tensors.size() == tensors.size());
    for (const auto& [name, tensor] : tensors) CHECK(same_bytes(read.tensors.at(name), tensor));
  }

  TEST_CASE("unaligned tensors, unknown fields and null metadata are read") {
    const TemporaryFolder folder;
    const std::string header =
        R"({"__metadata__":null,"b":{"dtype":"I32","shape":[2],"data_offsets":[1,9],"x":0},)" +
        entry("a", "U8", "1", "0,1") + "}";
    const Tensor b = read_safetensors(folder.write("a.safetensors", safetensors_bytes(header, 9)))
                         .tensors.at("b");
    CHECK(to_values<Index>(upload(cpu::Device(), b)) == std::vector<Index>{0x01010101, 0x01010101});
  }

  TEST_CASE("a damaged file gets a message that names it, the tensor and the fault") {
    const TemporaryFolder folder;
    const auto read = [&](const std::string& bytes) {
      read_safetensors(folder.write("bad.safetensors", bytes));
    };
    const auto with = [&](const std::string& entries, std::size_t data) {
      read(safetensors_bytes('{' + entries + '}', data));
    };
    CHECK_FAILS(FileError, "bad.safetensors: truncated", read(""));
    CHECK_FAILS(FileError, "truncated: its header takes 2 bytes",
                read(safetensors_bytes("{}", 0).substr(0, 9)));
    CHECK_FAILS(FileError, "header too large", read(std::string(100, '\x01')));
    CHECK_FAILS(FileError, "it is text", read(std::string(100, 'x')));
    CHECK_FAILS(FileError, "a Git LFS pointer",
                read("version https://git-lfs.github.com/spec/v1\n"));
    CHECK_FAILS(FileError, "a pickle", read("PK\3\4 and so on"));
    CHECK_FAILS(FileError, "not valid JSON", with("\"a\":", 0));
    CHECK_FAILS(FileError, "nested more than 64", with("\"a\":" + std::string(100, '['), 0));
    CHECK_FAILS(FileError, "tensor a: the file is truncated",
                with(entry("a", "F32", "2", "0,8"), 7));
    CHECK_FAILS(FileError, "tensor a: F32 [3] takes 12 bytes",
                with(entry("a", "F32", "3", "0,8"), 8));
    CHECK_FAILS(FileError, "tensor a: its dtype F31", with(entry("a", "F31", "2", "0,8"), 8));
    CHECK_FAILS(FileError, "overflows", with(entry("a", "F32", "4611686018427387904,4", "0,0"), 0));
    CHECK_FAILS(FileError, "whole numbers", with(entry("a", "F32", "-2", "0,8"), 8));
    CHECK_FAILS(FileError, "tensor b overlaps",
                with(entry("a", "U8", "4", "0,4") + ',' + entry("b", "U8", "4", "2,6"), 6));
    CHECK_FAILS(FileError, "tensor \\x1b[2J: it has no dtype", with(R"("\u001b[2J":1)", 0));
    CHECK_FAILS(FileError, "tensor \\xc2\\x9b2J: it has no dtype", with(R"("\u009b2J":1)", 0));
    CHECK_FAILS(FileError, "tensor a: it has a list of more than 8 entries",
                with(entry("a", "U8", "1,1,1,1,1,1,1,1,1", "0,1"), 1));
    CHECK_NOTHROW(with(entry("a", "U8", "1,1,1,1,1,1,1,1", "0,1"), 1));
    CHECK_FAILS(FileError, "No such file", read_safetensors(folder / "absent"));
  }

  TEST_CASE("an unfinished write leaves the old file as it was") {
    const TemporaryFolder folder;
    const Path path = folder / "a.safetensors";
    write_safetensors(path, {{"old", filled({1}, 1)}});
    {
      SafetensorsWriter writer(path, {{"a", {DType::f32, {1}}}, {"b", {DType::f32, {1}}}});
      writer.write("a", filled({1}, 2));
      CHECK_FAILS(InvalidArgument, "b was never written", writer.commit());
    }
    CHECK(read_safetensors(path).tensors.contains("old"));
    CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
    CHECK_FAILS(FileError, "not a regular file", write_safetensors(folder.path(), {}));
  }

  TEST_CASE("a file that replaces another keeps its permissions") {
    const TemporaryFolder folder;
    const Path path = folder.write("a.safetensors", "old");
    std::filesystem::permissions(path, std::filesystem::perms::owner_read);
    write_safetensors(path, {});
    CHECK(std::filesystem::status(path).permissions() == std::filesystem::perms::owner_read);
  }

  TEST_CASE("a tensor is read from beyond 4 GiB into its file") {
    const TemporaryFolder folder;
    const std::string header = '{' + entry("a", "U8", "2,2147483656", "0,4294967312") + ',' +
                               entry("b", "U8", "2", "4294967312,4294967314") + '}';
    const Path path = folder.write("sparse.safetensors", safetensors_bytes(header, 0));
    std::filesystem::resize_file(path, 8 + header.size() + 4294967311);
    std::ofstream(path, std::ios::app) << "xyz";
    const TensorMap tensors = read_safetensors(path).tensors;
    CHECK(to_values<int>(tensors.at("a").select(1, 2147483655)) == std::vector<int>{0, 'x'});
    CHECK(to_values<int>(tensors.at("b")) == std::vector<int>{'y', 'z'});
  }

  TEST_CASE("ten times the tensors take about ten times as long") {
    const TemporaryFolder folder;
    const auto processor_time = [&](int tensors) {
      std::string header;
      for (int i = 0; i < tensors; ++i) {
        header += (i == 0 ? '{' : ',') + entry(detail::concat("model.layers.", i, ".weight"), "U8",
                                               "1,1", detail::concat(i, ',', i + 1));
      }
      const Path path =
          folder.write("a.safetensors", safetensors_bytes(header + '}', detail::to_size(tensors)));
      std::clock_t least = std::numeric_limits<std::clock_t>::max();
      for (int round = 0; round < 3; ++round) {
        const std::clock_t start = std::clock();
        CHECK(std::ssize(Checkpoint(path).tensors()) == tensors);
        least = std::min(least, std::clock() - start);
      }
      return least;
    };
    CHECK(processor_time(30000) < 25 * processor_time(3000));  // Quadratic would be 100.
  }

  TEST_CASE("checkpoints differ in their facts if they differ in a setting or a weight") {
    const auto facts = [](const char* config, float last_weight) {
      const Tensor weight =
          tabulate({64, 64}, [&](Index i) { return i == 4095 ? last_weight : 0; });
      return facts_of(Checkpoint({{"w", weight}}, Config::parse(config, "c.json")));
    };
    const Facts base = facts(R"({"a": 1, "b": [2]})", 1);
    CHECK(base == facts("{\"b\":[ 2 ],\r\n\"a\":1}", 1));
    CHECK(base.at("the config's b") == "[2]");
    CHECK(Text{base.at("the checkpoint's tensor w")} == "f32 [64, 64] with checksum ");
    CHECK(base != facts(R"({"a": 1, "b": [3]})", 1));
    CHECK(base != facts(R"({"a": 1, "b": [2]})", -1));
    // Changes to the top bit of two words cancel in a weak checksum.
    CHECK(facts_of({{"x", floats({1, 2, 3, 4}, {4})}}) !=
          facts_of({{"x", floats({1, -2, 3, -4}, {4})}}));
  }

  TEST_CASE("the fuzzers' inputs are accepted or refused") {
    const TemporaryFolder scratch;
    for (const fuzz::Parser& parser : fuzz::parsers) {
      int inputs = 0;
      for (const auto& file :
           std::filesystem::directory_iterator(fixture("../fuzz/inputs") / parser.name)) {
        INFO(file.path());
        CHECK_NOTHROW(parser.read(detail::MappedFile(file.path()).bytes, scratch.path()));
        ++inputs;
      }
      CHECK(inputs > 0);
    }
  }

  TEST_CASE("numbers are read and written alike in any locale") {
    struct Continental : std::numpunct<char> {
      char do_decimal_point() const override { return ','; }
      char do_thousands_sep() const override { return '.'; }
      std::string do_grouping() const override { return "\3"; }
    };
    const TemporaryFolder folder;
    const std::locale before = std::locale::global({std::locale::classic(), new Continental});
    write_safetensors(folder / "model.safetensors", {{"a", filled({1234}, 1)}});
    Config::parse(R"({"eps": 1234.5})", "c.json").write(folder / "config.json");
    const Checkpoint checkpoint(folder.path());
    CHECK(checkpoint.config().number("eps") == 1234.5);
    CHECK_FAILS(FileError, "has shape [1234], but the model needs [2000]",
                checkpoint.floats("a", {2000}));
    std::locale::global(before);
  }

  TEST_CASE("a folder's weights are found, through an index and links") {
    const TemporaryFolder folder;
    CHECK_FAILS(FileError, "no .safetensors file", Checkpoint(folder.path()));
    folder.write("pytorch_model.bin", "");
    CHECK_FAILS(FileError, "pytorch_model.bin is a pickle", Checkpoint(folder.path()));
    write_safetensors(folder / "blob", {{"a", filled({1}, 1)}});
    std::filesystem::create_symlink(folder / "blob", folder / "1.safetensors");
    CHECK(Checkpoint(folder.path()).contains("a"));
    write_safetensors(folder / "2.safetensors", {{"b", filled({1}, 2)}});
    CHECK_FAILS(FileError, "1.safetensors, 2.safetensors and no index", Checkpoint(folder.path()));
    const auto indexed = [&](const std::string& shard) {
      folder.write("model.safetensors.index.json",
                   R"({"weight_map": {"a": "1.safetensors", "b": ")" + shard + "\"}}");
      return Checkpoint(folder.path());
    };
    CHECK(compare(indexed("2.safetensors").tensor("b"), filled({1}, 2)));
    CHECK_FAILS(FileError, "tensor b: its shard 3.safetensors is missing",
                indexed("3.safetensors"));
    CHECK_FAILS(FileError, "b is missing from its shard", indexed("1.safetensors"));
    CHECK_FAILS(FileError, "inside the index's folder", indexed("../2.safetensors"));
    CHECK_FAILS(FileError, "inside the index's folder", indexed("/2.safetensors"));
    CHECK_FAILS(FileError, "inside the index's folder", indexed("2.safetensors\\u0000x"));
  }

  TEST_CASE("a config is read as people and Python save it") {
    const Config config = Config::parse(
        "\xef\xbb\xbf{\r\n\"a\": 1e-05, \"b\": 10000.0, \"c\": null, \"d\": -Infinity, \"e\": NaN, "
        "\"f\": \"NaN \\\" [\"\r\n}",
        "c.json");
    CHECK(config.number("a") == 1e-5);
    CHECK(config.size("b") == 10000);
    CHECK_FALSE(config.has("c"));
    CHECK(config.text("f") == "NaN \" [");
    CHECK_FAILS(FileError, "c.json: a is 1e-05; expected a whole number", config.size("a"));
    CHECK_FAILS(FileError, "expected a finite, positive number", config.positive("d"));
    CHECK_FAILS(FileError, "e is \"NaN\"; expected a number", config.number("e"));
    CHECK_FAILS(FileError, "c.json: too large: more than 1048576 JSON values",
                Config::parse("{\"a\":[" + std::string(1 << 20, ','), "c.json"));
    CHECK_FAILS(FileError, "UTF-16", Config::parse("\xff\xfe{", "c.json"));
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("each rank copies only its own slice of a checkpoint") {
    on_ranks(4, [](const World& world) {
      const TemporaryFolder folder;
      const Tensor values = tabulate({1024 + 16, 1024}, [](Index i) { return i; });
      const auto whole = [&](Index layer) { return values.slice(0, {layer, layer + 1024}); };
      TensorMap tensors;
      for (Index layer = 0; layer < 16; ++layer)
        tensors[std::to_string(layer) + ".weight"] = whole(layer);
      write_safetensors(folder / "model.safetensors", tensors);

      const Checkpoint checkpoint(folder.path());
      const cpu::Device device({.threads = 1});
      const Range mine = detail::at(balanced_ranges(1024, 4), world.rank());
      std::vector<Linear> shards;
      for (Index layer = 0; layer < 16; ++layer) {
        const Linear stored = read_linear(checkpoint, std::to_string(layer));
        const Linear shard =
            layer % 2 == 0 ? select_outputs(stored, {mine}) : slice_inputs(stored, mine).linear;
        CHECK(shard.weight.codes.owner() ==
              checkpoint.tensor("0.weight").owner());  // Nothing is staged.
        shards.push_back(upload(device, shard, DType::f32));
        CHECK(same_bytes(shards.back().weight.codes,
                         whole(layer).slice(static_cast<int>(layer % 2), mine)));
      }
      CHECK(device.memory_stats().peak_in_use == Index{16} << 20);
    });
  }
}

}  // namespace tests
