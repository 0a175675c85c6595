#pragma once

// What "verified" means, for graphs and for eager modules. It may change in any release.

#include <halfwatch/detail/tensors.h>
#include <halfwatch/repair.h>

#include <optional>
#include <string>
#include <vector>

namespace halfwatch::detail {

/// Throws Error unless a repair can be made with these.
HALFWATCH_API void check_repair(at::ScalarType dtype, const RepairOptions& options, size_t inputs);

/// How far a narrow program's outputs are from the fp32 ones, at worst over some inputs.
struct HALFWATCH_API Deviation {
  /// With `masks`, places that are as low as a mask in both formats agree. `made_up` names an input
  /// of repair's own making.
  void add(const Tensors& got, const Tensors& want, at::ScalarType narrow, bool masks,
           const std::string& made_up = "");
  /// Whether all is within the tolerance, and the given inputs' outputs are within `aim`.
  [[nodiscard]] bool within(double tolerance, double aim) const;
  /// "the result is 3% from fp32", of whatever is furthest off.
  [[nodiscard]] std::string text() const;

  double error = 0;  // of a whole output, on the given inputs

 private:
  double worst_ = 0;  // the tolerance that it needs
  std::string where_ = "the result equals fp32's";
};

/// A search that used up the tolerance on the given inputs would exceed it on others. So it aims
/// lower, as far as `widest`, the error with everything in fp32, allows. That is absent
/// before there is a search.
HALFWATCH_API double aim_for(at::ScalarType narrow, double tolerance,
                             std::optional<double> widest = {});

/// The tensor, cut or repeated to that shape. Integers that count along a dimension count on.
/// Values are rounded to `narrow`, so that any error is the program's.
HALFWATCH_API at::Tensor resized(const at::Tensor& tensor, at::IntArrayRef shape,
                                 at::ScalarType narrow);

/// What grows with an input's size shows on so many inputs, each twice as long as the last.
inline constexpr size_t kSteps = 3;

/// Where those start for a given size, so that the last is not much larger.
HALFWATCH_API int64_t first_step(int64_t size);

/// Whether the peaks of one value on those inputs say that it grows with them.
HALFWATCH_API bool grows(const std::vector<double>& peaks);

/// Whether an op such as "aten::sum" can make its result grow with a size, or casts one that does.
HALFWATCH_API bool may_grow(std::string_view op);

/// For a program that declares no sizes: those that differ among its calls are taken to be free.
struct HALFWATCH_API Steps {
  Steps(const std::vector<Tensors>& calls, at::ScalarType narrow);

  size_t source = 0;           // the call that they are made from
  std::vector<Tensors> steps;  // none if no size differs
  std::string sizes;           // "size 1 of tensor 1"
};

// Lines of Plan::covered. The second is for sizes with no limit at which the program was run.
HALFWATCH_API std::string covered_by_inputs(size_t count);
HALFWATCH_API std::string covered_by_growth(const std::string& sizes);

/// Whether a few elements stand far above the rest, as a transformer's huge activations do.
HALFWATCH_API bool has_outlier(const at::Tensor& tensor, double largest);

/// Whether the last bits of a large operand decide what an op such as "aten::sin" gives.
HALFWATCH_API bool needs_digits(std::string_view op);

/// Fills in the entries and the advice of a plan that has its submodules. `modules` has all paths.
HALFWATCH_API void account_for_submodules(Plan& plan, const std::vector<std::string>& modules);

}  // namespace halfwatch::detail
