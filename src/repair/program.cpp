#include <halfwatch/detail/program.h>

#include <algorithm>
#include <cmath>

#include "ops/op.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {

void Graph::Node::set_name(std::string name) {
  op = std::make_shared<Op>(Op{.name = std::move(name)});
}

void Graph::Node::set_schema(const c10::FunctionSchema& schema) {
  op = std::make_shared<Op>(describe(schema));
  returns_view =
      !op->is(kMutates) && std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
        return result.alias_info() != nullptr;
      });
}

void Graph::Node::set_onnx(Onnx node, const c10::FunctionSchema* like) {
  onnx = std::move(node);
  Op made = like != nullptr ? describe(*like) : Op{.name = op_name()};
  made.parameters.resize(args.size());
  for (Parameter& parameter : made.parameters) {
    parameter.dtype = &parameter == &made.parameters.back();
    parameter.number = !parameter.dtype;
  }
  op = std::make_shared<Op>(std::move(made));
}

std::string Graph::Node::op_name() const { return onnx ? std::string(kOnnx) + onnx->op : op->name; }

std::string_view Graph::Node::short_name() const { return onnx ? onnx->op : op->short_name(); }

bool Graph::Node::only_asks() const {
  const bool built_in = op->name.starts_with("aten::") || op->name.starts_with("prim::");
  const auto tensors = std::ranges::count_if(args, [](const auto& arg) { return !arg.empty(); });
  return kind == Kind::op && built_in && results.empty() && tensors < 2 && !op->is(kMutates);
}

bool Graph::Node::writes(size_t position) const {
  return position < op->parameters.size() && op->parameters[position].written;
}

at::Tensor Conversion::stored(const at::Tensor& weight, size_t value) const {
  const NoHookGuard no_hook;
  if (weight.scalar_type() != at::kFloat) return weight.clone();
  const at::Tensor scaled = exponent(value) == 0 ? weight : weight.mul(std::exp2(-exponent(value)));
  if (!is_narrow(value)) return scaled.clone();
  return (types[value] == Type::narrow_mask ? scaled.clamp_min(lowest) : scaled).to(narrow);
}

}  // namespace halfwatch::detail
