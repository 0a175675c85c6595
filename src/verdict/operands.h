#pragma once

#include "trace/keep.h"

namespace halfwatch::detail {

/// The statistics of a step's operands: from the records where those are enough, else by a scan.
class Operands {
 public:
  Operands(Step& step, Scanner& scanner) : step(step), scanner(scanner) {}

  /// Of exactly the viewed elements. Null if there is no record, and they are lost.
  const Stats* exactly(Value& input, bool afresh = false) const {
    const Stats* recorded = input.known();
    if (input.ticket.stats || (recorded != nullptr && recorded->numel == input.numel && !afresh))
      return recorded;
    const at::Tensor tensor = intact(step, input);
    if (tensor.defined()) input.ticket.stats = scanner.try_scan(tensor);
    if (!input.ticket.stats) return recorded;
    input.storage->scanned_outside(input, *input.ticket.stats);
    return &*input.ticket.stats;
  }

  /// Of those elements or more.
  const Stats* covering(Value& input) const {
    const Stats* recorded = input.known();
    return recorded != nullptr ? recorded : exactly(input);
  }

  /// No finite element is larger. Infinite if that is not known.
  double peak_of(Value& input) const {
    if (input.dtype == at::kBool) return 1;
    const Stats* stats = input.floating() ? covering(input) : nullptr;
    return stats != nullptr ? peak(*stats) : HUGE_VAL;
  }

  Step& step;
  Scanner& scanner;
};

}  // namespace halfwatch::detail
