#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

#include <sys/mman.h>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

// Declared weak, so that one build of the scheduler serves programs with and without a sanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, std::size_t);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, std::size_t*);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, std::size_t);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned);
[[gnu::weak]] void __tsan_destroy_fiber(void*);
[[gnu::weak]] void __tsan_switch_to_fiber(void*, unsigned);
[[gnu::weak]] void __tsan_acquire(void*);
[[gnu::weak]] void __tsan_release(void*);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace tpkit::simulator {

/// To ThreadSanitizer, what precedes a `release` happens before what follows an `acquire`.
struct Ordering {
  void release() {
    if (__tsan_release != nullptr) __tsan_release(this);
  }
  void acquire() {
    if (__tsan_acquire != nullptr) __tsan_acquire(this);
  }

  std::uint64_t address_only = 0;
};

#if defined(__x86_64__)

/// swapcontext asks the kernel for the signal mask, which makes it over ten times slower than this.
class Context {
 public:
  void prepare(std::byte* stack, std::size_t size, void (*entry)()) {
    auto* top = reinterpret_cast<void (**)()>(stack + size);
    *--top = nullptr;  // Where `entry` would return to.
    *--top = entry;
    stack_pointer_ = static_cast<void*>(top - 6);  // Below the registers that `swap` restores.
  }

  void switch_to(Context& other) { swap(&stack_pointer_, other.stack_pointer_); }

 private:
  [[gnu::naked, gnu::noinline]] static void swap(void** /*save*/, void* /*load*/) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp;"
        "pop %rax; jmp *%rax");
  }

  void* stack_pointer_ = nullptr;
};

#else

class Context {
 public:
  void prepare(std::byte* stack, std::size_t size, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack = {stack, 0, size};
    makecontext(&context_, entry, 0);
  }

  void switch_to(Context& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_{};
};

#endif

/// A stack of its own that runs only between `resume` and its next `suspend`. The sanitizers see a
/// thread, and a switch orders nothing in their eyes: only an `Ordering` does.
class Fiber {
 public:
  /// `entry` must call `arrive` first, and never return.
  explicit Fiber(void (*entry)())
      : stack_(static_cast<std::byte*>(mmap(nullptr, stack_size, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    if (stack_ == MAP_FAILED) throw std::bad_alloc();
    own_.prepare(stack_, stack_size, entry);
    if (__tsan_create_fiber != nullptr) own_thread_ = __tsan_create_fiber(0);
  }

  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  ~Fiber() {
    if (own_thread_ != nullptr) __tsan_destroy_fiber(own_thread_);
    if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(stack_, stack_size);
    munmap(stack_, stack_size);
  }

  void resume() {
    void* saved = nullptr;
    if (own_thread_ != nullptr) caller_thread_ = __tsan_get_current_fiber();
    announce(&saved, stack_, stack_size, own_thread_);
    caller_.switch_to(own_);
    if (__sanitizer_finish_switch_fiber != nullptr) {
      __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
    }
  }

  void suspend() {
    announce(&saved_, caller_stack_, caller_stack_size_, caller_thread_);
    own_.switch_to(caller_);
    arrive();
  }

  void arrive() {
    if (__sanitizer_finish_switch_fiber != nullptr) {
      __sanitizer_finish_switch_fiber(saved_, &caller_stack_, &caller_stack_size_);
    }
  }

 private:
  static constexpr std::size_t stack_size = std::size_t{256} << 10;

  static void announce(void** saved, const void* stack, std::size_t size, void* thread) {
    constexpr unsigned without_ordering = 1;
    if (__sanitizer_start_switch_fiber != nullptr)
      __sanitizer_start_switch_fiber(saved, stack, size);
    if (thread != nullptr) __tsan_switch_to_fiber(thread, without_ordering);
  }

  std::byte* stack_;
  Context own_;
  Context caller_;
  void* own_thread_ = nullptr;
  void* caller_thread_ = nullptr;
  void* saved_ = nullptr;
  const void* caller_stack_ = nullptr;
  std::size_t caller_stack_size_ = 0;
};

}  // namespace tpkit::simulator
