#include "sources/forks.h"

#include <pthread.h>

#include "sources/frames.h"

namespace halfwatch::detail {
namespace {

/// Raises the parents' flags at the child's first op.
class Orphan final : public Listener {
 public:
  void handle(Call& /*call*/, Proceed proceed) override {
    tell_parents();
    proceed();
  }
  std::unique_ptr<Underway> begin(Call& /*call*/) override {
    tell_parents();
    return nullptr;
  }
  void unobserved(std::string_view /*name*/, std::string_view /*reason*/) override {
    tell_parents();
  }
  void forked(std::vector<std::atomic<bool>*>& inherited) override {
    inherited.insert(inherited.end(), flags.begin(), flags.end());
    closed = true;
  }

  std::vector<std::atomic<bool>*> flags;

 private:
  void tell_parents() {
    for (std::atomic<bool>* flag : flags) *flag = true;
    closed = true;
  }
};

const Listeners* listeners_of_all_tasks() {
  const std::shared_ptr<Frame> top = top_frame();
  return top ? top->on_this_thread().get() : nullptr;
}

void tell_of_fork() {
  const Listeners* const listeners = listeners_of_all_tasks();
  if (listeners == nullptr) return;
  for (const auto& listener : *listeners) listener->forking();
}

void end_inherited_watches() {
  const Listeners* const listeners = listeners_of_all_tasks();
  if (listeners == nullptr) return;
  // Never destroyed, since they may have been halfway through an op.
  static const Listeners* inherited = nullptr;
  inherited = new Listeners(*listeners);
  const auto orphan = std::make_shared<Orphan>();
  for (const auto& listener : *inherited) listener->forked(orphan->flags);
  if (!orphan->flags.empty()) enter_for_good(orphan);
}

}  // namespace

void prepare_for_forks() { pthread_atfork(tell_of_fork, nullptr, end_inherited_watches); }

}  // namespace halfwatch::detail
