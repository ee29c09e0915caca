#pragma once

#include <algorithm>
#include <numeric>

#include "checks/harness.cuh"

namespace tpkit::checks {

/// The same strided view of a host tensor and of its copy on the device.
struct Mirrored {
  Tensor host_whole;
  Tensor device_whole;
  Tensor host;
  Tensor device;
};

/// Whole numbers below 8, so that every type holds them, in memory laid out at random.
inline Mirrored random_view(const cuda::Device& device, const Shape& shape, DType dtype,
                            std::mt19937& random) {
  const auto below = [&](Index limit) {
    return static_cast<Index>(random() % detail::to_size(limit));
  };
  const int last = shape.dims() - 1;
  const int swapped = below(4) == 0 ? static_cast<int>(below(shape.dims())) : last;
  Shape padded = shape;
  for (int dim = 0; dim <= last; ++dim)
    padded[dim] += below(2) * (dim == last && below(2) == 0 ? 16 : 1);
  const Shape stored = padded.with(swapped, padded[last]).with(last, padded[swapped]);
  Values values(detail::to_size(stored.count()));
  for (double& value : values) value = static_cast<double>(below(8));
  Mirrored both;
  both.host_whole = host_clone(from_values(values, stored), dtype);
  both.device_whole = exact_copy(device, both.host_whole);
  const auto view = [&](Tensor whole) {
    whole = whole.transpose(swapped, last);
    for (int dim = 0; dim <= last; ++dim)
      whole = whole.slice(dim, {padded[dim] - shape[dim], padded[dim]});
    return whole;
  };
  both.host = view(both.host_whole);
  both.device = view(both.device_whole);
  return both;
}

/// `count` transfers of random shapes, types and strides in one call of `run`. Whole allocations
/// are compared, so that a write beside a view shows. Every fifth destination is its first source.
template <class Run>
void expect_random_transfers(const cuda::Device& device, int count, Reduction reduction, Run run) {
  std::mt19937 random(static_cast<unsigned>(count));
  std::vector<Transfer> transfers;
  std::vector<Mirrored> destinations;
  for (int i = 0; i < count; ++i) {
    const auto dtype = static_cast<DType>(i % 2 == 0 ? i / 2 % 3 : i / 2 % 15);
    Shape shape;
    for (auto dims = random() % 6; dims > 0; --dims)
      shape.push_back(static_cast<Index>(1 + random() % 3));
    shape.push_back(static_cast<Index>(i % 11 == 10        ? 0
                                       : random() % 2 == 0 ? 16
                                                           : 1 + random() % 20));
    const Mirrored to = destinations.emplace_back(random_view(device, shape, dtype, random));
    Values expected(detail::to_size(shape.count()));
    transfers.push_back({to.device, {}});
    if (i % 5 == 4) {
      transfers.back().from.push_back(to.device);
      expected = to_values<double>(to.host);
    }
    for (auto sources = random() % 4; sources > 0; --sources) {
      const Mirrored from = random_view(device, shape, dtype, random);
      transfers.back().from.push_back(from.device);
      std::ranges::transform(
          expected, to_values<double>(from.host), expected.begin(),
          [&](double a, double b) { return reduction == Reduction::sum ? a + b : std::max(a, b); });
    }
    host_copy(to.host, from_values(expected, shape));
  }
  run(transfers, reduction);
  for (const Mirrored& to : destinations) {
    expect_close(values_of(device, to.device_whole), to_values<double>(to.host_whole), 0,
                 concat("a transfer to ", to.host.dtype(), ' ', to.host.shape(), " with strides ",
                        to.host.strides()));
  }
}

TPKIT_CHECK(transfer, random_shapes_strides_and_types) {
  const auto run = [&](const auto& transfers, Reduction reduction) {
    device.transfer(transfers, reduction);
  };
  expect_random_transfers(device, 12, Reduction::sum, run);
  expect_random_transfers(device, 60, Reduction::max, run);
  expect_random_transfers(device, 150, Reduction::sum, run);
}

/// Transfers past 2^31 units are cut into several jobs. A lower limit takes the same path.
TPKIT_CHECK(transfer, cut_into_jobs) {
  expect_random_transfers(device, 10, Reduction::sum,
                          [&](const auto& transfers, Reduction reduction) {
                            cuda::detail::TransferPlanner planner(cuda::detail::few_jobs, 13);
                            for (const Transfer& each : transfers) {
                              if (!each.to.empty()) planner.add(cuda::detail::Walk(each));
                            }
                            expect(planner.plans().size() > 1, "the limit cut nothing");
                            cuda::detail::run_plans(planner, reduction, device.stream());
                          });
}

TPKIT_CHECK(transfer, sums_in_f32_in_order_and_rounds_once) {
  for (const DType dtype : compute_types) {
    const Shape shape{9, 1024};
    Transfer sum{exact_empty(device, shape, dtype), {}};
    std::vector<float> expected(detail::to_size(shape.count()));
    for (unsigned rank = 0; rank < 7; ++rank) {
      const Tensor part = random_tensor(shape, dtype, rank);
      sum.from.push_back(exact_copy(device, part));
      std::ranges::transform(expected, to_values<float>(part), expected.begin(), std::plus{});
    }
    expect(cuda::detail::Walk(sum).unit_bytes == 16, "aligned sums must use 16-byte accesses");
    device.transfer({&sum, 1}, Reduction::sum);
    expect_close(values_of(device, sum.to),
                 to_values<double>(host_clone(from_values(expected), dtype)), 0,
                 concat("a sum of ", dtype));
  }
}

/// As gradients are accumulated: over several blocks, with 16-byte accesses and without.
TPKIT_CHECK(transfer, sums_in_place) {
  for (const DType dtype : compute_types) {
    for (const Range columns : {Range{0, 2048}, Range{1, 300}}) {
      const auto part = [&](unsigned seed) { return random_tensor({5, 2048}, dtype, seed); };
      const Tensor total = exact_copy(device, part(0)).slice(1, columns);
      std::vector<float> expected = to_values<float>(part(0).slice(1, columns));
      for (unsigned step = 1; step <= 2; ++step) {
        const Tensor term = part(step);
        const Transfer sum{total, {total, exact_copy(device, term).slice(1, columns)}};
        device.transfer({&sum, 1}, Reduction::sum);
        std::ranges::transform(expected, to_values<float>(term.slice(1, columns)), expected.begin(),
                               std::plus{});
        expected = to_values<float>(host_clone(from_values(expected), dtype));
      }
      expect_close(values_of(device, total), Values(expected.begin(), expected.end()), 0,
                   concat("a sum in place of ", dtype));
    }
  }
}

TPKIT_CHECK(transfer, nan_wins_a_maximum) {
  const auto on_device = [&](float a, float b) {
    return upload(device, from_values<float>({a, b}));
  };
  const Transfer largest{device.empty({2}), {on_device(NAN, 1), on_device(1, NAN)}};
  device.transfer({&largest, 1}, Reduction::max);
  for (const double value : values_of(device, largest.to)) expect(std::isnan(value), "got ", value);
}

TPKIT_CHECK(transfer, divides_by_multiplying) {
  constexpr std::uint32_t top = 0x7fffffff;
  for (const std::uint32_t by :
       {1U, 2U, 3U, 7U, 641U, 65535U, 65537U, top / 2 + 1, top / 2 + 2, top}) {
    for (const std::uint32_t number : {0U, by - 1, by, top / by * by - 1, top / by * by, top}) {
      expect(cuda::detail::Divisor(by).divide(number) == number / by, number, " / ", by);
    }
  }
}

/// Rows 2^31 elements apart. Only their ends are touched, so the simulator needs no such memory.
TPKIT_CHECK(transfer, offsets_past_32_bits) {
  constexpr Index far = (Index{1} << 31) + 64;
  const Tensor memory = exact_empty(device, {far + 512}, DType::bf16);
  const Tensor rows(memory.address(), DType::bf16, {1, 2, 2, 32}, {0, far, 32, 1}, Memory::device);
  const Tensor x = upload(device, random_tensor(rows.shape(), DType::bf16, 1));
  copy(device, rows, x);
  expect_close(values_of(device, rows), values_of(device, x), 0, "rows far apart");

  for (const float scale : {0.2F, -0.2F}) {  // One for each attention kernel.
    const auto attend = [&](const Tensor& qkv) {
      const Tensor out = device.empty(x.shape());
      device.attention({out, device.empty({1, 2, 2}), qkv, qkv, qkv, {}, scale, 1, 0});
      return values_of(device, out);
    };
    expect_close(attend(rows), attend(x), 0, "attention over rows far apart");
  }

  // The gradients' rows lie 2^32 bytes apart, in the same block as the inputs'.
  const Tensor statistics = zeros(device, {1, 2, 2});
  const auto differentiate = [&](const Tensor& qkv, const Tensor& gradients) {
    const Transfer clear{gradients, {}};
    device.transfer({&clear, 1}, Reduction::sum);
    device.attention_gradient({{{}, statistics, qkv, qkv, qkv, {}, 0.05F, 1, 0},
                               qkv,
                               statistics,
                               gradients.select(0, 0),
                               gradients.select(0, 1),
                               gradients.select(0, 2)});
    return values_of(device, gradients);
  };
  const Tensor far_gradients(memory.address() + 128, DType::f32, {3, 1, 2, 2, 32},
                             {64, 0, far / 2, 32, 1}, Memory::device);
  for (const Range used : {Range{0, 32}, Range{0, 20}}) {  // One for each kernel again.
    const Tensor near_gradients = device.empty(far_gradients.shape());
    expect_close(differentiate(rows.slice(3, used), far_gradients.slice(4, used)),
                 differentiate(x.slice(3, used), near_gradients.slice(4, used)), 0,
                 "attention's backward over rows far apart");
  }
}

}  // namespace tpkit::checks
