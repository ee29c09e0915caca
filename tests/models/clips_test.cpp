#include <thread>

#include "support/training.hpp"

namespace tests {
namespace {

constexpr ClipOptions keyframed_clip{.size = {96, 64, 22}, .steps = 2};

TensorMap keyframed_request() {
  return read_safetensors(fixture("h3_clips/both.safetensors")).tensors;
}

H3<World> sampling_h3(const World& world, const char* mesh) {
  return {Mesh(world, MeshShape::parse(mesh)),
          Checkpoint(fixture("h3_diffusers")),
          {.offload = Offload::used_once}};
}

/// It cannot copy while it computes.
struct DeviceWithoutPrefetch : cpu::Device {
  std::function<void()> prefetch(const std::function<void()>& uploads) const { return uploads; }
};

/// The most blocks on `device` while each of five is used in turn.
template <class D>
Index most_blocks_held(const D& device) {
  constexpr Index bytes = 1024;
  const auto build = [device](Index number) {
    return upload(device, filled({bytes / 4}, static_cast<float>(number)));
  };
  const BlockStore<Tensor> store({1, 2, 5, 6, 9}, build, device, Checkpoint(TensorMap{}));
  for (const Index number : {1, 2, 5, 6, 9, 2, 1, 9}) {
    const auto block = store.use(number);
    CHECK(to_values<Index>(*block).back() == number);
    while (std::same_as<D, cpu::Device> && number != 9 && device.memory_stats().in_use < 2 * bytes)
      std::this_thread::yield();
  }
  CHECK(device.memory_stats().in_use == 0);
  CHECK_FAILS(InvalidArgument, "no block 3", store.use(3));
  return device.memory_stats().peak_in_use / bytes;
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("an engine's own loop gives diffusers' clip, and may outlive the model") {
    const TensorMap expected = read_safetensors(fixture("h3_clips/expected.safetensors")).tensors;
    on_ranks(6, [&](const World& world) {
      const Denoiser denoiser = sampling_h3(world, "sp=3,pp=2")
                                    .denoiser(H3Request::from(keyframed_request()),
                                              keyframed_clip.size, H3Schedule::of(keyframed_clip));
      Tensors latents = denoiser.noise;
      for (Index step = 0; step < denoiser.steps(); ++step)
        latents = euler_step(world.device(), denoiser, latents, step);
      for (const auto& [name, got] : denoiser.gather(latents))
        CHECK(compare(got, expected.at("both." + name), {.of_largest = 1e-4}));
      CHECK_FAILS(InvalidArgument, "no step 2 among 2", denoiser.velocities(latents, 2));
    });
  }

  TEST_CASE("one rank's callback cancels a clip on all") {
    on_ranks(3, [](const World& world) {
      ClipOptions options = keyframed_clip;
      options.steps = 5;
      Index calls = 0;
      const auto on_step = [&](Index done, Index total) {
        CHECK(Shape{done, total} == Shape{++calls, 5});
        return world.rank() != 1 || done < 2;
      };
      CHECK(!denoise(world, sampling_h3(world, "ring=3").denoiser(keyframed_request(), options),
                     on_step));
      CHECK(calls == 2);
    });
  }

  TEST_CASE("a latent that is not finite on one rank stops all, and names the step") {
    on_ranks(3, [](const World& world) {
      const auto velocities = [&](const Tensors&, Index step) {
        return Tensors{filled({world.rank(), 2}, step == 2 && world.rank() == 1 ? INFINITY : 1)};
      };
      const Denoiser denoiser{
          {{"latents", flow_sigmas(4, 1)}}, {filled({world.rank(), 2}, 0)}, velocities, {}};
      CHECK_FAILS(Error, "latents is not finite after step 3 of 4", denoise(world, denoiser));
    });
  }

  TEST_CASE(
      "an offloaded model of any family gives the same bits, and holds no block between passes") {
    for (const char* name : {"h3_original", "llama_biased", "families/gemma3", "families/wan"}) {
      const bool is_h3 = std::string_view(name).starts_with("h3");
      const Checkpoint checkpoint(
          fixture(name), {.hints = is_h3 ? Metadata{{"qkv-order", "interleaved"}} : Metadata{}});
      const auto blueprint = read_model(WeightSource(checkpoint), families<World>());
      const TensorMap inputs = read_safetensors(fixture(name) / "case.safetensors").tensors;
      for (const char* shape : {"tp=1", "tp=2,pp=2"}) {
        on_ranks(MeshShape::parse(shape).ranks(), [&](const World& world) {
          INFO(name, " on ", shape);
          const Mesh mesh(world, MeshShape::parse(shape));
          const AnyModel resident = blueprint.build(mesh, {});
          const AnyModel offloaded = blueprint.build(mesh, {.offload = Offload::blocks});
          const TensorMap expected = resident.forward(inputs);
          for (int pass = 0; pass < 2; ++pass) {
            for (const auto& [output, got] : offloaded.forward(inputs))
              CHECK(same_bytes(got, expected.at(output)));
          }
          CHECK(offloaded.share(9).features == resident.share(9).features);
          for (const Parameter& parameter : offloaded.parameters()) {
            CHECK(parameter.name().find("blocks.") == std::string::npos);
            CHECK(parameter.name().find("layers.") == std::string::npos);
          }
        });
      }
    }
  }

  TEST_CASE("an offloaded model gives the resident model's loss, and refuses to be trained") {
    on_ranks(1, [](const World& world) {
      const Mesh mesh(world, Plan());
      const Checkpoint checkpoint(fixture("llama_tied"));
      const Decoder<World> model = Decoder(mesh, checkpoint, {.offload = Offload::blocks});
      const Tensor ids = from_values<Index>({1, 2, 3}, {1, 3});
      CHECK(model.loss({ids}, ids) == Decoder(mesh, checkpoint).loss({ids}, ids));
      CHECK_FAILS(InvalidArgument, "cannot be trained", model.backward({ids}, ids));
    });
  }
}

TEST_CASE("a store holds the block in use, and the next one if the device can prefetch") {
  CHECK(most_blocks_held(cpu::Device()) == 2);
  CHECK(most_blocks_held(DeviceWithoutPrefetch()) == 1);
}

TEST_CASE("a failure while fetching ahead reaches the block's user") {
  const auto build = [](Index number) {
    detail::require(number == 0, "block ", number, " is broken");
    return number;
  };
  const BlockStore<Index> store({0, 1}, build, cpu::Device(), Checkpoint(fixture("llama_tied")));
  CHECK(*store.use(0) == 0);
  CHECK_FAILS(InvalidArgument, "block 1 is broken", store.use(1));
}

}  // namespace tests
