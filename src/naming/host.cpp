#include "naming/host.h"

#include <atomic>

namespace halfwatch::detail {
namespace {

std::atomic<const Host*> the_host{nullptr};

}  // namespace

void set_host(const Host* host) { the_host = host; }

const Host* host() { return the_host; }

at::Tensor local_part(const at::Tensor& tensor) {
  if (host() == nullptr || !tensor.key_set().has(c10::DispatchKey::Python)) return tensor;
  const at::Tensor part = host()->local_part(tensor);
  return part.defined() ? local_part(part) : tensor;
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
