// Built without sanitizers: they are to watch the kernel's accesses, not the scheduler's.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.hpp"
#include "simt.hpp"

uint3 threadIdx;  // NOLINT(readability-identifier-naming)
uint3 blockIdx;   // NOLINT(readability-identifier-naming)

namespace tpkit::simulator {
namespace {

/// Accesses made on a kernel's behalf go through the C library, where sanitizers intercept them.
void* (*const volatile watched_copy)(void*, const void*, std::size_t) = std::memcpy;
void* (*const volatile watched_fill)(void*, int, std::size_t) = std::memset;

constexpr int poison = 0xff;  // NaN in every floating-point type.

void thread_main();

struct Thread {
  enum class State : std::uint8_t { running, at_instruction, at_barrier, finished };

  struct Copy {
    std::byte* to;
    const void* from;  ///< Null for zeros.
  };

  Fiber fiber{thread_main};
  State state = State::finished;
  Instruction instruction{};
  int line = 0;
  // Barriers alternate between two orderings: a thread may reach the next one before another has
  // left the last, and must not tell that thread what it did in between.
  unsigned block_barriers = 0;
  unsigned warp_barriers = 0;
  std::array<Copy, 64> copies{};
  std::size_t copy_count = 0;
};

struct WarpState {
  Warp registers;
  Ordering barriers[2];
};

class Scheduler {
 public:
  GridReport run(const Grid& grid) {
    grid_ = &grid;
    report_ = {};
    fault_ = nullptr;
    while (threads_.size() < grid.threads) threads_.push_back(std::make_unique<Thread>());
    for (const unsigned block : next_order(grid.blocks)) {
      blockIdx = {block, 0, 0};
      run_block();
      if (fault_ == nullptr) continue;
      report_.fault = std::string(fault_) + " (block " + std::to_string(block) + ')';
      threads_.clear();  // They are parked in the middle of the kernel.
      break;
    }
    return report_;
  }

  [[noreturn]] void be_thread() {
    self().fiber.arrive();
    while (true) {
      start_.acquire();
      grid_->kernel();
      if (self().copy_count > 0) fail("a thread ended with a cp.async in flight");
      finish_.release();
      park(Thread::State::finished, 0);
    }
  }

  Registers execute(Instruction instruction, const Registers& operands, int line) {
    WarpState& warp = warps_[threadIdx.x / warp_size];
    Registers& mine = warp.registers[threadIdx.x % warp_size];
    mine = operands;
    self().instruction = instruction;
    if (instruction == Instruction::sync_warp) {
      pass(warp.barriers[self().warp_barriers++ % 2], Thread::State::at_instruction, line);
      return {};
    }
    if (loads_matrices(instruction)) {
      std::uint32_t row[4];
      watched_copy(row, chunk_at(operands.r[0]), sizeof(row));
      for (std::size_t i = 0; i < 4; ++i) mine.r[4 + i] = row[i];
    }
    park(Thread::State::at_instruction, line);
    return mine;
  }

  void sync_block(int line) {
    pass(barriers_[self().block_barriers++ % 2], Thread::State::at_barrier, line);
  }

  /// Spoils the destination now and fills it at the wait: the earliest and the latest a GPU may.
  void copy_async(std::uint32_t to, const void* from, bool present) {
    Thread& thread = self();
    if (reinterpret_cast<std::uintptr_t>(from) % 16 != 0)
      fail("cp.async from a misaligned address");
    if (thread.copy_count == thread.copies.size()) fail("too many cp.async in flight");
    thread.copies[thread.copy_count++] = {chunk_at(to), present ? from : nullptr};
    watched_fill(chunk_at(to), poison, 16);
  }

  void wait_for_copies() {
    Thread& thread = self();
    for (std::size_t i = 0; i < thread.copy_count; ++i) {
      const auto [to, from] = thread.copies[i];
      from != nullptr ? watched_copy(to, from, 16) : watched_fill(to, 0, 16);
    }
    thread.copy_count = 0;
  }

  std::byte* shared_memory() const { return shared_; }

 private:
  static bool loads_matrices(Instruction instruction) {
    return instruction == Instruction::load_matrices ||
           instruction == Instruction::load_matrices_transposed;
  }

  Thread& self() { return *threads_[threadIdx.x]; }

  void park(Thread::State state, int line) {
    self().state = state;
    self().line = line;
    self().fiber.suspend();
  }

  void pass(Ordering& barrier, Thread::State state, int line) {
    barrier.release();
    park(state, line);
    barrier.acquire();
  }

  /// Called by a thread, which is never resumed.
  void fail(const char* fault) {
    fault_ = fault;
    finish_.release();
    park(Thread::State::finished, 0);
  }

  std::byte* chunk_at(std::uint32_t address) {
    const std::size_t offset = address - shared_address;
    if (offset % 16 != 0) fail("a shared-memory address is not a multiple of 16");
    if (offset + 16 > grid_->shared_bytes) fail("an address is outside shared memory");
    return shared_ + offset;
  }

  /// Forwards, backwards and shuffled in turn.
  std::vector<unsigned> next_order(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0U);
    if (++turn_ % 3 == 1) std::ranges::reverse(order);
    if (turn_ % 3 == 2) std::ranges::shuffle(order, random_);
    return order;
  }

