#include "core/torch_version.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <halfwatch/error.h>
#include <torch/version.h>

#include <filesystem>
#include <fstream>
#include <type_traits>

namespace halfwatch::detail {
namespace {

constexpr std::string_view kSlotName = "halfwatch";

// The kind was an enum up to some version, and is now the address of a name.
template <class Kind>
Kind own_slot() {
  if constexpr (std::is_enum_v<Kind>) {
    return static_cast<Kind>('h');
  } else {
    return Kind(&kSlotName);
  }
}

/// No function of LibTorch returns its version, but every distribution has it in a header beside
/// the library. Empty if the headers were not deployed.
std::string loaded_version() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&c10::ThreadLocalDebugInfo::get), &library) == 0) return {};
  const auto include = std::filesystem::path(library.dli_fname).parent_path() / "../include/torch";
  std::ifstream header(include / "headeronly/version.h");
  if (!header) header.open(include / "csrc/api/include/torch/version.h");
  std::string version;
  for (std::string word; header >> word;) {
    if (word != "#define" || !(header >> word)) continue;
    if (word == "TORCH_VERSION_MAJOR" && header >> word) version = word;
    if ((word == "TORCH_VERSION_MINOR" || word == "TORCH_VERSION_PATCH") && header >> word) {
      version += "." + word;
    }
  }
  return version;
}

}  // namespace

c10::DebugInfoKind debug_info_slot() { return own_slot<c10::DebugInfoKind>(); }

void check_torch_version() {
  const std::string built =
      fmt::format("{}.{}.{}", TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR, TORCH_VERSION_PATCH);
  const std::string loaded = loaded_version();
  if (loaded.empty() || loaded == built) return;
  throw Error(fmt::format(
      "halfwatch was built for LibTorch {} but {} is loaded: build halfwatch again against it",
      built, loaded));
}

}  // namespace halfwatch::detail
