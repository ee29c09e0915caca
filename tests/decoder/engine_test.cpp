#include <atomic>
#include <list>
#include <thread>

#include "decoder/small_decoders.hpp"

namespace tests {
namespace {

/// Collects the events of requests, and holds them to the replies that the requests get alone.
class ReplyLog {
 public:
  RequestId submit(Engine<World>& engine, GenerationRequest request) {
    Reply& reply = replies_.emplace_back(Reply{request});
    request.on_event = [&reply](const ReplyEvent& event) {
      CHECK(reply.finish == Finish::none);
      if (event.id >= 0) reply.ids.push_back(event.id);
      reply.finish = event.finish;
    };
    return engine.submit(std::move(request));
  }

  /// Returns the number of tokens in all the replies.
  Index check(const Decoder<World>& alone) const {
    Index tokens = 0;
    for (const auto& [request, ids, finish] : replies_) {
      std::vector<Index> want =
          to_values<Index>(generate(alone, {one_row(request.prompt)},
                                    {request.count.value_or(0), request.sampling, {request.stop}}));
      const bool stops = std::ranges::count(request.stop, want.back()) > 0;
      if (finish == Finish::cancelled) {
        want.resize(ids.size());
      } else {
        CHECK(finish == (stops ? Finish::stop : Finish::length));
      }
      CHECK(ids == want);
      tokens += std::ssize(ids);
    }
    return tokens;
  }

 private:
  struct Reply {
    GenerationRequest request;
    std::vector<Index> ids{};
    Finish finish = Finish::none;
  };
  std::list<Reply> replies_;
};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("staggered requests with one system prompt compute exactly the positions they need") {
    const Checkpoint weights = small_decoder(with_full_attention);
    on_meshes({"tp=2"}, [&](const Mesh<World>& mesh) {
      const auto [exact, one] = exact_and_alone(mesh);
      const Decoder model(exact, weights);
      Engine engine(model, {.chunk = 16, .tokens = 4096});
      Random random(1);
      const std::vector<Index> system = drawn_ids(random, 100);
      ReplyLog log;
      Index own_tokens = 0;
      RequestId unwanted{};
      for (Index step = 0; engine.step() || step < 20; ++step) {
        if (mesh.world().rank() != 0) continue;
        if (step == 15) engine.cancel(unwanted);
        if (step % 2 == 1 || step >= 16) continue;
        std::vector<Index> prompt = system;
        prompt.resize(system.size() + 3 + detail::to_size(step), step);  // No two go on alike.
        own_tokens += 3 + step;
        const RequestId id = log.submit(
            engine, {prompt, 20 + step, {.temperature = 1, .seed = detail::to_size(step)}});
        if (step == 2) unwanted = id;
      }
      if (mesh.world().rank() != 0) return;
      const Index replied = log.check(Decoder(one, weights));
      CHECK(replied < 8 * 27);
      // No reply's last token goes through the model.
      CHECK(engine.stats().computed == 100 + own_tokens + replied - 8);
      CHECK((engine.stats().reused == Index{7} * 100 && engine.stats().requests == 0));
    });
  }

  TEST_CASE("an engine that runs out of pages loses no request, and changes no reply") {
    std::uint64_t seed = 0;
    for (const char* family :
         {with_full_attention, with_a_window, with_some_windows, with_a_delta_net}) {
      const Checkpoint weights = small_decoder(family);
      for (const char* shape : {"tp=1", "tp=2,ring=2", "dp=2,pp=2"}) {
        ++seed;
        on_meshes({shape}, [&](const Mesh<World>& mesh) {
          const auto [exact, one] = exact_and_alone(mesh);
          const Decoder model(exact, weights, {.dtype = DType::bf16});
          Engine engine(model, {.chunk = 13, .tokens = 4 * page_tokens});
          Random random(seed);
          const std::vector<Index> common = drawn_ids(random, 120);
          ReplyLog log;
          for (Index step = 0; engine.step() || step < 60; ++step) {
            if (mesh.world().rank() != 0 || step >= 50 || random.uniform() < 0.6) continue;
            std::vector<Index> prompt(common.begin(), common.begin() + random.integer({1, 120}));
            for (const Index id : drawn_ids(random, random.integer({0, 20}))) prompt.push_back(id);
            const RequestId id =
                log.submit(engine, {prompt,
                                    random.integer({1, 100}),
                                    {.temperature = 2, .seed = detail::to_size(step)},
                                    drawn_ids(random, random.integer({0, 2}))});
            if (random.uniform() < 0.2)
              engine.cancel(RequestId{random.integer({0, static_cast<Index>(id) + 1})});
          }
          if (mesh.world().rank() != 0) return;
          log.check(Decoder(one, weights, {.dtype = DType::bf16}));
          CHECK((engine.stats().preempted > 0 && engine.stats().requests == 0));
        });
      }
    }
  }

