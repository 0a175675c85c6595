// A safetensors file: a header's length in 8 bytes, that header in JSON, and the tensors' bytes.

#include <fmt/format.h>

#include <array>

#include "core/json_reader.h"
#include "inputs/arrays.h"
#include "inputs/bytes.h"

namespace halfwatch::inputs {
namespace {

using Dtype = std::pair<std::string_view, at::ScalarType>;
constexpr auto kSafetensorsDtypes = std::to_array<Dtype>({{"BOOL", at::kBool},
                                                          {"I8", at::kChar},
                                                          {"I16", at::kShort},
                                                          {"I32", at::kInt},
                                                          {"I64", at::kLong},
                                                          {"U8", at::kByte},
                                                          {"U16", at::kUInt16},
                                                          {"U32", at::kUInt32},
                                                          {"U64", at::kUInt64},
                                                          {"F8_E4M3", at::kFloat8_e4m3fn},
                                                          {"F8_E5M2", at::kFloat8_e5m2},
                                                          {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                                          {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                                          {"F8_E8M0", at::kFloat8_e8m0fnu},
                                                          {"F16", at::kHalf},
                                                          {"BF16", at::kBFloat16},
                                                          {"F32", at::kFloat},
                                                          {"F64", at::kDouble},
                                                          {"C64", at::kComplexFloat}});

std::vector<int64_t> sizes_in(const detail::Parsed& entry, const char* key) {
  const detail::Parsed& list = detail::member(entry, key);
  if (!list.is_array() || !std::ranges::all_of(list, &detail::Parsed::is_number_unsigned))
    throw Error(fmt::format("'{}' is not a list of sizes", key));
  return list.get<std::vector<int64_t>>();
}

/// `room` is the data that no tensor has taken, so that none is copied twice.
at::Tensor tensor_in(std::string_view data, const detail::Parsed& entry, int64_t& room) {
  const auto name = detail::field<std::string>(entry, "dtype");
  const auto* dtype = std::ranges::find(kSafetensorsDtypes, name, &Dtype::first);
  if (dtype == kSafetensorsDtypes.end())
    throw Error(fmt::format("the dtype {} is not supported", name));
  const std::vector<int64_t> shape = sizes_in(entry, "shape");
  const std::vector<int64_t> offsets = sizes_in(entry, "data_offsets");
  const int64_t size = bytes_of(shape, static_cast<int64_t>(c10::elementSize(dtype->second)));
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
      offsets[1] - offsets[0] != size)
    throw Error("its data_offsets do not fit its shape and dtype");
  if (offsets[1] > std::ssize(data)) throw Error("the file is truncated; copy it again");
  room -= size;
  if (room < 0) throw Error("its data overlaps another tensor's");
  return tensor_of(data.substr(offsets[0], size), shape, dtype->second);
}

}  // namespace

NamedTensors parse_safetensors(std::string_view bytes) {
  const uint64_t size = little_endian(bytes.substr(0, sizeof size));
  if (bytes.size() < sizeof size || size > bytes.size() - sizeof size)
    throw Error("it is truncated; copy it again");
  const std::string_view data = bytes.substr(sizeof size + size);
  int64_t room = std::ssize(data);
  NamedTensors tensors;
  const auto read = [&](const detail::Parsed& header) {
    if (!header.is_object()) throw Error("its header is not a JSON object");
    for (const auto& item : header.items()) {
      if (item.key() == "__metadata__") continue;
      try {
        tensors.emplace_back(item.key(), tensor_in(data, item.value(), room));
      } catch (const Error& error) {
        throw Error(fmt::format("tensor '{}': {}", item.key(), error.what()));
      }
    }
  };
  detail::read_json(bytes.substr(sizeof size, size), "its safetensors header is damaged", read);
  return tensors;
}

}  // namespace halfwatch::inputs
