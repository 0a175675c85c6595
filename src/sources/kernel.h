#pragma once

// A compiled kernel, as its probe describes it.

#include <deque>
#include <span>
#include <variant>

#include "core/formula.h"
#include "ops/op.h"

namespace halfwatch::detail {

/// What a probe passes at one run.
struct Bindings {
  std::span<const at::Tensor> tensors;
  std::span<const double> sizes;
};

/// An argument of one of a kernel's ops, with places for what only a run knows.
struct Template {
  enum class Kind : uint8_t { value, size, tensor, view, list };

  /// Without `views`, which take time to make, each has its whole tensor in its place.
  [[nodiscard]] c10::IValue fill(const Bindings& bindings, bool views = true) const;

  Kind kind = Kind::value;
  c10::IValue value{};
  size_t slot = 0;
  c10::TypePtr type{};            // of a list's items, or of a size
  std::vector<Template> items{};  // of a list; of a view its shape, its strides and its offset
};

struct CompiledKernel {
  /// A tensor that the kernel stores, or a library's op that it calls past the dispatcher.
  struct Part {
    const Op* op;
    const Place* place;
    std::vector<Template> arguments;
    std::vector<size_t> results;  // among the tensors that are passed after the kernel
  };

  /// The same for the same text, and never destroyed, since reports point to its ops. Throws Error
  /// for a text that is no description.
  static const CompiledKernel& described_by(std::string_view text);

  std::vector<Part> parts;
  const Place* dispatched = nullptr;  // set in place of parts, if the hook sees its ops anyway
  std::vector<std::pair<size_t, std::string>> weights;
  std::vector<size_t> written;   // among the tensors before it
  bool in_place = false;         // it may read one of those
  std::vector<size_t> released;  // among the tensors after it: those that it was the last to read
  size_t tensors_before = 0;
  size_t tensors_after = 0;
  size_t sizes = 0;

  std::deque<Place> places;
  std::deque<Op> ops;
  std::deque<Formula> formulas;
};

}  // namespace halfwatch::detail
