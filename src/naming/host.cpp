#include "naming/host.h"

#include <atomic>

#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

std::atomic<const Host*> the_host{nullptr};

}  // namespace

void set_host(const Host* host) { the_host = host; }

const Host* host() { return the_host; }

Tensors plain_parts(const at::Tensor& tensor) {
  if (host() == nullptr || !is_wrapper(tensor)) return {tensor};
  Tensors parts;
  for (const at::Tensor& inner : host()->inner_tensors(tensor)) {
    for (at::Tensor& part : plain_parts(inner)) parts.push_back(std::move(part));
  }
  return parts.empty() ? Tensors{tensor} : parts;
}

std::unique_lock<std::mutex> lock_politely(std::mutex& mutex) {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (lock) return lock;
  if (host() != nullptr) {
    host()->unlocked([&] { lock.lock(); });
  } else {
    lock.lock();
  }
  return lock;
}

}  // namespace halfwatch::detail
