#include "watch/packages.h"

#include <c10/core/GradMode.h>
#include <dlfcn.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/detail/probe.h>
#include <link.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <span>
#include <string>

#include "core/fork_safe.h"
#include "naming/native_lines.h"
#include "naming/return_addresses.h"
#include "watch/imports.h"

namespace halfwatch::detail {
namespace {

uint64_t loader_generation() {
  uint64_t generation = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* out) {
        *static_cast<uint64_t*>(out) = info->dlpi_adds + info->dlpi_subs;
        return 1;
      },
      &generation);
  return generation;
}

struct Segment {
  std::string library;
  dl_phdr_info info;
  uintptr_t begin;
  uintptr_t end;
};

/// Python and `halfwatch exec` load this library privately, where no package's weak symbol finds
/// it.
void publish_probe() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&publish_probe), &self) != 0)
    dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
}

/// Returns whether the package has probes.
bool connect_probes(void* package) {
  using Probe = decltype(&halfwatch_probe);
  auto* const slot = static_cast<Probe*>(dlsym(package, "halfwatch_probe_slot"));
  if (slot != nullptr) std::atomic_ref(*slot).store(halfwatch_probe, std::memory_order_relaxed);
  return slot != nullptr;
}

/// Stands in for the function of LibTorch's with which a package begins each run.
bool announce_package() {
  if (hook_active()) declare_unobserved(kPackage, kInsidePackage);
  return c10::GradMode::is_enabled();
}

Packages::Found find_packages(uint64_t generation) {
  std::vector<Segment> loaded;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* out) {
        for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
          if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
          const uintptr_t begin = info->dlpi_addr + segment.p_vaddr;
          static_cast<std::vector<Segment>*>(out)->push_back(
              {info->dlpi_name, *info, begin, begin + segment.p_memsz});
        }
        return 0;
      },
      &loaded);
  Packages::Found found;
  for (const Segment& code : loaded) {
    void* library = dlopen(code.library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const auto entry = reinterpret_cast<uintptr_t>(dlsym(library, "AOTInductorModelContainerRun"));
    if (entry >= code.begin && entry < code.end) {
      found.all.emplace_back(code.begin, code.end);
      if (!connect_probes(library)) {
        found.without_probes.push_back(found.all.back());
        const Redirected outcome = redirect_import(code.info, "aoti_torch_grad_mode_is_enabled",
                                                   reinterpret_cast<void*>(&announce_package));
        if (outcome == Redirected::now) found.newest = generation;
        found.mute |= outcome == Redirected::never;
      }
    }
    dlclose(library);
  }
  dlerror();  // NOLINT(concurrency-mt-unsafe): per thread; leaves no message for the host to find
  return found;
}

bool among_callers(const Packages::Ranges& code) {
  const auto inside = [&](uintptr_t address) {
    return std::ranges::any_of(
        code, [&](const auto& range) { return address >= range.first && address < range.second; });
  };
  return std::ranges::any_of(*return_addresses(), inside);
}

/// What the latest search found.
std::atomic<uint64_t> latest_generation{0};
std::shared_ptr<const Packages::Found>& latest_code() {
  static auto* const code = new std::shared_ptr<const Packages::Found>;
  return *code;
}

}  // namespace

void Packages::search() {
  const uint64_t now = loader_generation();
  if (now == latest_generation) return;
  if (latest_generation == 0) publish_probe();
  auto code = std::make_shared<Found>(find_packages(now));
  const std::scoped_lock lock(fork_safe_mutex<Packages>());
  if (now < latest_generation) return;
  if (latest_code()) code->newest = std::max(code->newest, latest_code()->newest);
  latest_code() = std::move(code);
  latest_generation = now;
}

void Packages::begin() {
  refresh();
  unseen_ = code_->mute;
}

void Packages::refresh() {
  if (generation_ == latest_generation) return;
  const std::scoped_lock lock(fork_safe_mutex<Packages>());
  code_ = latest_code();
  unseen_ |= code_->mute || code_->newest > generation_;
  generation_ = latest_generation;
}

bool Packages::calling() const { return any() && among_callers(code_->without_probes); }

bool Packages::any_calling() {
  search();
  Packages latest;
  latest.refresh();
  return !latest.code_->all.empty() && among_callers(latest.code_->all);
}

}  // namespace halfwatch::detail
