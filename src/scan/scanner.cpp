#include "scan/scanner.h"

#include <fmt/format.h>

#include "scan/backend.h"
#include "scan/cpu.h"
#include "scan/tensor.h"

namespace halfwatch {
namespace detail {
namespace {

Stats scan_now(const View& view) {
  return to_stats(scan_cpu(view), view.format, view.count, view.repeat);
}

}  // namespace

Scanner::Scanner(int delay) {
  if (delay > 0) delayed_.emplace(make_delaying_device(2, delay));
}

Scanner::Gpu& Scanner::pools_of(c10::Device gpu) {
  const auto found = gpus_.find(gpu.index());
  if (found != gpus_.end()) return found->second;
  return gpus_
      .try_emplace(gpu.index(), SlotPool(backend::acquire(gpu)), SlotPool(backend::acquire(gpu)))
      .first->second;
}

void Scanner::submit(const at::Tensor& tensor, Ticket& ticket, std::optional<void*> stream) {
  const View view = view_of(tensor);
  const bool on_cpu = tensor.is_cpu();
  if (view.count == 0 || (on_cpu && !delayed_)) {
    ticket.stats = scan_now(view);
    return;
  }
  SlotPool& pool = on_cpu ? *delayed_ : pools_of(tensor.device()).late;
  ticket.number =
      pool.submit(view, on_cpu ? Stream() : backend::stream_on(tensor.device(), stream));
  ticket.pool = &pool;
}

Stats Scanner::scan(const at::Tensor& tensor, std::optional<void*> stream) {
  const View view = view_of(tensor);
  if (tensor.is_cpu() || view.count == 0) return scan_now(view);
  if (backend::capturing(tensor.device(), stream))
    throw Error("cannot read a tensor while its stream is capturing a CUDA graph");
  SlotPool& pool = pools_of(tensor.device()).at_once;
  return pool.take(pool.submit(view, backend::stream_on(tensor.device(), stream)));
}

std::optional<Stats> Scanner::try_scan(const at::Tensor& tensor) {
  try {
    return scan(tensor);
  } catch (const std::exception&) {
    if (tensor.is_cpu()) throw;
    return std::nullopt;
  }
}

void Scanner::fence(c10::Device gpu, Ticket& ticket, std::optional<void*> stream) {
  View nothing{};
  set_contiguous(nothing, 0);
  SlotPool& pool = pools_of(gpu).late;
  ticket.number = pool.submit(nothing, backend::stream_on(gpu, stream));
  ticket.pool = &pool;
}

void Scanner::reading(Gpus::iterator next, c10::function_ref<void()> fn) {
  if (next == gpus_.end()) return fn();
  backend::on_stream({backend::kType, next->first}, next->second.at_once.device().own_stream(),
                     [&] { reading(std::next(next), fn); });
}

void Scanner::order_reads_after(c10::Device gpu, std::optional<void*> stream) {
  pools_of(gpu).at_once.device().join(backend::stream_on(gpu, stream).handle);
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
