#pragma once

// The preloaded library uses this too, so it needs neither LibTorch nor libstdc++.

#include <torch/version.h>

#include <array>
#include <cstdint>
#include <cstdio>

namespace halfwatch::detail {

/// Empty if `loaded`, from aoti_torch_abi_version(), is the LibTorch that halfwatch was built for,
/// and else a message. 0 stands for a LibTorch from before that function.
inline std::array<char, 160> wrong_torch_version(uint64_t loaded) {
  std::array<char, 160> message{};
  if (loaded == TORCH_ABI_VERSION) return message;
  std::array<char, 16> version{"an older one"};
  const auto part = [&](unsigned shift) { return static_cast<unsigned>(loaded >> shift & 0xffU); };
  if (loaded != 0)
    std::snprintf(version.data(), version.size(), "%u.%u.%u", part(56), part(48), part(40));
  std::snprintf(message.data(), message.size(),
                "halfwatch was built for LibTorch " TORCH_VERSION
                " but %s is loaded: build halfwatch again against it",
                version.data());
  return message;
}

}  // namespace halfwatch::detail
