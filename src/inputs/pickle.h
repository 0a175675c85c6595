#pragma once

#include <string>
#include <string_view>

namespace halfwatch::inputs {

inline constexpr std::string_view kAttributesMark = "halfwatch.attributes";

/// A pickle from torch.save in the form that LibTorch's unpickler reads: each OrderedDict becomes a
/// dict, and one with attributes, as a state dict has, the tuple (dict, attributes,
/// kAttributesMark). Throws Error if it is damaged, or in another protocol.
std::string with_plain_dicts(std::string_view pickle);

}  // namespace halfwatch::inputs
