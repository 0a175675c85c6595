// From the probes of a compiled model to calls, as the hook would have made them.

#include <fmt/format.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/detail/probe.h>

#include "sources/frames.h"
#include "sources/hook.h"
#include "sources/kernel.h"
#include "torch_private/no_hook.h"
#include "watch/packages.h"

namespace halfwatch::detail {
namespace {

constexpr uint32_t kProbeVersion = 1;

std::span<const at::Tensor* const> tensors_of(const halfwatch_probe_v1& probe, size_t tensors,
                                              size_t sizes) {
  if (std::cmp_not_equal(probe.tensor_count, tensors) ||
      std::cmp_not_equal(probe.size_count, sizes))
    throw Error("it passes other tensors or sizes than it describes");
  // An AtenTensorHandle is a pointer to a tensor.
  return {reinterpret_cast<const at::Tensor* const*>(probe.tensors), tensors};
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
    for (const at::Tensor* tensor : tensors_of(probe, kernel_.tensors_before, kernel_.sizes)) {
      if (tensor == nullptr) throw Error("a tensor is null");
      tensors_.push_back(*tensor);
    }
    sizes_.append(probe.sizes, probe.sizes + probe.size_count);
    Compiled where{.place = kernel_.dispatched, .caller = outer.scope};
    if (probe.stream != nullptr) where.stream = probe.stream;
    for (const auto& [slot, name] : kernel_.weights)
      where.weights.emplace_back(storage_of(tensors_[slot]), &name);
    if (kernel_.dispatched != nullptr) {
      entered_ = enter_compiled(std::move(where));
      return;
    }
    hidden_.emplace();
    frame_.where = outer.where;
    frame_.compiled = std::make_unique<Compiled>(std::move(where));
    if (!kernel_.in_place) {
      announce_writes();
      return;
    }
    for (const CompiledKernel::Part& part : kernel_.parts) {
      Begun& begun = *begun_.emplace_back(std::make_unique<Begun>(*this, part, /*views=*/true));
      begin(begun.call, begun.underway);
    }
  }
  KernelRun(const KernelRun&) = delete;
  KernelRun& operator=(const KernelRun&) = delete;
  ~KernelRun() {
    if (entered_) leave(entered_);
  }

  void end(const halfwatch_probe_v1& probe) {
    const auto after = tensors_of(probe, kernel_.tensors_after, 0);
    for (size_t i = 0; i < kernel_.parts.size(); ++i) {
      const CompiledKernel::Part& part = kernel_.parts[i];
      c10::SmallVector<c10::IValue, 2> results;
      for (const size_t slot : part.results) {
        if (after[slot] != nullptr) results.emplace_back(*after[slot]);
      }
      if (kernel_.in_place) {
        frame_.move_to(*part.place);
        begun_[i]->call.results = results;
        for (const auto& underway : begun_[i]->underway) underway->end(begun_[i]->call);
      } else {
        report(part, results);
      }
    }
    for (const size_t slot : kernel_.released) {
      if (after[slot] == nullptr) continue;
      for (const auto& listener : *listeners_) listener->released(*after[slot]);
    }
  }

  [[nodiscard]] const std::shared_ptr<const Listeners>& listeners() const { return listeners_; }

 private:
  using Underway = c10::SmallVector<std::unique_ptr<Listener::Underway>, 1>;
  using Args = c10::SmallVector<c10::IValue, 8>;

  struct Begun {
    Begun(KernelRun& run, const CompiledKernel::Part& part, bool views)
        : args(run.args_of(part, views)),
          call{part.op->as_called(args), run.frame_, args, in_custom_op()} {
      run.frame_.move_to(*part.place);
    }

    Args args;
    Call call;
    Underway underway;
  };

  [[nodiscard]] Args args_of(const CompiledKernel::Part& part, bool views) const {
    Args args;
    for (size_t i = 0; i < part.arguments.size(); ++i)
      args.push_back(
          part.arguments[i].fill({tensors_, sizes_}, views || part.op->parameters[i].written));
    return args;
  }

  void begin(Call& call, Underway& underway) const {
    for (const auto& listener : *listeners_) {
      if (listener->closed.load(std::memory_order_relaxed)) continue;
      if (auto one = listener->begin(call)) underway.push_back(std::move(one));
    }
  }

  void announce_writes() {
    static const auto* const op = new Op{.name = "compiled kernel", .facts = kMetadata};
    Args written;
    for (const size_t slot : kernel_.written) written.emplace_back(tensors_[slot]);
    Call call{*op, frame_, written, in_custom_op()};
    begin(call, announced_);
  }

  /// Its operands are as they were, so it can be looked at once it has run.
  void report(const CompiledKernel::Part& part, Arguments results) {
    Begun ran(*this, part, /*views=*/false);
    const auto make_views = [&] {
      std::ranges::move(args_of(part, /*views=*/true), ran.args.begin());
    };
    ran.call.results = results;
    for (const auto& listener : *listeners_) {
      if (!listener->closed.load(std::memory_order_relaxed)) listener->ran(ran.call, make_views);
    }
  }

  const CompiledKernel& kernel_;
  std::shared_ptr<const Listeners> listeners_;
  c10::SmallVector<at::Tensor, 8> tensors_;
  c10::SmallVector<double, 4> sizes_;
  std::optional<HideHook> hidden_;  // a library's kernel calls ops
  std::shared_ptr<Frame> entered_;
  Frame frame_;
  Underway announced_;
  c10::SmallVector<std::unique_ptr<Begun>, 2> begun_;  // destroyed last to first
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
