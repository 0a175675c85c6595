#include "devices/cuda/emulator.h"

#include <ucontext.h>

#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

Index threadIdx;
Index blockIdx;
Index gridDim;

namespace emulator {
namespace {

enum class Stop : uint8_t { shuffle, barrier, exit };

/// For the compiler's own setjmp, which unlike swapcontext makes no system call.
using Registers = std::array<void*, 5>;

struct Fiber {
  Registers registers{};
  std::vector<char> stack = std::vector<char>(size_t{64} << 10);
  bool started = false;
  Stop stop = Stop::barrier;
  std::array<uint64_t, 2> offered{};  // for even and odd shuffles, since turns are not simultaneous
  unsigned shuffles = 0;
};

std::vector<Fiber> fibers;
Registers scheduler;
const std::function<void()>* current_kernel = nullptr;
const char* broken_rule = nullptr;

[[gnu::noinline]] void jump_to(Registers& registers) { __builtin_longjmp(registers.data(), 1); }

[[gnu::noinline]] void stop_at(Stop stop) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  if (__builtin_setjmp(fiber.registers.data()) == 0) jump_to(scheduler);
}

void fiber_main() {
  while (true) {
    fibers[threadIdx.x].shuffles = 0;
    (*current_kernel)();
    stop_at(Stop::exit);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  if (__builtin_setjmp(scheduler.data()) != 0) return;
  if (std::exchange(fiber.started, true)) jump_to(fiber.registers);
  start(fiber);
}

void run_block() {
  do {
    for (threadIdx.x = 0; threadIdx.x < fibers.size(); ++threadIdx.x) resume(fibers[threadIdx.x]);
    if (std::ranges::count(fibers, fibers[0].stop, &Fiber::stop) != std::ssize(fibers)) {
      violation("the threads of a block do not all reach the same shuffle or barrier");
    }
  } while (fibers[0].stop != Stop::exit && broken_rule == nullptr);
}

}  // namespace

void violation(const char* what) { broken_rule = what; }

void barrier() { stop_at(Stop::barrier); }

uint64_t shuffle_xor(uint64_t value, unsigned mask) {
  if (mask >= 32) violation("a shuffle across warps");
  const unsigned parity = fibers[threadIdx.x].shuffles++ % 2;
  fibers[threadIdx.x].offered[parity] = value;
  stop_at(Stop::shuffle);
  return fibers[threadIdx.x ^ (mask % 32)].offered[parity];
}

void launch(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  broken_rule = blocks == 0 ? "an empty grid" : nullptr;
  fibers.resize(threads);
  current_kernel = &kernel;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks && broken_rule == nullptr; ++blockIdx.x) run_block();
  if (broken_rule == nullptr) return;
  fibers.clear();  // they are in the middle of the kernel
  throw std::logic_error(broken_rule);
}

}  // namespace emulator
