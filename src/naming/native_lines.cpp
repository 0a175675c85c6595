#include "naming/native_lines.h"

#include <backtrace.h>
#include <c10/util/Type.h>
#include <fmt/format.h>
#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "core/fork_safe.h"
#include "core/name.h"

namespace halfwatch::detail {
namespace {

/// A loaded executable or shared library.
struct Binary {
  std::string path;  // empty for the executable
  uintptr_t base = 0;
  auto operator<=>(const Binary&) const = default;
};

/// The one binary that libbacktrace gets to see.
thread_local const Binary* being_read = nullptr;

/// Not dladdr, which waits for as long as another thread runs a library's constructors.
std::optional<Binary> binary_at(uintptr_t address) {
  std::pair<uintptr_t, std::optional<Binary>> search{address, std::nullopt};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* data) {
        auto& [wanted, found] = *static_cast<decltype(search)*>(data);
        for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
          if (segment.p_type == PT_LOAD &&
              wanted - info->dlpi_addr - segment.p_vaddr < segment.p_memsz)
            found = Binary{info->dlpi_name, info->dlpi_addr};
        }
        return found ? 1 : 0;
      },
      &search);
  return search.second;
}

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view one) { return text.starts_with(one); });
}

bool is_users(const Binary& binary) {
  static const auto own = binary_at(reinterpret_cast<uintptr_t>(&binary_at));
  return binary != own &&
         !starts_with_any(std::filesystem::path(binary.path).filename().string(),
                          {"libtorch.", "libtorch_cpu.", "libtorch_cuda", "libtorch_python.",
                           "libc10", "libhalfwatch_preload.", "libc.", "libpthread.", "libstdc++.",
                           "libgomp", "libgtest", "libasan.", "libtsan.", "ld-linux"});
}

bool is_library_header(std::string_view file) {
  return contains_any(file, {"/ATen/", "/c10/", "/torch/csrc/", "/torch/headeronly/",
                             "/include/c++/", "/include/halfwatch/", "/gtest/", "/googletest/"});
}

/// Whether a mangled name is in one of these namespaces, which are mangled too.
bool in_namespace(std::string_view symbol, std::initializer_list<std::string_view> namespaces) {
  if (!symbol.starts_with("_Z")) return false;
  symbol.remove_prefix(std::min(symbol.find_first_not_of("_ZNKRO"), symbol.size()));
  return starts_with_any(symbol, namespaces);
}

/// What is at one address.
struct Code {
  std::vector<std::string> lines;  // the user's, innermost first
  bool has_debug_info = false;
  std::string symbol;
};

class DebugInfo {
 public:
  explicit DebugInfo(Binary binary)
      : binary_(std::move(binary)),
        // /proc/self/exe is gone once the main thread has left through pthread_exit.
        file_(binary_.path.empty() ? "/proc/thread-self/exe" : binary_.path),
        state_(backtrace_create_state(file_.c_str(), /*threaded=*/0, ignore, nullptr)) {}

  const Code& at(uintptr_t address) {
    const auto [entry, added] = known_.try_emplace(address);
    if (!added || state_ == nullptr) return entry->second;
    being_read = &binary_;
    backtrace_pcinfo(state_, address, add_line, ignore, &entry->second);
    backtrace_syminfo(state_, address, set_symbol, ignore, &entry->second);
    being_read = nullptr;
    return entry->second;
  }

  /// In the form that addr2line takes.
  [[nodiscard]] std::string offset_of(uintptr_t address) const {
    std::error_code gone;
    const std::string path = std::filesystem::canonical(file_, gone);
    return fmt::format("{}+{:#x}", gone ? file_ : path, address - binary_.base);
  }

 private:
  static void ignore(void* /*data*/, const char* /*message*/, int /*error*/) {}

  static int add_line(void* data, uintptr_t /*address*/, const char* file, int line,
                      const char* /*function*/) {
    Code& code = *static_cast<Code*>(data);
    if (file == nullptr || line <= 0) return 0;
    code.has_debug_info = true;
    if (!is_library_header(file)) code.lines.push_back(fmt::format("{}:{}", file, line));
    return 0;
  }

  static void set_symbol(void* data, uintptr_t /*address*/, const char* symbol, uintptr_t /*start*/,
                         uintptr_t /*size*/) {
    if (symbol != nullptr) static_cast<Code*>(data)->symbol = symbol;
  }

  Binary binary_;
  std::string file_;
  backtrace_state* state_;  // libbacktrace cannot free it
  std::map<uintptr_t, Code> known_;
};

/// Whether a function with none of the user's lines is the user's all the same.
bool worth_naming(const Code& code, bool innermost) {
  if (code.symbol == "_start" || in_namespace(code.symbol, {"2at", "3c10", "5torch", "7testing"}))
    return false;
  // A lambda is often inlined into the template that calls it.
  return !in_namespace(code.symbol, {"St", "9halfwatch"}) || (innermost && !code.has_debug_info);
}

std::string function_name(const std::string& symbol) {
  // The suffix of a function's clone, as in ".isra.0", is no part of its name.
  return c10::demangle(symbol.substr(0, symbol.find('.')).c_str());
}

}  // namespace

std::vector<NativeLine> native_lines(const ReturnAddresses& stack, size_t most) {
  static auto* const binaries = new std::map<Binary, DebugInfo>;
  const std::scoped_lock lock(fork_safe_mutex<DebugInfo>());
  std::vector<NativeLine> lines;
  for (size_t i = 0; i < stack.size() && lines.size() < most; ++i) {
    const uintptr_t call = stack[i] - 1;  // what follows it may be on the next line
    const std::optional<Binary> binary = binary_at(call);
    if (!binary || !is_users(*binary)) continue;
    DebugInfo& info = binaries->try_emplace(*binary, *binary).first->second;
    const Code& code = info.at(call);
    for (const std::string& line : code.lines) lines.push_back({line, true});
    if (!code.lines.empty() || !worth_naming(code, lines.empty())) continue;
    lines.push_back({code.symbol.empty()
                         ? info.offset_of(call)
                         : fmt::format("{} ({})", function_name(code.symbol), info.offset_of(call)),
                     false});
  }
  lines.resize(std::min(lines.size(), most));
  return lines;
}

}  // namespace halfwatch::detail

// libbacktrace reads every library that is loaded when it starts, which for LibTorch's takes half a
// second, and none that is loaded later. The linker's --wrap sends its search here, where each
// binary passes for a whole program.
// NOLINTBEGIN(bugprone-reserved-identifier)
using PhdrCallback = int (*)(dl_phdr_info*, size_t, void*);
extern "C" int __real_dl_iterate_phdr(PhdrCallback callback, void* data);
extern "C" int __wrap_dl_iterate_phdr(PhdrCallback callback, void* data) {
  using halfwatch::detail::being_read;
  if (being_read == nullptr) {
    // A child that is forked in the middle of the search would find the loader's lock taken.
    const std::scoped_lock lock(halfwatch::detail::fork_safe_mutex<dl_phdr_info>());
    return __real_dl_iterate_phdr(callback, data);
  }
  dl_phdr_info program{};
  program.dlpi_addr = being_read->base;
  program.dlpi_name = "";
  return callback(&program, sizeof program, data);
}
// NOLINTEND(bugprone-reserved-identifier)
