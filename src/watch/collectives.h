#pragma once

#include <optional>
#include <vector>

#include "naming/call.h"
#include "torch_private/distributed.h"
#include "trace/step.h"

namespace halfwatch::detail {

/// The buffers that torch.distributed's collectives write. A collective returns before it has
/// written them, so they are read only once the program reads them, or at the end of the watch.
class Collectives {
 public:
  struct Arrival {
    const Op* op;
    at::Tensor tensor;
    bool complete;
  };

  /// The tensors that the call is going to write.
  static std::vector<at::Tensor> targets(const Call& call);

  void started(const Call& call, const Step& step);
  [[nodiscard]] bool any() const { return !flights_.empty(); }
  /// Whether the storage is such a buffer, and may not have been written yet.
  bool in_flight(const Storage& storage);
  /// The buffers that are still alive and that nothing has used since. Never waits.
  std::vector<Arrival> unread();

 private:
  struct Flight {
    const Op* op;
    WeakTensor tensor;
    std::shared_ptr<Storage> storage;
    int64_t serial;
    bool awaited;  // a functional collective, which is complete only once it has been waited for
    // Gloo keeps a work alive until it is complete. NCCL keeps a copy, so a GPU's is held here.
    std::optional<c10::weak_intrusive_ptr<torch::CustomClassHolder>> work{};
    Work held{};
  };

  /// If so, this thread's current stream can read the buffer.
  static bool complete(const Flight& flight);
  void prune();

  std::vector<Flight> flights_;
};

}  // namespace halfwatch::detail
