#include "watch/pipeline.h"

#include "naming/host.h"
#include "scan/backend.h"
#include "torch_private/no_hook.h"
#include "watch/fast_path.h"
#include "watch/scatter.h"
#include "watch/writes.h"

namespace halfwatch::detail {

void throw_if_capturing(const at::Tensor& tensor, std::optional<void*> stream) {
  if (tensor.device().type() == backend::kType && backend::capturing(tensor.device(), stream))
    throw Error(backend::kCaptured);
}

Pipeline::Pipeline(Options chosen, bool shortcuts, int64_t dense_from, int delay)
    : options(std::move(chosen)),
      shortcuts(shortcuts),
      dense_from(dense_from),
      scanner(delay),
      builder(options),
      analyzer(settings(), builder, scanner, namer),
      backlog(options.replay_bytes / 2) {}

Analyzer::Settings Pipeline::settings() const {
  return {.replay_bytes = options.replay_bytes,
          .near_miss = std::exp2(-std::max(options.near_miss_bits, options.min_headroom_bits)),
          .reports_at_once = options.strict && options.synchronous,
          .shortcuts = shortcuts,
          .dense_from = dense_from};
}

void Pipeline::submit(StepPtr step) {
  if (backlog.empty() && (options.synchronous || Backlog::ready(*step))) return conclude(*step);
  copy_lent_memory(*this, *step);
  backlog.push(std::move(step));
  catch_up();
}

void Pipeline::catch_up(int64_t room) {
  storages.most_young = std::max(storages.most_young, backlog.size() + 4);
  const auto due = [&] { return backlog.due(room); };
  if (due() && !(gpu && backend::capturing(*gpu))) analyze_while(due);
}

void Pipeline::analyze_all() {
  if (backlog.empty()) return;
  if (gpu && backend::capturing(*gpu)) throw Error(backend::kCaptured);
  analyze_while([] { return true; });
}

void Pipeline::analyze_while(c10::function_ref<bool()> due) {
  scanner.reading([&] {
    const NoHookGuard no_hook;
    while (!backlog.empty() && due()) {
      if (!conclude_sketch(*this)) conclude(*backlog.pop());
    }
  });
}

/// A failure here is the step's alone.
void Pipeline::conclude(Step& step) {
  try {
    Backlog::redeem(step);
  } catch (const std::exception& error) {
    scans_lost = true;
    return builder.unobserved(step.op->name, first_line(error.what()));
  }
  try {
    if (step.scattered) resolve_scatter(step, scanner, options.replay_bytes);
    if (step.recorded) {
      step.inputs.push_back(step.outputs[0]);
    } else if (analysis != nullptr && !step.released) {
      analysis->after(step);
    }
    analyzer.analyze(step, backlog.bytes());
  } catch (const std::exception& error) {
    if (host() != nullptr) host()->raise_again(error);
    builder.unobserved(step.op->name, first_line(error.what()));
  }
  if (step.index != 0 && !step.float_outputs().empty()) builder.record(step);
}

}  // namespace halfwatch::detail
