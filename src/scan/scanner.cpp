#include "scan/scanner.h"

#include <fmt/format.h>

#include "scan/cpu.h"
#include "scan/cuda.h"
#include "scan/tensor.h"

namespace halfwatch {
namespace detail {
namespace {

Stats scan_now(const View& view) {
  return to_stats(scan_cpu(view), view.format, view.count, view.repeat);
}

}  // namespace

SlotPool& Scanner::pool_for(c10::Device device) {
  const int key = device.is_cpu() ? -1 : device.index();
  const auto found = pools_.find(key);
  if (found != pools_.end()) return found->second;
  auto slots = device.is_cpu() ? make_delaying_device(2, delay_) : cuda::acquire(device);
  return pools_.try_emplace(key, std::move(slots)).first->second;
}

void Scanner::submit(const at::Tensor& tensor, Ticket& ticket, std::optional<void*> stream) {
  const View view = view_of(tensor);
  const bool on_cpu = tensor.is_cpu();
  if (view.count == 0 || (on_cpu && delay_ == 0)) {
    ticket.stats = scan_now(view);
    return;
  }
  if (!on_cpu && !stream) stream = cuda::current_stream(tensor.device());
  SlotPool& pool = pool_for(tensor.device());
  ticket.number = pool.submit(view, stream.value_or(nullptr));
  ticket.pool = &pool;
}

Stats Scanner::scan(const at::Tensor& tensor, std::optional<void*> stream) {
  if (tensor.is_cpu()) return scan_now(view_of(tensor));
  if (!stream && cuda::capturing(tensor.device())) {
    throw Error("cannot read a tensor while its stream is capturing a CUDA graph");
  }
  Ticket ticket;
  submit(tensor, ticket, stream);
  ticket.redeem();
  return ticket.stats.value();
}

}  // namespace detail

Stats stats(const at::Tensor& tensor) {
  if (!tensor.defined()) throw Error("cannot take statistics of an undefined tensor");
  if (detail::is_exact(tensor)) detail::limits(tensor.scalar_type());
  const auto [values, why_not] = detail::readable(tensor);
  if (why_not != nullptr) throw Error(fmt::format("cannot take statistics of {}", why_not));
  return detail::Scanner().scan(values);
}

Stats stats(const Buffer& buffer) {
  return detail::Scanner().scan(detail::wrap(buffer), buffer.stream);
}

}  // namespace halfwatch
