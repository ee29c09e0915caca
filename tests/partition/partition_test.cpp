#include <numeric>

#include "tpkit/partition/plan.hpp"
#include "tpkit/partition/segments.hpp"

#include "support/support.hpp"

namespace tests {

using Lengths = std::vector<Index>;

TEST_SUITE("partition") {
  TEST_CASE("balanced ranges") {
    const Ranges ranges = balanced_ranges(56, 6);
    CHECK(range_lengths(ranges) == Lengths{10, 10, 9, 9, 9, 9});
    CHECK(ranges.front() == Range{0, 10});
    CHECK(ranges.back() == Range{47, 56});
    CHECK_FAILS(InvalidArgument, "non-empty", balanced_ranges(3, 4));
    CHECK(range_lengths(balanced_ranges(3, 4, EmptyShares::allow)) == Lengths{1, 1, 1, 0});
    CHECK(range_lengths(balanced_ranges(50257, 2)) == Lengths{25129, 25128});
    CHECK(balanced_ranges(std::numeric_limits<Index>::max(), 2)[1].start == Index{1} << 62);
    CHECK_FAILS(InvalidArgument, "cannot cut 5 into 0 parts", balanced_ranges(5, 0));
  }

  TEST_CASE("aligned ranges") {
    CHECK(range_lengths(aligned_balanced_ranges(224, 6, 32)) == Lengths{64, 32, 32, 32, 32, 32});
    CHECK(range_lengths(aligned_balanced_ranges(100, 2, 32)) == Lengths{64, 36});
    CHECK(range_lengths(aligned_balanced_ranges(40, 3, 32, EmptyShares::allow)) ==
          Lengths{32, 8, 0});
    CHECK_FAILS(InvalidArgument, "non-empty", aligned_balanced_ranges(64, 3, 32));
  }

  TEST_CASE("weighted ranges tile the whole, each within a unit of its quota") {
    CHECK(range_lengths(weighted_ranges(56, std::vector{2.0, 1.0, 1.0})) == Lengths{28, 14, 14});
    CHECK_FAILS(InvalidArgument, "got -1", weighted_ranges(5, std::vector{1.0, -1.0}));
    CHECK_FAILS(InvalidArgument, "must be positive", weighted_ranges(5, std::vector{0.0}));
    Random random(1);
    for (int trial = 0; trial < 500; ++trial) {
      const Index total = random.integer({0, Index{1} << random.integer({1, 50})});
      const Index unit = random.integer({1, 40});
      std::vector<double> weights{random.uniform()};
      while (random.uniform() < 0.8) weights.push_back(static_cast<double>(random.integer({0, 5})));
      const Ranges ranges = weighted_ranges(total, weights, unit);
      const double per_weight =
          static_cast<double>(total) / std::reduce(weights.begin(), weights.end());
      Index start = 0;
      for (std::size_t i = 0; i < ranges.size(); start = ranges[i++].stop) {
        CHECK(ranges[i].start == start);
        CHECK((start % unit == 0 || start == total));
        CHECK(std::abs(static_cast<double>(ranges[i].size()) - per_weight * weights[i]) <=
              (weights[i] > 0 ? 2 * unit : 0));
      }
      CHECK(start == total);
      CHECK(weighted_ranges(total, std::vector(weights.size(), 0.1), unit) ==
            aligned_balanced_ranges(total, std::ssize(weights), unit, EmptyShares::allow));
    }
  }

  TEST_CASE("segments") {
    const std::vector<Segment> segments{{0, 4, 1}, {4, 10, 2}, {10, 15, 3}};
    CHECK(localize_segments(segments, 3, 12) ==
          std::vector<Segment>{{0, 1, 1}, {1, 7, 2}, {7, 9, 3}});
    CHECK(localize_segments(segments, 4, 10) == std::vector<Segment>{{0, 6, 2}});
    CHECK(localize_segments(segments, 5, 5).empty());
    CHECK(segment_tags(localize_segments(segments, 2, 6), 4) == Lengths{1, 1, 2, 2});
    CHECK_FAILS(InvalidArgument, "row 15 of 16 is in no segment", segment_tags(segments, 16));
    CHECK_FAILS(InvalidArgument, "row 1 is in two",
                segment_tags(std::vector<Segment>{{0, 2, 0}, {1, 3, 0}}, 3));
  }

  TEST_CASE("each rank gets the KV heads that its heads read, and each KV head has one owner") {
    for (const auto& [heads, kv_heads] :
         {std::pair<Index, Index>{9, 3}, {56, 56}, {8, 1}, {32, 2}}) {
      for (std::size_t ranks = 1; ranks <= 12; ++ranks) {
        Index owned = 0;
        for (const HeadShare share :
             split_heads(all_heads(heads, kv_heads), std::vector(ranks, 1.0))) {
          Ranges needed;
          for (Index head = share.query.start; head < share.query.stop; ++head) {
            const Index kv = head / (heads / kv_heads);
            if (needed.empty() || needed[0].stop == kv) detail::append(needed, {kv, kv + 1});
          }
          CHECK((needed.empty() ? share.kv().empty() : share.kv() == needed[0]));
          CHECK(share.owned_kv().within(share.kv()));
          CHECK(share.owned_kv().start == std::exchange(owned, share.owned_kv().stop));
        }
        CHECK(owned == kv_heads);
      }
    }
    CHECK_FAILS(InvalidArgument, "9 query heads cannot be grouped over 2", all_heads(9, 2));
  }

  TEST_CASE("mesh shapes") {
    const MeshShape mesh = MeshShape::parse("sp=3, tp = 2");
    CHECK(mesh == MeshShape{{"tp", 2}, {"sp", 3}});
    CHECK(mesh.ranks() == 6);
    CHECK(mesh.size("ring") == 1);
    CHECK(mesh.coordinate(5, "tp") == 1);
    CHECK(mesh.coordinate(5, "sp") == 2);
    for (const char* text : {"", "tp", "tp=", "=2", "tp=2x", "tp=2,", "tp=99999999999"}) {
      CHECK_FAILS(InvalidArgument, "write it like", MeshShape::parse(text));
    }
    CHECK_FAILS(InvalidArgument, "at least 1, got 0", MeshShape::parse("tp=0"));
    CHECK_FAILS(InvalidArgument, "twice", MeshShape::parse("tp=2,tp=2"));
    CHECK_FAILS(InvalidArgument, "at most", MeshShape::parse("tp=65536,sp=65536"));
    CHECK(MeshShape::automatic(6, 56) == MeshShape{{"tp", 6}});
    CHECK(MeshShape::automatic(12, 9) == MeshShape{{"tp", 6}, {"ring", 2}});
  }

  TEST_CASE("a plan gives every token to one rank") {
    Random random(2);
    for (int trial = 0; trial < 200; ++trial) {
      const auto size = [&] { return static_cast<int>(random.integer({1, 4})); };
      const MeshShape mesh{{"tp", size()}, {"sp", size()}, {"ring", size()}};
      const Plan plan(mesh, to_values<double>(random.integers({mesh.ranks()}, {1, 4})));
      const Index total = random.integer({0, 70});
      std::vector<Index> seen;
      for (int rank = 0; rank < mesh.ranks(); ++rank) {
        for (const Index token :
             indices_of(plan.tokens(rank, total, static_cast<TokenOrder>(trial % 2)).own))
          seen.push_back(token);
      }
      std::ranges::sort(seen);
      CHECK(seen == indices_of(Ranges{{0, total}}));
    }
    CHECK_FAILS(InvalidArgument, "2 shares were given for 3 ranks", Plan({{"tp", 3}}, {1, 2}));
  }

  TEST_CASE("a rank or a portion that does not exist is refused") {
    const Layout layout = Layout({5}).split(0, balanced_ranges(5, 2));
    CHECK_FAILS(InvalidArgument, "no rank 2 among 2", layout.share(2, 0));
    CHECK_FAILS(InvalidArgument, "no rank -1 among 2", layout.local_shape(-1));
    CHECK_FAILS(InvalidArgument, "has no rank -1", Plan({{"dp", 2}}).rows(-1, 5));
    CHECK_FAILS(InvalidArgument, "no portion 3 among 3", all_heads(9, 3).portion(3, 3));
  }

  TEST_CASE("zigzag shares even out causal work") {
    const Plan plan({{"ring", 3}});
    std::vector<Index> work;
    for (int rank = 0; rank < 3; ++rank) {
      const std::vector<Index> tokens = indices_of(plan.tokens(rank, 1000, TokenOrder::zigzag).own);
      work.push_back(std::reduce(tokens.begin(), tokens.end()));
    }
    CHECK(std::ranges::max(work) * 100 <= std::ranges::min(work) * 102);
  }

  TEST_CASE("plans cut on 32 where the width allows, and never inside a quantised block") {
    const Plan plan({{"tp", 8}});
    CHECK(range_lengths(plan.features(1856, 16)) ==
          Lengths{256, 256, 224, 224, 224, 224, 224, 224});
    CHECK(range_lengths(aligned_balanced_ranges(1856, 8, 16)) ==
          Lengths{240, 240, 240, 240, 224, 224, 224, 224});
    CHECK(range_lengths(plan.features(96, 16)) == Lengths{16, 16, 16, 16, 16, 16, 0, 0});
    CHECK(range_lengths(plan.features(6)) == Lengths{1, 1, 1, 1, 1, 1, 0, 0});
    for (const HeadShare share : Plan({{"tp", 3}}).tp_heads(all_heads(7, 7), 24, 16))
      CHECK(share.query.start * 24 % 16 == 0);
  }
}

}  // namespace tests
