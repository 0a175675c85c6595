#include "scan/parallel.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <pthread.h>

#include <vector>

#include "torch_private/no_hook.h"

namespace halfwatch::detail {

void end_pool_at_forks() {
  using Pause = int (*)(int);
  constexpr int kSoftly = 1;  // omp_pause_soft
  // That of LibTorch's own OpenMP runtime.
  static const auto pause = reinterpret_cast<Pause>(
      dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), "omp_pause_resource_all"));
  [[maybe_unused]] static const bool registered =
      pause != nullptr && pthread_atfork([] { pause(kSoftly); }, nullptr, nullptr) == 0;
}

/// at::parallel_for is inline and would need this library to link the very OpenMP runtime that
/// LibTorch does. TensorIterator runs the same loop inside LibTorch, here over one byte per part.
void in_parallel(int64_t parts, c10::function_ref<void(int64_t, int64_t)> fn) {
  if (parts == 1 || at::get_num_threads() == 1) return fn(0, parts);
  end_pool_at_forks();
  const NoHookGuard no_hook;
  std::vector<char> places(parts);
  const at::Tensor indices = at::from_blob(places.data(), {parts}, at::kByte);
  at::TensorIterator iterator = at::TensorIteratorConfig().add_const_input(indices).build();
  iterator.for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
        const int64_t part = data[0] - places.data();
        fn(part, part + size);
      },
      /*grain_size=*/1);
}

}  // namespace halfwatch::detail
