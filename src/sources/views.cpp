#include "sources/views.h"

#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/resolve_neg_ops.h>
#include <ATen/ops/view_ops.h>
#include <halfwatch/detail/host.h>

#include "sources/hook.h"

namespace halfwatch::detail {
namespace {

/// These end in one of the ops that have a ViewKernel.
constexpr std::array kIndirectViews = std::to_array<const char*>(
    {"chunk", "expand", "narrow", "numpy_T", "permute", "select.int", "slice.Tensor",
     "split.Tensor", "split_with_sizes", "squeeze", "squeeze.dim", "squeeze.dims", "t",
     "transpose.int", "unbind.int", "unsqueeze"});

template <class Aten, class Signature = Aten::schema>
struct ViewKernel;

template <class Aten, class... Rest>
struct ViewKernel<Aten, at::Tensor(const at::Tensor&, Rest...)> {
  static at::Tensor call(c10::DispatchKeySet keys, const at::Tensor& self, Rest... rest) {
    at::Tensor view = Aten::redispatch(keys & kBelow, self, std::move(rest)...);
    tell_of_view(self, view);
    return view;
  }
};

/// tolist() and numpy() call it just before they read the memory.
at::Tensor resolve_neg_for_host(c10::DispatchKeySet keys, const at::Tensor& self) {
  at::Tensor resolved = at::_ops::resolve_neg::redispatch(keys & kBelow, self);
  taken_out(resolved);
  return resolved;
}

template <class... Aten>
void register_direct_views(torch::Library& aten) {
  (aten.impl(Aten::name, TORCH_FN(ViewKernel<Aten>::call)), ...);
}

}  // namespace

void tell_of_view(const at::Tensor& operand, const at::Tensor& view) {
  const Frame* frame = weakly_held(storage_of(view)) ? current_frame() : nullptr;
  if (frame == nullptr || !frame->listeners) return;
  for (const auto& listener : *frame->listeners) {
    if (listener->follows_tensors.load(std::memory_order_relaxed)) listener->viewed(operand, view);
  }
}

void register_views(torch::Library& aten) {
  namespace ops = at::_ops;
  for (const char* view : kIndirectViews) aten.impl(view, torch::CppFunction::makeFallthrough());
  register_direct_views<ops::alias, ops::as_strided, ops::detach, ops::view, ops::_unsafe_view,
                        ops::_reshape_alias>(aten);
  aten.impl("resolve_neg", TORCH_FN(resolve_neg_for_host));
}

}  // namespace halfwatch::detail
