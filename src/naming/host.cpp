#include "naming/host.h"

#include <fmt/format.h>
#include <halfwatch/detail/host.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <atomic>

#include "naming/frame.h"

namespace halfwatch::detail {
namespace {

std::atomic<decltype(Host::source)> host_source{nullptr};
std::atomic<decltype(Host::unlocked)> host_unlocked{nullptr};

bool in_torch_itself(const std::string& file) {
  return file.find("/torch/nn/") != std::string::npos || file.ends_with("/torch/_tensor.py") ||
         file.ends_with("/torch/functional.py");
}

std::string torchscript_source() {
  std::string fallback;
  for (const torch::jit::StackEntry& entry : torch::jit::currentCallstack()) {
    // A loaded model's ranges are in its serialised code, which points on to the Python source.
    const auto original = entry.range.findSourceRangeThatGenerated();
    const auto place = (original ? *original : entry.range).file_line_col();
    if (!place) continue;
    std::string source = fmt::format("{}:{}", std::get<0>(*place), std::get<1>(*place));
    if (!in_torch_itself(std::get<0>(*place))) return source;
    if (fallback.empty()) fallback = std::move(source);
  }
  return fallback;
}

}  // namespace

void set_host(Host host) {
  host_source = host.source;
  host_unlocked = host.unlocked;
}

std::string locate(const Frame& frame) {
  std::string source = torchscript_source();
  if (!source.empty()) return source;
  if (const auto from_host = host_source.load()) return from_host();
  if (frame.where.line() == 0) return {};
  return fmt::format("{}:{}", frame.where.file_name(), frame.where.line());
}

std::unique_lock<std::mutex> lock_politely(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  if (const auto unlocked = host_unlocked.load()) {
    unlocked([&] { lock.lock(); });
  } else {
    lock.lock();
  }
  return lock;
}

}  // namespace halfwatch::detail
