// From the probes of a compiled model to calls, as the hook would have made them.

#include <fmt/format.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/detail/probe.h>

#include "core/quiet.h"
#include "sources/frames.h"
#include "sources/hook.h"
#include "sources/kernel.h"
#include "watch/packages.h"

namespace halfwatch::detail {
namespace {

constexpr uint32_t kProbeVersion = 1;

Bindings bindings_of(const halfwatch_probe_v1& probe, size_t tensors, size_t sizes) {
  if (std::cmp_not_equal(probe.tensor_count, tensors) ||
      std::cmp_not_equal(probe.size_count, sizes))
    throw Error("it passes other tensors or sizes than it describes");
  // An AtenTensorHandle is a pointer to a tensor.
  return {{reinterpret_cast<const at::Tensor* const*>(probe.tensors), tensors},
          {probe.sizes, sizes}};
}

const CompiledKernel& kernel_of(const halfwatch_probe_v1& probe) {
  const std::atomic_ref cache(*probe.cache);
  if (cache.load(std::memory_order_acquire) == nullptr) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
    cache.store(const_cast<CompiledKernel*>(&CompiledKernel::described_by(probe.description)),
                std::memory_order_release);
  }
  return *static_cast<const CompiledKernel*>(cache.load(std::memory_order_acquire));
}

/// One run of a kernel, from the probe before it to the probe after it.
class KernelRun {
 public:
  KernelRun(const halfwatch_probe_v1& probe, const Frame& outer)
      : kernel_(kernel_of(probe)), listeners_(outer.listeners) {
    const Bindings bindings = bindings_of(probe, kernel_.tensors_before, kernel_.sizes);
    if (std::ranges::count(bindings.tensors, nullptr) > 0) throw Error("a tensor is null");
    Compiled where{.caller = outer.scope};
    if (probe.stream != nullptr) where.stream = probe.stream;
    for (const auto& [slot, name] : kernel_.weights)
      where.weights.emplace_back(storage_of(*bindings.tensors[slot]), &name);
    if (kernel_.dispatched != nullptr) {
      where.place = kernel_.dispatched;
      entered_ = enter_compiled(std::move(where));
      return;
    }
    hidden_.emplace(kHookKey);
    for (const CompiledKernel::Part& part : kernel_.parts) {
      where.place = part.place;
      begin(part, bindings, outer, where);
    }
  }
  KernelRun(const KernelRun&) = delete;
  KernelRun& operator=(const KernelRun&) = delete;
  ~KernelRun() {
    if (entered_) leave(entered_);
    while (!parts_.empty()) parts_.pop_back();
  }

  void end(const halfwatch_probe_v1& probe) {
    const Bindings bindings = bindings_of(probe, kernel_.tensors_after, 0);
    for (const auto& part : parts_) {
      c10::SmallVector<c10::IValue, 2> results;
      for (const size_t slot : part->described.results) {
        if (bindings.tensors[slot] != nullptr) results.emplace_back(*bindings.tensors[slot]);
      }
      part->call->results = results;
      for (const auto& underway : part->underway) underway->end(*part->call);
    }
    for (const size_t slot : kernel_.released) {
      if (bindings.tensors[slot] == nullptr) continue;
      for (const auto& listener : *listeners_) listener->released(*bindings.tensors[slot]);
    }
  }

  [[nodiscard]] const std::shared_ptr<const Listeners>& listeners() const { return listeners_; }

 private:
  struct Part {
    explicit Part(const CompiledKernel::Part& described) : described(described) {}

    const CompiledKernel::Part& described;
    Frame frame;
    c10::SmallVector<c10::IValue, 8> args;
    std::vector<c10::IValue> replacement;
    std::optional<Call> call;
    c10::SmallVector<std::unique_ptr<Listener::Underway>, 1> underway;
  };

  void begin(const CompiledKernel::Part& described, const Bindings& bindings, const Frame& outer,
             const Compiled& where) {
    Part& part = *parts_.emplace_back(std::make_unique<Part>(described));
    part.frame.where = outer.where;
    part.frame.become(where);
    for (const Template& argument : described.arguments)
      part.args.push_back(argument.fill(bindings));
    Call& call = part.call.emplace(described.op->as_called(part.args), part.frame, part.args,
                                   in_custom_op(), part.replacement);
    for (const auto& listener : *listeners_) {
      if (listener->closed.load(std::memory_order_relaxed)) continue;
      if (auto underway = listener->begin(call)) part.underway.push_back(std::move(underway));
    }
  }

  const CompiledKernel& kernel_;
  std::shared_ptr<const Listeners> listeners_;
  std::optional<c10::impl::ExcludeDispatchKeyGuard> hidden_;  // a library's kernel calls ops
  std::shared_ptr<Frame> entered_;
  c10::SmallVector<std::unique_ptr<Part>, 4> parts_;
};

void refuse_probe(std::string_view why) {
  declare_unobserved(kPackage, fmt::format("a probe cannot be read: {}", first_line(why)));
}

void before_kernel(const halfwatch_probe_v1& probe) {
  if (!hook_active()) return;
  try {
    *probe.state = new KernelRun(probe, *current_frame());
  } catch (const std::exception& error) {
    refuse_probe(error.what());
  }
}

void after_kernel(const halfwatch_probe_v1& probe) {
  std::unique_ptr<KernelRun> run(static_cast<KernelRun*>(std::exchange(*probe.state, nullptr)));
  if (!run || probe.event != HALFWATCH_AFTER) return;
  try {
    run->end(probe);
  } catch (const std::exception& error) {
    refuse_probe(error.what());
  }
  const std::shared_ptr<const Listeners> listeners = run->listeners();
  run.reset();
  react_in_kernel(*listeners);
}

}  // namespace
}  // namespace halfwatch::detail

void halfwatch_probe(uint32_t version, const void* call) {
  using namespace halfwatch::detail;
  if (version == kProbeVersion) {
    const auto& probe = *static_cast<const halfwatch_probe_v1*>(call);
    return probe.event == HALFWATCH_BEFORE ? before_kernel(probe) : after_kernel(probe);
  }
  if (!hook_active()) return;
  declare_unobserved(kPackage,
                     fmt::format("its probes are of version {}, and this halfwatch knows "
                                 "version {}; use a newer halfwatch, or build the package "
                                 "again with this one",
                                 version, kProbeVersion));
}
