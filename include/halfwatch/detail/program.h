#pragma once

// A program as repair sees it, and the changes that make it narrow. TorchScript, exported
// programs and ONNX files are all read into a Graph, and written from a Conversion.

#include <halfwatch/detail/scales.h>
#include <halfwatch/detail/tensors.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace halfwatch::detail {

struct Op;

struct Graph {
  /// A tensor, or whatever may hold tensors. Other data is not in the graph.
  struct Value {
    bool container = false;   // no cast can be put on it
    bool external = false;    // the caller gives or gets it, so it is narrow
    bool stays_wide = false;  // the caller gives or gets it in fp32, or it decides a size
    std::string name{};
  };

  struct Node {
    enum class Kind : uint8_t {
      input,
      weight,
      op,
      view,    // its results are, or are parts of, its arguments
      store,   // puts its arguments into its result: a container, or a variable of a branch or loop
      opaque,  // calls code that is not in the graph
    };

    Kind kind = Kind::op;
    std::shared_ptr<const Op> op{};  // only a name, unless it is an op
    bool returns_view = false;
    std::string module{};
    std::string source{};
    std::vector<std::vector<size_t>> args{};  // the values in each argument
    std::vector<size_t> results{};
    size_t loop_end = 0;  // the last node of the outermost loop that it is in

    struct Onnx {
      std::string name;
      std::string op;          // such as "Pow"
      std::string neighbours;  // the same for its like in other layers, where no module says so
      std::string why_fixed;   // of an opaque one
    };
    std::optional<Onnx> onnx{};

    HALFWATCH_API void set_name(std::string name);
    HALFWATCH_API void set_schema(const c10::FunctionSchema& schema);
    /// Makes it an ONNX node, to which the rules for the op `like` apply, if there is one. Any of
    /// its arguments may be a number, and the last says whether the model asks for fp32 there.
    HALFWATCH_API void set_onnx(Onnx node, const c10::FunctionSchema* like);
    /// "aten::pow", or "onnx::Pow".
    [[nodiscard]] std::string op_name() const;
    /// "pow", or "Pow".
    [[nodiscard]] std::string_view short_name() const;
    /// For a size, a dtype or a number, which it takes from a tensor of any dtype.
    [[nodiscard]] bool only_asks() const;
    [[nodiscard]] bool writes(size_t position) const;
  };

  std::vector<Value> values;
  std::vector<Node> nodes;  // in the order of the code
};

struct Conversion {
  enum class Type : uint8_t { other, wide, narrow, narrow_mask };  // `other` is not fp32 at all

  struct Cast {
    size_t position;
    size_t value;
    at::ScalarType dtype;
    bool saturates;  // clamp it to `lowest` first
    bool shared;     // later nodes may use the same cast
    bool unseen;     // no input made the value, which may not be floating-point
  };

  /// Multiplications that bring an operand to the exponent at which the node reads it.
  struct Shift {
    size_t position;
    size_t value;
    at::ScalarType dtype;  // they come after a cast to it, and before a cast from it
    std::vector<double> factors;
    bool shared;
  };

  struct Edit {
    at::ScalarType dtype = at::kFloat;
    std::vector<Cast> casts{};
    std::vector<size_t> masks{};             // the arguments to replace with the number `lowest`
    std::optional<size_t> dtype_position{};  // the argument to replace with `dtype`
    bool borrows_type = false;               // replace the node with `args[0].to(dtype)`
    std::vector<Shift> shifts{};
    std::map<size_t, int> numbers{};  // the exponents of arguments that are numbers
    std::vector<size_t> epsilons{};   // those that must not round to zero
    int lift = 0;                     // replace a mean with its sum times 2^lift over its count
  };

  at::ScalarType narrow = at::kHalf;
  double lowest = 0;             // a mask's value
  std::vector<Type> types;       // of each value
  std::vector<Edit> edits;       // of each node
  std::vector<int> exponents{};  // of each value, if it is rescaled

  [[nodiscard]] bool is_narrow(size_t value) const { return types.at(value) >= Type::narrow; }
  [[nodiscard]] int exponent(size_t value) const {
    return exponents.empty() ? 0 : exponents.at(value);
  }
  /// An fp32 weight in the dtype and at the exponent of that value.
  [[nodiscard]] HALFWATCH_API at::Tensor stored(const at::Tensor& weight, size_t value) const;
};

/// Gets a node that has run. `args` has a value for each of the node's, and `results` too unless it
/// is a store. An ONNX node's further results are values inside it, which have its dtype.
using Observe = std::function<void(size_t node, c10::ArrayRef<c10::IValue> args,
                                   c10::ArrayRef<c10::IValue> results)>;

/// Calls a program on the input with that number. A stateful one gets them in order.
using Runner = std::function<Tensors(size_t input)>;

/// Each Runner starts from the program's own state, and leaves that and the inputs as they are.
struct Program {
  Graph graph;
  size_t inputs = 0;  // that the user gave
  /// After those come inputs at the limits of the sizes that it declares, named as "x.shape[1] =
  /// 8".
  std::vector<std::string> limits{};
  /// If any size is free, these are its names, and kSteps inputs come last (see verify.h).
  std::string free_sizes{};
  bool beyond_limits = false;  // a size may be larger than on any input
  /// In fp32, showing each node once it has run.
  std::function<Runner(const Observe&)> observed{};
  /// Rewritten, on narrow inputs.
  std::function<Runner(const Conversion&)> written{};
  /// If it is to be rescaled.
  Solver solver{};
};

}  // namespace halfwatch::detail
