#include "inputs/dtypes.h"

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <halfwatch/error.h>

#include <algorithm>
#include <array>
#include <unordered_set>

#include "core/format.h"

namespace halfwatch::inputs {
namespace {

using Name = std::pair<std::string_view, at::ScalarType>;

/// A dtype's first name is the one that reports use.
#define HALFWATCH_NAME(format, name, scalar_type, ...) {name, at::ScalarType::scalar_type},
constexpr auto kNames =
    std::to_array<Name>({HALFWATCH_DTYPES(HALFWATCH_NAME)  // then other spellings
                         {"float16", at::kHalf},
                         {"half", at::kHalf},
                         {"bfloat16", at::kBFloat16},
                         {"float32", at::kFloat},
                         {"float", at::kFloat},
                         {"float64", at::kDouble},
                         {"int64", at::kLong},
                         {"long", at::kLong},
                         {"int32", at::kInt},
                         {"uint8", at::kByte},
                         {"bool", at::kBool}});
#undef HALFWATCH_NAME

}  // namespace

at::ScalarType dtype_named(const std::string& name) {
  const auto* found = std::ranges::find(kNames, name, &Name::first);
  if (found != kNames.end()) return found->second;
  throw Error(fmt::format(
      "'{}' is not a dtype: use fp16, bf16, fp32, fp64, fp8_e4m3fn, fp8_e5m2, int64, int32 or bool",
      name));
}

std::string name_of(at::ScalarType dtype) {
  return std::string(std::ranges::find(kNames, dtype, &Name::second)->first);
}

void for_each_tensor_once(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> fn) {
  std::vector<c10::IValue> pending{value};
  std::unordered_set<const void*> seen;
  const auto add = [&](const auto& items) {
    pending.insert(pending.end(), items.begin(), items.end());
  };
  while (!pending.empty()) {
    const c10::IValue next = std::move(pending.back());
    pending.pop_back();
    if (!next.isPtrType() || !seen.insert(next.internalToPointer()).second) continue;
    if (next.isTensor()) {
      fn(next.toTensor());
    } else if (next.isList()) {
      add(next.toListRef());
    } else if (next.isTuple()) {
      add(next.toTupleRef().elements());
    } else if (next.isObject()) {
      add(next.toObjectRef().slots());
    } else if (next.isGenericDict()) {
      for (const auto& item : next.toGenericDict()) pending.push_back(item.value());
    }
  }
}

void move_to(const c10::IValue& value, at::Device device) {
  for_each_tensor_once(value, [&](const at::Tensor& tensor) {
    if (tensor.device() != device) tensor.set_data(tensor.detach().to(device));
  });
}

}  // namespace halfwatch::inputs
