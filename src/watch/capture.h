#pragma once

#include <halfwatch/options.h>

#include "trace/step.h"

namespace halfwatch::detail {

class ReportBuilder;

/// An op with private CPU copies of its operands.
struct Snapshot {
  const Op* op;
  std::vector<c10::IValue> args;
  std::optional<at::ScalarType> autocast;
  std::vector<Stats> outputs;
};

/// Null if the operands are lost, cannot be read, or are larger than `budget` bytes.
std::shared_ptr<const Snapshot> take_snapshot(const Step& step, int64_t budget);

/// Returns the new file's path. If the operands do not fit in the folder's budget, saves the report
/// alone and warns. Throws if nothing could be saved.
std::string save_capture(const Options& options, const Report& report, const Snapshot* snapshot,
                         ReportBuilder& builder);

}  // namespace halfwatch::detail