  void run_block() {
    void* shared = nullptr;
    if (posix_memalign(&shared, 128, grid_->shared_bytes) != 0) throw std::bad_alloc();
    shared_ = static_cast<std::byte*>(watched_fill(shared, poison, grid_->shared_bytes));
    for (unsigned t = 0; t < grid_->threads; ++t) {
      threads_[t]->state = Thread::State::running;
      threads_[t]->block_barriers = threads_[t]->warp_barriers = 0;
    }
    const std::vector<unsigned> warps = next_order(grid_->threads / warp_size);
    start_.release();
    do {
      for (const unsigned warp : warps) run_warp(warp);
    } while (fault_ == nullptr && open_barrier());
    finish_.acquire();
    if (fault_ == nullptr)
      std::free(shared);  // Else parked threads still count as its users.
    else
      abandoned_.push_back(shared);
  }

  /// Runs one warp until it has finished or stands at a block barrier.
  void run_warp(unsigned warp) {
    const std::unique_ptr<Thread>* const lanes = &threads_[warp * warp_size];
    const unsigned flip = turn_ % 2 == 0 ? 0 : warp_size - 1;
    while (fault_ == nullptr && lanes[0]->state == Thread::State::running) {
      for (unsigned lane = 0; lane < warp_size && fault_ == nullptr; ++lane) {
        threadIdx = {warp * unsigned{warp_size} + (lane ^ flip), 0, 0};
        self().fiber.resume();
      }
      const Thread& first = *lanes[0];
      const bool together = std::all_of(lanes, lanes + warp_size, [&](const auto& lane) {
        return lane->state == first.state && lane->line == first.line &&
               (first.state != Thread::State::at_instruction ||
                lane->instruction == first.instruction);
      });
      if (fault_ == nullptr && !together)
        fault_ = "the lanes of a warp wait at different instructions";
      if (fault_ != nullptr || first.state != Thread::State::at_instruction) return;
      apply(first.instruction, warps_[warp].registers);
      for (unsigned lane = 0; lane < warp_size; ++lane) lanes[lane]->state = Thread::State::running;
    }
  }

  /// Lets the threads that wait at a block barrier go on. False if there are none.
  bool open_barrier() {
    const Thread* first = nullptr;
    for (unsigned t = 0; t < grid_->threads; ++t) {
      Thread& thread = *threads_[t];
      if (thread.state != Thread::State::at_barrier) continue;
      if (first == nullptr) first = &thread;
      if (thread.line != first->line) fault_ = "the warps of a block wait at different barriers";
      thread.state = Thread::State::running;
    }
    return first != nullptr;
  }

  void apply(Instruction instruction, Warp& warp) {
    if (loads_matrices(instruction)) count_bank_conflicts(warp);
    if (instruction == Instruction::mma_bf16 || instruction == Instruction::mma_f16)
      report_.used_tensor_cores = true;
    switch (instruction) {
      case Instruction::mma_bf16: return twin::mma<BFloat16>(warp);
      case Instruction::mma_f16: return twin::mma<Float16>(warp);
      case Instruction::load_matrices: return twin::load_matrices<false>(warp);
      case Instruction::load_matrices_transposed: return twin::load_matrices<true>(warp);
      case Instruction::shuffle_xor: return twin::shuffle_xor(warp);
      case Instruction::any_lane: return twin::any_lane(warp);
      case Instruction::sync_warp: return;
    }
  }

  /// The eight rows of a matrix are read in one cycle only if they cover all 128 bytes of banks.
  void count_bank_conflicts(const Warp& warp) {
    unsigned taken[4] = {};
    for (std::size_t lane = 0; lane < warp_size; ++lane) {
      const unsigned banks = 1U << (warp[lane].r[0] / 16 % 8);
      if ((taken[lane / 8] & banks) != 0) ++report_.bank_conflicts;
      taken[lane / 8] |= banks;
    }
  }

  const Grid* grid_ = nullptr;
  GridReport report_;
  const char* fault_ = nullptr;
  std::vector<std::unique_ptr<Thread>> threads_;
  std::array<WarpState, 32> warps_{};
  std::byte* shared_ = nullptr;
  std::vector<void*> abandoned_;
  Ordering start_;
  Ordering finish_;
  Ordering barriers_[2];
  unsigned turn_ = 0;
  std::minstd_rand random_;
};

Scheduler& scheduler = *new Scheduler;  // Never destroyed: streams may be drained during exit.

void thread_main() { scheduler.be_thread(); }

}  // namespace

GridReport run_grid(const Grid& grid) { return scheduler.run(grid); }

Registers execute(Instruction instruction, const Registers& operands, int line) {
  return scheduler.execute(instruction, operands, line);
}

void sync_block(int line) { scheduler.sync_block(line); }

void copy_async(std::uint32_t to, const void* from, bool present) {
  scheduler.copy_async(to, from, present);
}

void wait_for_copies() { scheduler.wait_for_copies(); }
void* shared_memory() { return scheduler.shared_memory(); }

}  // namespace tpkit::simulator
