// In place of cuda/launch.cu: the same kernels, on the kernel emulator.

#include "devices/cuda/emulator.h"
// The kernels need the emulator's definitions.
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "kernels.cuh"
#include "launch.h"
#include "machine.h"

namespace {
std::atomic<int64_t> scanned{0};
}

int64_t emulated::elements_scanned() { return scanned; }

namespace halfwatch::detail::cuda {

cudaError_t launch_scan(const View& view, Tally* slot, int multiprocessors, cudaStream_t stream) {
  scanned += view.count;
  // LibTorch's emulated kernels run at once, so what the stream will hold is what memory holds now.
  const size_t bytes = extent(view) * encoding(view.format).bytes;
  const size_t skew = reinterpret_cast<uintptr_t>(view.data) % sizeof(uint4);
  const auto memory = std::make_shared<std::vector<char>>(skew + bytes);
  View copy = view;
  copy.data = std::memcpy(memory->data() + skew, emulated::backing(view.data), bytes);
  return emulated::launch(
      __func__, stream, {{{view.data, bytes, false}, {slot, sizeof(Tally), true}}},
      [memory, copy, slot, multiprocessors] {
        dispatch(copy, static_cast<Tally*>(emulated::backing(slot)), 2 * multiprocessors,
                 [](auto kernel, unsigned blocks, auto... arguments) {
                   emulator::launch(blocks, kThreads, [&] { kernel(arguments...); });
                 });
      });
}

}  // namespace halfwatch::detail::cuda
