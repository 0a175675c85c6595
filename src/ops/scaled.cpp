// Matmuls of fp8 with scales, and grouped matmuls. Their kernels have no fp64, so a replay uses a
// reference.

#include <ATen/ops/zeros.h>
#include <halfwatch/error.h>

#include "ops/contract.h"

namespace halfwatch::detail {
namespace {

int64_t blocks_in(int64_t size, int64_t block) { return (size + block - 1) / block; }

/// Scales of 32 elements each, from the tiles of 128 by 4 in which a GPU wants them.
at::Tensor unswizzled(const at::Tensor& scales, int64_t rows, int64_t depth) {
  const int64_t across = blocks_in(blocks_in(depth, 32), 4);
  return scales.reshape({blocks_in(rows, 128), across, 32, 4, 4})
      .permute({0, 3, 2, 1, 4})
      .reshape({-1, 4 * across});
}

/// `matrix`, which is summed along its last dimension, times its scales. `side` is 0 for the left.
at::Tensor dequantized(const Op& op, Arguments args, size_t side, const at::Tensor& matrix) {
  enum Recipe : uint8_t { kByTensor, kByRow, kBy16, kBy32, kBy128, kBy128Squared };
  const auto of_side = [&](const std::string& name) {
    return op.argument(args, name + "ab"[side]);
  };
  const c10::IValue given = of_side("scale_");
  if (given.isNone()) return matrix;
  if (given.isList() && given.toListRef().size() != 1)
    throw Error("scales of scales have no reference");
  at::Tensor scales = (given.isList() ? given.toListRef()[0] : given).toTensor().to(matrix.dtype());
  const int64_t rows = matrix.size(-2);
  const int64_t depth = matrix.size(-1);
  if (scales.numel() == 1) return matrix.mul(scales.flatten()[0]);
  if (scales.numel() * depth == matrix.numel())
    return matrix.mul(scales.reshape(matrix.sizes().slice(0, matrix.dim() - 1)).unsqueeze(-1));
  if (matrix.dim() != 2) throw Error("these scales have no reference");

  // `_scaled_mm` has no recipe: its scales lie as their matrix does, or are swizzled.
  const int64_t recipe = given.isList() ? of_side("recipe_").toIntVector().at(0) : -1;
  const bool by_32 =
      given.isList() ? recipe == kBy32 : scales.numel() >= rows * blocks_in(depth, 32);
  if (by_32 && (!given.isList() || of_side("swizzle_").toIntVector().at(0) != 0)) {
    scales = unswizzled(scales, rows, depth);
  } else if (recipe == kBy128Squared || (recipe < 0 && side == 1)) {
    scales = scales.t();
  }
  if (scales.size(0) < rows) scales = scales.repeat_interleave(128, 0);
  const at::Tensor each = scales.repeat_interleave(by_32 ? 32 : 128, 1);
  return matrix.mul(each.narrow(0, 0, rows).narrow(1, 0, depth));
}

/// `ends` says where each group ends, along the dimension that lacks a batch.
at::Tensor grouped_product(const at::Tensor& left, const at::Tensor& right,
                           const at::Tensor& ends) {
  const bool by_depth = left.dim() == 2 && right.dim() == 2;
  at::Tensor result =
      at::zeros({by_depth ? ends.numel() : 1, left.size(-2), right.size(-1)}, left.options());
  for (int64_t group = 0, begin = 0; group < ends.numel(); ++group) {
    const auto end = ends[group].item<int64_t>();
    const auto part = [&](const at::Tensor& of, int64_t dim) { return of.slice(dim, begin, end); };
    if (by_depth) {
      result[group].copy_(part(left, 1).mm(part(right, 0)));
    } else if (left.dim() == 2) {
      part(result[0], 0).copy_(part(left, 0).mm(right[group]));
    } else {
      part(result[0], 1).copy_(left[group].mm(part(right, 1)));
    }
    begin = end;
  }
  return by_depth ? result : result[0];
}

/// The argument that is the left matrix. `_scaled_addmm` has its addend before it.
size_t left_of(const Op& op) { return op.is(kAddsBias) ? 1 : 0; }

class ScaledMatmul final : public Contraction {
  [[nodiscard]] Range output(const OpCall& call) const override {
    const size_t first = left_of(call.op);
    if (call.inputs.size() < first + 2)
      return OpModel::output(call);  // NOLINT(*-parent-virtual-call)
    Range left = call.at(first);
    left.off = std::min(left.off, left.off_in_a_row);
    Range result = weighted_sum({left, call.at(first + 1)}, call.inputs[first]->shape.back());
    const Range scale = product_of(call.named("scale_a", 1), call.named("scale_b", 1));
    const Range addend =
        first > 0 ? product_of(call.at(0), call.named("beta", 1)) : call.named("bias", 0);
    result = sum_of(as_data(product_of(product_of(result, scale), call.named("alpha", 1))), addend);
    result.cancels = true;
    if (c10::elementSize(call.output.dtype) == 1)
      result = product_of(result, reciprocal_of(call.named("scale_result", 1)));
    return abrupt(result, {call.named("offs", 0)});
  }

