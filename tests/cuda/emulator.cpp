#include "cuda/emulator.h"

#include <ucontext.h>

#include <array>
#include <stdexcept>
#include <vector>

Index threadIdx;
Index blockIdx;
Index gridDim;

namespace emulator {
namespace {

enum class Stop : uint8_t { shuffle, barrier, exit };

struct Fiber {
  ucontext_t context{};
  std::vector<char> stack = std::vector<char>(size_t{64} << 10);
  Stop stop = Stop::barrier;
  std::array<uint64_t, 2> offered{};  // for even and odd shuffles, since turns are not simultaneous
  unsigned shuffles = 0;
};

std::vector<Fiber> fibers;
ucontext_t scheduler;
const std::function<void()>* current_kernel = nullptr;
const char* broken_rule = nullptr;

void stop_at(Stop stop) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = stop;
  swapcontext(&fiber.context, &scheduler);
}

void fiber_main() {
  (*current_kernel)();
  stop_at(Stop::exit);
}

void run_block() {
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    fiber.shuffles = 0;
    makecontext(&fiber.context, fiber_main, 0);
  }
  do {
    for (threadIdx.x = 0; threadIdx.x < fibers.size(); ++threadIdx.x)
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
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
  if (broken_rule != nullptr) throw std::logic_error(broken_rule);
}

}  // namespace emulator
