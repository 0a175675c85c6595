#pragma once

#include <set>

#include "trace/by_storage.h"
#include "verdict/analyzer.h"

namespace halfwatch::detail {

/// The tensor whose dtype the result takes, as x in `zeros_like(x)` and `y.type_as(x)`, or null.
const at::Tensor* dtype_lender(const Step& step);

/// Foresees the ops that would throw in a narrow format, by calling them in it.
class Throws {
 public:
  /// For each of a step's inputs, what may have left it in fp32, or null.
  using Sources = c10::SmallVector<const Op*, 3>;

  Throws(at::ScalarType target, Analyzer& analyzer, Scanner& scanner)
      : target_(target), analyzer_(analyzer), scanner_(scanner) {}

  /// Follows the tensors that conversion would leave in fp32, such as those that `forward` makes.
  /// `kept` marks the inputs that the model has cast to it, and `lends_wide` says that
  /// `dtype_lender` is such a tensor, or is overruled by a dtype of fp32. For every step.
  Sources follow(const Step& step, c10::ArrayRef<bool> kept, bool lends_wide);

  /// A sure exception becomes a finding. For one that depends on what an fp32 run does not show,
  /// this returns the reason. Needs a NoHookGuard.
  std::string foresee(const Step& step, const Sources& sources);

 private:
  struct Promoted {
    explicit Promoted(WeakStorage weak) : weak(std::move(weak)) {}

    WeakStorage weak;
    const Op* by = nullptr;  // which made it, or an operand of it, from nothing narrow
  };

  /// The message, or "" if it runs. With `report`, an exception is diagnosed.
  std::string call(const Step& step, const Sources& sources, bool report);

  at::ScalarType target_;
  Analyzer& analyzer_;
  Scanner& scanner_;
  std::set<const Op*> tried_;
  ByStorage<Promoted> promoted_;
  bool reads_model_ = false;  // an op has read a tensor from before the call
};

}  // namespace halfwatch::detail
