#pragma once

#include <halfwatch/options.h>

#include "verdict/trail.h"

namespace halfwatch::detail {

class Ledger;

/// The arguments with private CPU copies of their tensors. Empty if they cannot be read, or are
/// larger than `budget` bytes.
std::vector<c10::IValue> copy_operands(Arguments args, int64_t budget);

/// Returns the new file's path. If the operands do not fit in the folder's budget, saves the report
/// alone and warns. Throws if nothing could be saved.
std::string save_capture(const Options& options, const Report& report,
                         const std::optional<Snapshot>& snapshot, Ledger& ledger);

}  // namespace halfwatch::detail
