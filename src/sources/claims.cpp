#include <halfwatch/detail/claims.h>

#include "sources/analyse.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

class Claims final : public Analysis {
 public:
  Claims(Scanner& scanner, const at::Tensor& off, OpCall::Errors bound)
      : scanner_(scanner), off_(storage_of(off)), bound_(bound) {}

  void after(Step& step) override {
    const NoHookGuard no_hook;
    const Observed observed(step, &scanner_);
    observed.trace();
    for (const Value& output : step.outputs) {
      if (step.op->is_auxiliary(output.position)) continue;
      ObservedCall call(observed, output);
      call.by_autograd = step.op->is(kBackward);
      const Range sound = call.result();
      for (const Value& input : step.inputs)
        call.errors.push_back(storage_of(input.tensor) == off_ ? bound_ : OpCall::Errors());
      const Range range = call.result();
      all.push_back({{"output", output.position},
                     {"low", sound.low},
                     {"high", sound.high},
                     {"least", sound.cancels ? 0 : sound.least},
                     {"zeros", sound.zeros},
                     {"mask_peak", sound.mask_peak},
                     {"exact", step.op->keeps_small_values(step.args)},
                     {"error", range.error},
                     {"small", range.small}});
    }
  }

  std::vector<std::map<std::string, double>> all;

 private:
  Scanner& scanner_;
  const c10::StorageImpl* off_;
  OpCall::Errors bound_;
};

}  // namespace

std::vector<std::map<std::string, double>> claims(const Computation& fn, const at::Tensor& off,
                                                  double error, double small) {
  std::shared_ptr<Claims> found;
  analyse(fn, {}, [&](Session& session) {
    return found = std::make_shared<Claims>(session.scanner, off, OpCall::Errors{error, small});
  });
  return found->all;
}

}  // namespace halfwatch::detail
