#include "torch_private/distributed.h"

// Only virtual functions are called, so this also links against a LibTorch without c10d.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace halfwatch::detail {
namespace {

c10::intrusive_ptr<torch::CustomClassHolder> holder_of(c10::ArrayRef<c10::IValue> values,
                                                       std::string_view class_name) {
  for (const c10::IValue& value : values) {
    if (!value.isObject()) continue;
    const c10::ivalue::Object& object = value.toObjectRef();
    const auto& name = object.type()->name();
    if (name && name->name() == class_name && object.slots().size() == 1 &&
        object.getSlot(0).isCapsule()) {
      return object.getSlot(0).toCapsule();
    }
  }
  return {};
}

template <class T>
T& held_by(const c10::intrusive_ptr<torch::CustomClassHolder>& holder) {
  return *static_cast<T*>(holder.get());  // NOLINT(*-static-cast-downcast)
}

}  // namespace

Work work_in(c10::ArrayRef<c10::IValue> values) { return holder_of(values, "Work"); }

bool is_completed(const Work& work) { return held_by<c10d::Work>(work).isCompleted(); }

void synchronize(const Work& work) { held_by<c10d::Work>(work).synchronize(); }

std::optional<int> rank_in(c10::ArrayRef<c10::IValue> values) {
  const auto group = holder_of(values, "ProcessGroup");
  return group ? std::optional(held_by<c10d::ProcessGroup>(group).getRank()) : std::nullopt;
}

}  // namespace halfwatch::detail
