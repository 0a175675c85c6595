#pragma once

// What the verdict knows of a finding or a note. render/wording.h puts it into words.

#include <halfwatch/report.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "core/format.h"

namespace halfwatch::detail {

/// Statistics and exceptions can show a fault, but never clear a suspect.
enum class Evidence : uint8_t { replay, bound, mask, statistics, exception };

/// How the suspect value arose. The comments say what Diagnosis::value then holds.
enum class Cause : uint8_t {
  overflow,  // the true maximum, if it is known
  mask_overflow,
  flush,           // the largest true value, if it is known
  flushed_scalar,  // that scalar
  collapse,        // the true maximum
  impossible_draw,
  nan_literal,
  domain,
  pole,
  masked_row,
  infinite_operand,
  literal_inf_summed,
  bad_operand,
  unwritten_operand,
  near_limit,        // the largest value
  scalar_too_large,  // that scalar
  mixed_dtypes,
  no_kernel,
  rounding,           // the largest error
  narrow_sum,         // the largest error
  operand_too_large,  // its largest value
  operand_too_small,  // its largest value
  kept_wide,          // the largest value
  lost_updates,       // their share
  lost_squares,       // their share
};

/// How it ended.
enum class Effect : uint8_t {
  none,

  // Faults.
  in_result,
  in_output,  // of the origin itself
  wrong_output,
  all_nan,
  nan_replaced,
  made_integer,
  decided_by_nan,
  mask_faded,
  in_weights,
  weights_unmoved,
  threw,
  lost_in_cast,  // a forecast's weight
  far_from_wide,
  wide_run_does_not_throw,

  // No faults.
  agrees,
  drowned,
  discarded,
  overwritten,
  no_weight,
  reaches_limit,
  missing_value,
  only_compared,
  masked_result,
  step_skipped,
  stays_wide,
  not_in_result,
};

/// Why there is no evidence about a suspect.
enum class Obstacle : uint8_t {
  not_repeatable,
  no_wide_kernel,
  over_budget,
  operand_lost,
  hidden_by_fault,
  interrupted
};

struct Ending {
  Effect effect = Effect::none;
  Evidence evidence = Evidence::statistics;
  Stats stats{};          // of the tensor that shows a fault
  std::string op{};       // the op that decided, without its namespace; empty for none
  int64_t index = 0;      // its number, or 0
  std::string message{};  // of an exception
  double error = 0;       // for compare: relative, where it grew and in the result
  double result_error = 0;
};

/// LibTorch's switches that let a kernel sum in fp16: two for cuBLAS, and one for attention.
struct Fp16Sums {
  bool reduction = false;
  bool accumulation = false;
  bool attention = false;
};

/// One that is in the middle of its step.
struct Optimizer {
  std::string name;
  double epsilon = 0;  // 0 if it has none
};

inline bool loses_epsilon(const Optimizer& optimizer, const Limits& format) {
  return optimizer.epsilon > 0 && optimizer.epsilon <= format.min_subnormal / 2;
}

/// What a finding has as its op.
inline std::string step_of(const Optimizer& optimizer) { return optimizer.name + ".step"; }

/// The changes that have been tried, and have worked. A fix line offers no other.
struct Tried {
  bool replayed = false;  // if not, nothing could be tried
  /// How many ops of the trail must be wide with the origin, if the value then fits again.
  std::optional<size_t> stretch{};
  std::string stretch_end{};  // the last of those ops, as a sentence calls it
  bool only_stored = false;   // those ops only copy it
  bool fp32 = false;          // for that stretch, or for the op that threw
  bool bf16 = false;          // for the whole trail
  bool rescalable = false;    // each op of the stretch carries an exponent
  bool converted = false;     // the one operand, of an op that threw
  double constant = 0;        // if not 0, works in place of the scalar or the mask
  double loss_scale = 0;      // if not 0, the factor that works
};

struct Diagnosis {
  Cause cause = Cause::overflow;
  double value = std::numeric_limits<double>::quiet_NaN();
  const Limits* format = nullptr;  // that the value did not fit
  size_t operand = 0;              // the one that the cause speaks of
  std::string other_operand{};     // with mixed dtypes, the name of one that has the format
  bool cast = false;               // the op converts to the format
  std::string clipped_by{};        // the clamp that kept it from doing so itself
  bool subnormal = false;          // what was flushed is not all zero
  bool backward = false;           // the op belongs to a backward pass
  bool on_gpu = false;
  bool in_fp32 = false;       // the op is in a fused kernel, which computes so whatever it stores
  std::string narrowed_by{};  // the op that made the operand narrow, and its number
  int64_t narrowed_at = 0;
  Tried tried{};
  std::string_view fused{};  // the ops of the kernel that it arose in, as in "add+pow+mean"
  Fp16Sums fp16_sums{};      // those that were on, for such a matmul
  std::shared_ptr<const Optimizer> optimizer{};  // whose state or weights the op updates
  bool before_optimizer = false;  // the op is none of its own, which would be the better to show
  Ending ending{};
};

/// Whether it comes of an optimizer's state in fp16. Those of its ops that fail are one fault, and
/// no line of it is the user's to change.
inline bool is_of_optimizer(const Diagnosis& d) {
  const bool of_range = d.cause == Cause::flush || d.cause == Cause::flushed_scalar ||
                        d.cause == Cause::overflow || d.cause == Cause::lost_squares;
  const bool unguarded = d.cause == Cause::domain || d.cause == Cause::pole;
  return d.optimizer && d.format->name == "fp16" &&
         (of_range || (unguarded && loses_epsilon(*d.optimizer, *d.format)));
}

constexpr Kind kind_of(Cause cause) {
  switch (cause) {
    case Cause::overflow:
    case Cause::mask_overflow:
    case Cause::operand_too_large:
    case Cause::kept_wide:
      return Kind::overflow;
    case Cause::flush:
    case Cause::flushed_scalar:
    case Cause::impossible_draw:
    case Cause::operand_too_small:
    case Cause::lost_squares:
      return Kind::underflow;
    case Cause::collapse:
      return Kind::collapse;
    case Cause::literal_inf_summed:
    case Cause::bad_operand:
      return Kind::bad_input;
    case Cause::unwritten_operand:
      return Kind::uninitialized;
    case Cause::near_limit:
      return Kind::near_miss;
    case Cause::scalar_too_large:
      return Kind::scalar_overflow;
    case Cause::mixed_dtypes:
      return Kind::dtype_mismatch;
    case Cause::no_kernel:
      return Kind::unsupported_dtype;
    case Cause::rounding:
    case Cause::narrow_sum:
    case Cause::lost_updates:
      return Kind::precision_loss;
    default:
      return Kind::nan;
  }
}

}  // namespace halfwatch::detail
