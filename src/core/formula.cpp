#include "core/formula.h"

#include <algorithm>
#include <cmath>

#include "core/thresholds.h"

namespace halfwatch::detail {
namespace {

using Code = Instruction::Code;
using enum Function::Shape;

/// Offsets and the like, which are whole numbers. Anything else gives 0.
int64_t bits_of(double x) { return std::abs(x) < 0x1p63 ? static_cast<int64_t>(x) : 0; }

double floored_remainder(double a, double b) {
  // Offsets come this way, where fmod would take most of a replay's time.
  if (a >= 0 && a < 0x1p40 && b >= 1 && b < 0x1p40)
    return a - b * static_cast<double>(static_cast<int64_t>(a / b));
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNARY(expression) 1, [](double a, double) -> double { return expression; }
#define BINARY(expression) 2, [](double a, double b) -> double { return expression; }
// NOLINTEND(bugprone-macro-parentheses)

constexpr std::array kFunctions = std::to_array<Function>({
    {"cast", cast, UNARY(a)},
    {"neg", negate, UNARY(-a)},
    {"abs", magnitude, UNARY(std::abs(a))},
    {"add", add, BINARY(a + b)},
    {"sub", subtract, BINARY(a - b)},
    {"mul", multiply, BINARY(a * b)},
    {"div", divide, BINARY(a / b), {Handling::pole}},
    {"minimum",
     lesser,
     BINARY(a < b || std::isnan(a) ? a : b),
     {Handling::clamps | Handling::absorbs}},
    {"maximum",
     greater,
     BINARY(a > b || std::isnan(a) ? a : b),
     {Handling::clamps | Handling::absorbs}},
    {"exp", monotone, UNARY(std::exp(a)), {Handling::absorbs | Handling::grows}, /*positive=*/true},
    {"exp2",
     monotone,
     UNARY(std::exp2(a)),
     {Handling::absorbs | Handling::grows},
     /*positive=*/true},
    {"expm1", monotone, UNARY(std::expm1(a)), {Handling::absorbs | Handling::grows}},
    {"sinh", monotone, UNARY(std::sinh(a)), {Handling::grows}},
    {"sqrt", monotone, UNARY(std::sqrt(a)), {Handling::shows}},
    {"rsqrt", monotone, UNARY(1 / std::sqrt(a)), {Handling::pole}, /*positive=*/true},
    {"log", monotone, UNARY(std::log(a)), {Handling::pole}},
    {"log2", monotone, UNARY(std::log2(a)), {Handling::pole}},
    {"log10", monotone, UNARY(std::log10(a)), {Handling::pole}},
    {"log1p", monotone, UNARY(std::log1p(a)), {Handling::pole}},
    {"asin", monotone, UNARY(std::asin(a))},
    {"acos", monotone, UNARY(std::acos(a))},
    {"atanh", monotone, UNARY(std::atanh(a)), {Handling::pole}},
    {"acosh", monotone, UNARY(std::acosh(a))},
    {"tanh", saturating, UNARY(std::tanh(a)), {Handling::absorbs}},
    {"atan", saturating, UNARY(std::atan(a)), {Handling::absorbs}},
    {"asinh", saturating, UNARY(std::asinh(a))},
    {"erf", saturating, UNARY(std::erf(a)), {Handling::absorbs}},
    {"erfc", saturating, UNARY(std::erfc(a)), {Handling::absorbs}, /*positive=*/true},
    {"sigmoid", saturating, UNARY(1 / (1 + std::exp(-a))), {Handling::absorbs}, /*positive=*/true},
    {"sin", wave, UNARY(std::sin(a))},
    {"cos", wave, UNARY(std::cos(a))},
    {"eq", test, BINARY(a == b), {Handling::absorbs | Handling::cleans_nan}},
    {"ne", test, BINARY(a != b), {Handling::absorbs | Handling::cleans_nan}},
    {"lt", test, BINARY(a < b), {Handling::absorbs}},
    {"le", test, BINARY(a <= b), {Handling::absorbs}},
    {"gt", test, BINARY(a > b), {Handling::absorbs}},
    {"ge", test, BINARY(a >= b), {Handling::absorbs}},
    {"isnan",
     test,
     UNARY(std::isnan(a)),
     {Handling::absorbs | Handling::cleans_nan | Handling::tests}},
    {"isinf", test, UNARY(std::isinf(a)), {Handling::absorbs | Handling::tests}},
    {"signbit", test, UNARY(std::signbit(a)), {Handling::absorbs}},
    {"logical_not", test, UNARY(a == 0), {Handling::absorbs}},
    {"logical_and", test, BINARY(a != 0 && b != 0), {Handling::absorbs}},
    {"logical_or", test, BINARY(a != 0 || b != 0), {Handling::absorbs}},
    {"logical_xor", test, BINARY((a != 0) != (b != 0)), {Handling::absorbs}},
    {"floor", whole, UNARY(std::floor(a))},
    {"ceil", whole, UNARY(std::ceil(a))},
    {"trunc", whole, UNARY(std::trunc(a))},
    {"round", whole, UNARY(std::nearbyint(a))},
    {"sign", whole, UNARY((a > 0) - (a < 0)), {Handling::absorbs}},
    {"floordiv", whole, BINARY(std::floor(a / b)), {Handling::pole}},
    {"truncdiv", whole, BINARY(std::trunc(a / b)), {Handling::pole}},
    {"bitwise_not", whole, UNARY(~bits_of(a))},
    {"bitwise_and", whole, BINARY(bits_of(a) & bits_of(b))},
    {"bitwise_or", whole, BINARY(bits_of(a) | bits_of(b))},
    {"bitwise_xor", whole, BINARY(bits_of(a) ^ bits_of(b))},
    {"bitwise_right_shift", whole, BINARY(bits_of(a) >> (bits_of(b) & 63))},
    {"fmod", other, BINARY(std::fmod(a, b)), {Handling::absorbs}},
    {"remainder", other, BINARY(floored_remainder(a, b)), {Handling::absorbs}},
    {"pow", other, BINARY(std::pow(a, b)), {Handling::pole | Handling::grows}},
    {"cosh", other, UNARY(std::cosh(a)), {Handling::grows}},
    {"tan", other, UNARY(std::tan(a))},
    {"atan2", other, BINARY(std::atan2(a, b)), {Handling::absorbs}},
    {"hypot", other, BINARY(std::hypot(a, b))},
    {"copysign", other, BINARY(std::copysign(a, b)), {Handling::absorbs}},
});

#undef UNARY
#undef BINARY

bool reads(const Instruction& instruction, size_t argument) {
  return instruction.code == Code::load && instruction.argument == argument;
}

}  // namespace

const Function* find_function(std::string_view name) {
  const auto* found = std::ranges::find(kFunctions, name, &Function::name);
  return found != kFunctions.end() ? found : nullptr;
}

size_t Instruction::value_operands() const {
  if (code == Code::load || code == Code::step) return 0;
  return code == Code::reduce ? 1 : operands.size() - std::ranges::count(operands, kNone);
}

void Formula::finish(size_t arguments) {
  for (Instruction& one : instructions) {
    const auto is_literal = [&](int32_t i) {
      return i == Instruction::kNone || instructions[i].literal;
    };
    one.literal = one.code != Code::element && one.code != Code::step &&
                  (one.code == Code::where || is_literal(one.operands[0])) &&
                  is_literal(one.operands[1]) && is_literal(one.operands[2]);
    replayable &= one.code != Code::unknown && one.code != Code::reorder;
  }

  // From the result backwards: the handling that each value has yet to meet.
  std::vector<std::optional<unsigned>> ahead(instructions.size());
  ahead[result] = 0;
  handling.assign(arguments, {});
  only_copies = !scatter || !scatter->accumulates;
  for (size_t i = instructions.size(); i-- > 0;) {
    const Instruction& one = instructions[i];
    const std::optional<unsigned> later = ahead[i];
    if (!later) continue;
    if (one.code == Code::load) handling[one.argument].flags |= *later;
    const Function* function = one.function;
    const bool opaque = one.code == Code::unknown || one.code == Code::reorder;
    const unsigned own = opaque                ? Handling::pole
                         : function != nullptr ? function->handling.flags
                                               : 0U;
    has_huge_literal |= std::abs(one.constant) >= kMaskMagnitude;
    only_copies &= !opaque && one.code != Code::reduce &&
                   (function == nullptr || function->shape == cast || function->shape == test);
    for (size_t j = 0; j < one.value_operands(); ++j)
      ahead[one.operands[j]] = ahead[one.operands[j]].value_or(0) | *later | own;
  }
}

bool Formula::loads(size_t argument) const {
  return (scatter && scatter->accumulates && argument == target) ||
         std::ranges::any_of(instructions, [&](const auto& one) { return reads(one, argument); });
}

const Place* Formula::first_reader(size_t argument) const {
  for (const Instruction& one : instructions) {
    for (size_t j = 0; j < one.value_operands(); ++j) {
      if (one.place != nullptr && reads(instructions[one.operands[j]], argument)) return one.place;
    }
  }
  return nullptr;
}

}  // namespace halfwatch::detail
