#include "core/formula.h"

#include <algorithm>
#include <cmath>

#include "core/op_table.h"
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
    {"div", divide, BINARY(a / b), kPole},
    {"minimum", lesser, BINARY(a < b || std::isnan(a) ? a : b), kGuards | kLimits},
    {"maximum", greater, BINARY(a > b || std::isnan(a) ? a : b), kGuards | kLimits},
    {"exp", monotone, UNARY(std::exp(a)), kPositive | kLimits | kGrows},
    {"exp2", monotone, UNARY(std::exp2(a)), kPositive | kLimits | kGrows},
    {"expm1", monotone, UNARY(std::expm1(a)), kLimits | kGrows},
    {"sinh", monotone, UNARY(std::sinh(a)), kGrows},
    {"sqrt", monotone, UNARY(std::sqrt(a))},
    {"rsqrt", monotone, UNARY(1 / std::sqrt(a)), kPositive | kPole},
    {"log", monotone, UNARY(std::log(a)), kPole},
    {"log2", monotone, UNARY(std::log2(a)), kPole},
    {"log10", monotone, UNARY(std::log10(a)), kPole},
    {"log1p", monotone, UNARY(std::log1p(a))},
    {"asin", monotone, UNARY(std::asin(a))},
    {"acos", monotone, UNARY(std::acos(a))},
    {"atanh", monotone, UNARY(std::atanh(a))},
    {"acosh", monotone, UNARY(std::acosh(a))},
    {"tanh", saturating, UNARY(std::tanh(a)), kLimits},
    {"atan", saturating, UNARY(std::atan(a)), kLimits},
    {"asinh", saturating, UNARY(std::asinh(a))},
    {"erf", saturating, UNARY(std::erf(a)), kLimits},
    {"erfc", saturating, UNARY(std::erfc(a)), kPositive | kLimits},
    {"sigmoid", saturating, UNARY(1 / (1 + std::exp(-a))), kPositive | kLimits},
    {"sin", wave, UNARY(std::sin(a))},
    {"cos", wave, UNARY(std::cos(a))},
    {"eq", test, BINARY(a == b), kLimits | kCleansNan},
    {"ne", test, BINARY(a != b), kLimits | kCleansNan},
    {"lt", test, BINARY(a < b), kLimits},
    {"le", test, BINARY(a <= b), kLimits},
    {"gt", test, BINARY(a > b), kLimits},
    {"ge", test, BINARY(a >= b), kLimits},
    {"isnan", test, UNARY(std::isnan(a)), kLimits | kCleansNan | kTestsFinite},
    {"isinf", test, UNARY(std::isinf(a)), kLimits | kTestsFinite},
    {"signbit", test, UNARY(std::signbit(a)), kLimits},
    {"logical_not", test, UNARY(a == 0), kLimits},
    {"logical_and", test, BINARY(a != 0 && b != 0), kLimits},
    {"logical_or", test, BINARY(a != 0 || b != 0), kLimits},
    {"logical_xor", test, BINARY((a != 0) != (b != 0)), kLimits},
    {"floor", whole, UNARY(std::floor(a))},
    {"ceil", whole, UNARY(std::ceil(a))},
    {"trunc", whole, UNARY(std::trunc(a))},
    {"round", whole, UNARY(std::nearbyint(a))},
    {"sign", whole, UNARY((a > 0) - (a < 0)), kLimits},
    {"floordiv", whole, BINARY(std::floor(a / b)), kPole},
    {"truncdiv", whole, BINARY(std::trunc(a / b)), kPole},
    {"bitwise_not", whole, UNARY(~bits_of(a))},
    {"bitwise_and", whole, BINARY(bits_of(a) & bits_of(b))},
    {"bitwise_or", whole, BINARY(bits_of(a) | bits_of(b))},
    {"bitwise_xor", whole, BINARY(bits_of(a) ^ bits_of(b))},
    {"bitwise_right_shift", whole, BINARY(bits_of(a) >> (bits_of(b) & 63))},
    {"fmod", other, BINARY(std::fmod(a, b)), kLimits},
    {"remainder", other, BINARY(floored_remainder(a, b)), kLimits},
    {"pow", other, BINARY(std::pow(a, b)), kPole | kGrows},
    {"cosh", other, UNARY(std::cosh(a)), kGrows},
    {"tan", other, UNARY(std::tan(a))},
    {"atan2", other, BINARY(std::atan2(a, b)), kLimits},
    {"hypot", other, BINARY(std::hypot(a, b))},
    {"copysign", other, BINARY(std::copysign(a, b)), kLimits},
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

  // From the result backwards: the traits that each value has yet to meet.
  std::vector<std::optional<uint64_t>> ahead(instructions.size());
  ahead[result] = 0;
  traits.assign(arguments, 0);
  only_copies = !scatter || !scatter->accumulates;
  for (size_t i = instructions.size(); i-- > 0;) {
    const Instruction& one = instructions[i];
    const std::optional<uint64_t> later = ahead[i];
    if (!later) continue;
    if (one.code == Code::load) traits[one.argument] |= *later;
    const Function* function = one.function;
    const bool opaque = one.code == Code::unknown || one.code == Code::reorder;
    const uint64_t own = opaque ? kPole : function != nullptr ? function->traits : 0;
    all_traits |= own;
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