  [[nodiscard]] Inner inner(const OpCall& /*call*/) const override { return Inner::fits; }

  /// The result's scale counts only if that is fp8, which a replay's arguments no longer say.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    Split split = by_row(call).value_or(unsplit(call));
    const auto place = call.op.find("scale_result");
    if (place && c10::elementSize(call.output.dtype) > 1)
      split.adapt = [place](auto& args, auto /*parts*/) { args[*place] = c10::IValue(); };
    return split;
  }

  [[nodiscard]] std::vector<at::Tensor> run(const Op& op, Arguments args) const override {
    const size_t first = left_of(op);
    if (args[first].toTensor().element_size() == 1) return OpModel::run(op, args);
    const c10::IValue& ends = op.argument(args, "offs");
    const c10::IValue& summed_dims = op.argument(args, "contraction_dim");
    if (summed_dims.isList() && !summed_dims.toListRef().empty() &&
        summed_dims.toIntVector() != std::vector<int64_t>{1, 0})
      throw Error("this contraction has no reference");
    const at::Tensor left = dequantized(op, args, 0, args[first].toTensor());
    const at::Tensor right = dequantized(op, args, 1, args[first + 1].toTensor().mT()).mT();
    at::Tensor product =
        ends.isTensor() ? grouped_product(left, right, ends.toTensor()) : left.matmul(right);
    if (const c10::IValue& bias = op.argument(args, "bias"); bias.isTensor())
      product += bias.toTensor();
    if (const c10::IValue& scale = op.argument(args, "scale_result"); scale.isTensor())
      product /= scale.toTensor();
    if (first == 0) return {product};
    product *= op.argument(args, "alpha").toScalar();
    const at::Scalar beta = op.argument(args, "beta").toScalar();
    return {beta.equal(0) ? product : product.add(args[0].toTensor(), beta)};
  }

  /// By the rows of each block of columns, if scales are by tensor or by row.
  static std::optional<Split> by_row(const OpCall& call) {
    constexpr int64_t kMostWeights = int64_t{1} << 18;
    if (call.op.find("offs") || call.op.is(kAddsBias) || call.inputs.size() < 2)
      return std::nullopt;
    const int64_t rows = call.output.shape[0];
    const int64_t columns = call.output.shape[1];
    const int64_t depth = call.inputs[0]->shape[1];
    int64_t width = std::clamp<int64_t>(kMostWeights / depth, 1, columns);
    while (columns % width != 0) --width;
    const auto by_rows = [&](int64_t dim) {
      return Axes{{columns / width, Axis::kBroadcast}, {rows, dim}};
    };
    const auto by_columns = [&](int64_t dim) {
      return Axes{{columns / width, dim, width}, {rows, Axis::kBroadcast}};
    };
    Split split({{{columns / width, 1, width}, {rows, 0}}, {{width, 1}}});
    split.group = rows;
    for (const Operand* input : call.inputs) {
      const int64_t last = input->rank() - 1;
      if (input->position == 0) {
        split.inputs.push_back({by_rows(0), {{depth, 1}}});
      } else if (input->position == 1) {
        split.inputs.push_back({by_columns(1), {{depth, 0}, {width, 1}}, /*shared=*/true});
      } else if (input->numel == 1) {
        split.inputs.push_back(uncut(*input, split.parts));
      } else if (input->position == 2 && input->numel == rows && input->shape[0] == rows) {
        split.inputs.push_back({by_rows(0), {}});
      } else if (input->position > 2 && input->numel == columns && input->shape[last] == columns) {
        split.inputs.push_back({by_columns(last), {{width, last}}, /*shared=*/true});
      } else {
        return std::nullopt;
      }
    }
    return split;
  }
};

}  // namespace

void add_scaled_family(OpTable& table) {
  table.add("_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _grouped_mm", kMixes,
            ScaledMatmul());
  table.add("_scaled_addmm", kMixes | kAddsBias, ScaledMatmul());
  // Each block's scale is rounded up, so nothing overflows. Only a GPU has the kernels.
  table.add("_quantize_tensor _quantize_tensor_dual", kUnrepeatable | kAuxiliary,
            Kernel(Handling::shows, [](const OpCall& call) {
              return abrupt(within(limits(Format::e4m3fn).max), {call.at(0)});
            }));
}

}  // namespace halfwatch::detail
