#include "verdict/marked.h"

namespace halfwatch::detail {
namespace {

using Action = Ruling::Action;
using Form = Marked::Form;

bool overlap(const Stats& a, const Stats& b) {
  return (a.nan > 0 && b.nan > 0) || (a.pos_inf > 0 && b.pos_inf > 0) ||
         (a.neg_inf > 0 && b.neg_inf > 0);
}

Ruling rule_on_exact(Form form, Kind kind, const Consumption& use) {
  const Evidence evidence = form == Form::mask ? Evidence::mask : Evidence::replay;
  const bool overflow =
      form == Form::unknown && kind != Kind::bad_input && kind != Kind::uninitialized;
  if (use.makes_booleans) {
    if (overflow) return {Action::unsettle};
    if ((use.traits & kTestsFinite) != 0) return {Action::none};
    return {Action::acquit, Effect::only_compared,
            form == Form::unknown ? Evidence::bound : evidence};
  }
  if (use.operand.nan > 0) return {Action::convict, Effect::made_integer};
  if (form == Form::unknown) return {Action::unsettle};
  return {Action::acquit, form == Form::mask ? Effect::no_weight : Effect::reaches_limit, evidence};
}

}  // namespace

Ruling rule_on(Form form, Kind kind, double scale, bool from_data, const Consumption& use) {
  const auto is = [&](uint64_t traits) { return (use.traits & traits) != 0; };
  if (form == Form::mask && scale < kMaskFades)
    return {Action::convict, Effect::mask_faded, Evidence::mask};
  if (use.output == nullptr) return rule_on_exact(form, kind, use);
  const Stats& output = *use.output;
  // With a beta of zero, the first operand of baddbmm is not read at all.
  const bool selects =
      is(kSelects) || (is(kAddsBias) && use.position == 0 && non_finite(output) == 0);
  if (selects && !overlap(use.operand, output))
    return {Action::acquit, Effect::discarded, Evidence::bound};
  const bool nan = use.operand.nan > 0;
  if (nan && is(kCleansNan) && output.nan == 0) {
    if (kind == Kind::nan || from_data)
      return {Action::acquit, Effect::missing_value, Evidence::bound};
    return {Action::convict, Effect::nan_replaced};
  }
  if (non_finite(output) > 0) return {Action::pass_on};

  if (form == Form::pole) return {Action::acquit, Effect::reaches_limit, Evidence::replay};
  if (form == Form::mask) {
    if (is(kSoftmax | kLimits | kGuards | kBackward))
      return {Action::acquit, Effect::no_weight, Evidence::mask};
    return {Action::convict, Effect::mask_faded, Evidence::mask};
  }
  if (nan) return {Action::convict, Effect::nan_replaced};
  if ((is(kPole) && all_zero(output)) || (is(kGuards) && output.max >= kAtLimit * use.limit))
    return {Action::convict, Effect::wrong_output};
  return {Action::unsettle};
}

}  // namespace halfwatch::detail