  TEST_CASE("a ring whose members divide the pages serves a full cache") {
    const Checkpoint weights = small_decoder(with_full_attention);
    on_meshes({"ring=3"}, [&](const Mesh<World>& mesh) {
      const Decoder model(mesh, weights);
      Engine engine(model, {.tokens = 4 * page_tokens});
      ReplyLog log;
      Random random(3);
      const std::vector<Index> prompt = drawn_ids(random, 100);
      for (Index count = 7; count < 160 && mesh.world().rank() == 0; count += 30)
        log.submit(engine, {prompt, count});
      while (engine.step()) {
      }
      log.check(Decoder(Mesh<World>(mesh.alone(), Plan()), weights));
    });
  }
}

TEST_SUITE("model") {
  TEST_CASE("a request that is wrong or can never fit is refused at once") {
    const Checkpoint weights = small_decoder(with_full_attention);
    on_meshes({"tp=2"}, [&](const Mesh<World>& mesh) {
      const Decoder model(mesh, weights);
      CHECK_FAILS(InvalidArgument, "needs a budget", Engine(model, {}));
      Engine engine(model, {.tokens = 64});
      Index replied = 0;
      if (mesh.world().rank() == 0) {
        engine.submit({.prompt = {1, 2}, .on_event = [&](const ReplyEvent&) { ++replied; }});
        CHECK_FAILS(InvalidArgument, "2 tokens and a reply of 64 can never fit",
                    engine.submit({{1, 2}, 64}));
        CHECK_FAILS(InvalidArgument, "can never fit", engine.submit({std::vector<Index>(65)}));
        CHECK_FAILS(InvalidArgument, "at least one token", engine.submit({}));
        CHECK_FAILS(InvalidArgument, "cannot have -1", engine.submit({{-1}}));
        CHECK_FAILS(InvalidArgument, "top_p must be", engine.submit({{1}, 1, {.top_p = 2}}));
      } else {
        CHECK_FAILS(InvalidArgument, "only rank 0 takes requests", engine.submit({{1}}));
      }
      while (engine.step()) {
      }
      CHECK(replied == (mesh.world().rank() == 0 ? 63 : 0));
    });
  }

  TEST_CASE("a long prompt that starts late holds up no reply, and leaves a window's books right") {
    const Checkpoint weights = small_decoder(R"("mistral", "sliding_window": 64)");
    on_meshes({"tp=1"}, [&](const Mesh<World>& mesh) {
      const Decoder model(exact_and_alone(mesh).first, weights);
      Engine engine(model, {.chunk = 256, .tokens = 576});
      ReplyLog log;
      std::vector<Index> prompt(10, 1);
      log.submit(engine, {prompt, 8});
      prompt.resize(310, 2);
      log.submit(engine, {prompt, 8});  // It waits for the first one's prefix.
      Index replied = 0;
      engine.submit({std::vector<Index>(240, 3), 8, {}, {}, [&](const ReplyEvent&) { ++replied; }});
      for (Index steps = 1; engine.step(); ++steps) CHECK(replied == std::min<Index>(steps, 8));
      log.check(model);
    });
  }

  TEST_CASE("a recurrent model reuses a shared prompt and a chat's last turn, by saved states") {
    on_ranks(1, [](const World& world) {
      const Decoder model(exact_and_alone(Mesh(world, Plan())).first,
                          small_decoder(with_a_delta_net));
      Engine engine(model, {.tokens = 4096});
      ReplyLog log;
      const auto reused_by = [&](const std::vector<std::vector<Index>>& prompts) {
        const Index before = engine.stats().reused;
        for (const std::vector<Index>& prompt : prompts) log.submit(engine, {prompt, 5});
        while (engine.step()) {
        }
        return engine.stats().reused - before;
      };
      Random random(1);
      const std::vector<Index> text = drawn_ids(random, 200);
      const auto prompt = [&](Index length, Index rest, Index id) {
        std::vector<Index> ids(text.begin(), text.begin() + length);
        ids.resize(detail::to_size(length + rest),
                   (detail::at(text, length) + id) % small_vocabulary);
        return ids;
      };
      CHECK(reused_by({prompt(100, 30, 1), prompt(100, 20, 2), prompt(100, 9, 3)}) == 200);
      // The next turn words the last 4 tokens of this prompt differently.
      CHECK(reused_by({prompt(150, 4, 1)}) == 100);
      CHECK(reused_by({prompt(190, 4, 1)}) == 146);
      // No state was saved at 50 until a prompt parted there.
      CHECK(reused_by({prompt(50, 20, 1)}) == 0);
      CHECK(reused_by({prompt(50, 20, 2)}) == 50);
      log.check(model);
    });
  }

  TEST_CASE("a request whose logits are not finite ends alone") {
    const Checkpoint sound = small_decoder(with_a_window);
    TensorMap tensors = sound.tensors();
    Tensor& table = tensors.at("model.embed_tokens.weight");
    table = host_clone(table, DType::f32);
    table.select(0, 40).data<float>()[0] = NAN;
    on_meshes({"tp=2"}, [&](const Mesh<World>& mesh) {
      const auto [exact, one] = exact_and_alone(mesh);
      const Checkpoint weights(tensors, sound.config());
      const Decoder model(exact, weights);
      Engine engine(model, {.tokens = 1024});
      ReplyLog log;
      Finish finish = Finish::not_finite;
      if (mesh.world().rank() == 0) {
        log.submit(engine, {{1, 2, 3}, 4});
        finish = Finish::none;
        engine.submit(
            {{4, 40, 5}, 4, {}, {}, [&](const ReplyEvent& event) { finish = event.finish; }});
        log.submit(engine, {{4, 6}, 4});
      }
      while (engine.step()) {
      }
      CHECK(finish == Finish::not_finite);
      log.check(Decoder(one, weights));
    });
  }

  TEST_CASE("an engine runs until another thread closes it, and idles past the ranks' deadline") {
    const Checkpoint weights = small_decoder(with_a_window);
    const auto serve = [&](const World& world) {
      const Decoder model(Mesh(world, MeshShape{{"tp", 2}}), weights);
      Engine engine(model, {.chunk = 16, .tokens = 1024});
      std::atomic<Index> replied = 0;
      Finish finish = Finish::none;
      const auto client = [&] {
        std::this_thread::sleep_for(Seconds(2.5));
        engine.submit({.prompt = {1}, .on_event = [&](const ReplyEvent& event) {
                         finish = event.finish;
                         ++replied;
                       }});
        while (replied < 5) std::this_thread::yield();
        engine.close();
      };
      const std::jthread thread = world.rank() == 0 ? std::jthread(client) : std::jthread();
      engine.run();
      if (world.rank() != 0) return;
      CHECK(finish == Finish::cancelled);
      CHECK_FAILS(InvalidArgument, "the engine is closed", engine.submit({{1}}));
    };
    run_threads(std::vector{cpu::Device({.threads = 1}), cpu::Device({.threads = 1})}, serve,
                {.timeout = Seconds(2)});
  }
}

}  // namespace tests
