// A watch follows its work into the threads that it starts. Every std::thread, std::jthread and
// std::async starts by one function of libstdc++, and a program that links halfwatch finds this one
// first. To stand in for pthread_create would catch OpenMP's workers too, whose ops are a kernel's
// own, and would run code on a thread before a sanitizer has set it up.

#include <dlfcn.h>
#include <halfwatch/detail/host.h>

#include <thread>

#include "core/name.h"
#include "naming/host.h"

#ifdef __GLIBCXX__

namespace halfwatch::detail {
namespace {

/// Its pools give each task the state of the thread that made the task.
bool is_in_libtorch(const void* code) {
  Dl_info info{};
  return dladdr(code, &info) != 0 && contains_any(info.dli_fname, {"/libtorch", "/libc10"});
}

void* libstdcxx_thread_start() {
  return dlsym(
      dlopen("libstdc++.so.6", RTLD_LAZY),
      "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE");
}

}  // namespace
}  // namespace halfwatch::detail

// NOLINTNEXTLINE(*-reserved-identifier,*-inconsistent-declaration-parameter-name)
HALFWATCH_API void std::thread::_M_start_thread(_State_ptr state, void (*depend)()) {
  namespace detail = halfwatch::detail;
  struct Followed final : _State {
    Followed(_State_ptr work, std::shared_ptr<detail::Frame> from)
        : work(std::move(work)), from(std::move(from)) {}

    void _M_run() override {
      const std::shared_ptr<detail::Frame> frame = detail::take_over(*from);
      work->_M_run();
      detail::leave(frame);
    }

    _State_ptr work;
    std::shared_ptr<detail::Frame> from;
  };
  static const auto start =
      reinterpret_cast<void (*)(thread*, _State_ptr, void (*)())>(detail::libstdcxx_thread_start());
  auto from = detail::host() == nullptr ? detail::hand_over() : nullptr;
  if (from && !detail::is_in_libtorch(__builtin_return_address(0)))
    state = std::make_unique<Followed>(std::move(state), std::move(from));
  start(this, std::move(state), depend);
}

#endif
