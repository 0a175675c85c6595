#include "cli/conversion.h"

#include <halfwatch/detail/forecast.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "core/thresholds.h"
#include "inputs/dtypes.h"

namespace halfwatch::cli {
namespace {

namespace jit = torch::jit;

/// A trace has a stack of "file(line): function" where a script has its code.
bool is_scripted(const jit::Node& node) {
  const jit::SourceRange range =
      node.sourceRange().findSourceRangeThatGenerated().value_or(node.sourceRange());
  return range.source() && range.source()->starting_line_no() > 0 &&
         range.text().str().find("): ") == std::string::npos;
}

void paired_dtype(jit::Stack& stack) {
  const c10::IValue narrow = jit::pop(stack);
  const bool is_wide = jit::pop(stack).toTensor().scalar_type() == at::kFloat;
  jit::push(stack, is_wide ? narrow : c10::IValue(at::kFloat));
}

void beside(jit::Stack& stack) {
  const at::ScalarType narrow = jit::pop(stack).toScalarType();
  const bool mixed =
      std::ranges::count(jit::pop(stack).toTensorVector(), narrow, &at::Tensor::scalar_type) > 0;
  at::Tensor operand = jit::pop(stack).toTensor();
  jit::push(stack, mixed && operand.scalar_type() == at::kFloat ? operand.to(narrow) : operand);
}

class Converter {
 public:
  Converter(at::ScalarType dtype, TracedCasts casts) : dtype_(dtype), casts_(casts) {}

  void convert(const c10::IValue& value) {
    std::ranges::move(convert_tensors(value, dtype_), std::back_inserter(converted.lossy));
  }

  void convert(jit::Block& block) {
    for (jit::Node* node : block.nodes()) {
      for (jit::Block* inner : node->blocks()) convert(*inner);
      if (node->kind() == c10::prim::Constant) {
        convert_constant(*node);
      } else if (c10::elementSize(dtype_) == 2 && !is_scripted(*node)) {
        convert_arguments(*node);
      }
    }
  }

  Converted converted;

 private:
  /// Tracing and freezing put tensors into the code.
  void convert_constant(jit::Node& node) {
    const auto value = jit::toIValue(node.output());
    if (!value || is_number(*value)) return;
    convert(*value);
    if (value->isTensor()) node.output()->inferTypeFrom(value->toTensor());
  }

  /// This is how a trace holds a Python number. It promotes nothing, and no conversion rounds it.
  static bool is_number(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().dim() == 0 &&
           value.toTensor().scalar_type() == at::kDouble;
  }

  /// A trace has the answers that fp32 gave to `x.dtype` and to `finfo(x.dtype)`.
  void convert_arguments(jit::Node& node) {
    static const jit::RegisterOperators operators(
        {jit::Operator("halfwatch::paired_dtype(Tensor x, int narrow) -> int", paired_dtype,
                       c10::AliasAnalysisKind::FROM_SCHEMA),
         jit::Operator("halfwatch::beside(Tensor x, Tensor[] operands, int narrow) -> Tensor",
                       beside, c10::AliasAnalysisKind::CONSERVATIVE)});
    const c10::FunctionSchema* schema = node.maybeSchema();
    if (schema == nullptr) return;
    jit::Graph& graph = *node.owningGraph();
    const jit::WithInsertPoint here(&node);
    if (casts_ == TracedCasts::paired && detail::wants_one_dtype(schema->name())) cast_back(node);
    for (size_t i = 0; i < std::min(node.inputs().size(), schema->arguments().size()); ++i) {
      const auto value = jit::toIValue(node.input(i));
      if (!value) continue;
      if (value->isDouble() || is_number(*value)) {
        const double number =
            value->isDouble() ? value->toDouble() : value->toTensor().item<double>();
        if (std::abs(number) < detail::kWideLimit || std::isinf(number)) continue;
        const double limit =
            std::copysign(dtype_ == at::kHalf ? double{std::numeric_limits<at::Half>::max()}
                                              : double{std::numeric_limits<at::BFloat16>::max()},
                          number);
        node.replaceInput(
            i, graph.insertConstant(value->isDouble() ? c10::IValue(limit)
                                                      : value->toTensor().new_full({}, limit)));
      } else if (schema->arguments()[i].name() == "dtype" && value->isInt() &&
                 value->toScalarType() == at::kFloat) {
        const bool moves = node.kind() == c10::aten::to && schema->argumentIndexWithName("layout");
        converted.guessed |= !moves;
        if (moves) {  // to a device, in the dtype that it has
          node.replaceInput(i, graph.insert(c10::prim::dtype, {node.input(0)}));
        } else if (casts_ == TracedCasts::narrow) {
          node.replaceInput(i, graph.insertConstant(dtype_));
        } else if (node.kind() == c10::aten::to) {
          node.replaceInput(i, graph.insert(c10::Symbol::fromQualString("halfwatch::paired_dtype"),
                                            {node.input(0), dtype_}));
        }
      }
    }
  }

  /// A cast back that the source makes only in a narrow dtype is not in the trace.
  void cast_back(jit::Node& node) const {
    jit::Graph& graph = *node.owningGraph();
    std::vector<jit::Value*> operands;
    std::ranges::copy_if(node.inputs(), std::back_inserter(operands), [](jit::Value* input) {
      return input->type()->kind() == c10::TensorType::Kind;
    });
    jit::Value* all =
        graph.insertNode(graph.createList(c10::TensorType::get(), operands))->output();
    for (jit::Value* operand : operands) {
      node.replaceInputWith(operand, graph.insert(c10::Symbol::fromQualString("halfwatch::beside"),
                                                  {operand, all, dtype_}));
    }
  }

  at::ScalarType dtype_;
  TracedCasts casts_;
};

}  // namespace

Originals convert_tensors(const c10::IValue& value, at::ScalarType dtype) {
  Originals lossy;
  inputs::for_each_tensor_once(value, [&](const at::Tensor& tensor) {
    if (!tensor.is_floating_point() || tensor.scalar_type() == dtype) return;
    if (detail::loses_small_values(tensor, dtype))
      lossy.emplace_back(tensor, tensor.variable_data());
    tensor.set_data(tensor.detach().to(dtype));
  });
  return lossy;
}

Converted convert_module(const jit::Module& module, at::ScalarType dtype, TracedCasts casts) {
  Converter converter(dtype, casts);
  converter.convert(module._ivalue());
  for (jit::Function* function : module._ivalue()->compilation_unit()->get_functions()) {
    if (const auto* scripted = jit::tryToGraphFunction(*function))
      converter.convert(*scripted->graph()->block());
  }
  return std::move(converter.converted);
}

}  // namespace halfwatch::cli
