// Gradients of pooling, resizing and the norms of images, which are replayed by sample or channel.

#include "ops/table.h"

namespace halfwatch::detail {
namespace {

/// Those of pooling, resizing and a group norm's input, in which no sample reads another.
class BySample : public Kernel {
 public:
  using Kernel::Kernel;

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    if (call.output.position > 0 || call.output.rank() < 2) return std::nullopt;
    std::optional<Split> split = by_leading_dims(call, 1);
    if (!split) return split;
    for (size_t i = 1; i < call.inputs.size(); ++i) {
      const Operand& input = *call.inputs[i];
      if (input.rank() > 1) split->inputs[i] = by_dim(input, 0);
    }
    split->adapt = [&op = call.op](auto& args, auto parts) {
      if (const auto samples = op.find("N")) args[*samples] = std::ssize(parts);
      if (const auto shape = op.find("input_size")) {
        std::vector<int64_t> sizes = args[*shape].toIntVector();
        sizes[0] = std::ssize(parts);
        args[*shape] = sizes;
      }
    };
    return split;
  }
};

class GroupNormBackward final : public BySample {
 public:
  using BySample::BySample;

  /// The gradients of the weight and bias go by group. The inputs are the gradient, the images,
  /// their means and reciprocal deviations, and the weight.
  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    if (call.output.rank() > 1 || call.inputs.size() < 4) return coarse;
    const int64_t groups = call.argument("group").toInt();
    const int64_t width = call.output.numel / groups;
    const Cut channels{{{groups, 0, width}}, {{width, 0}}};
    Split split(channels);
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const Operand& input = *call.inputs[i];
      split.inputs.push_back(
          i < 2   ? Cut{{{groups, 1, width}},
                        join({axes_of(input, 0, 1), {{width, 1}}, axes_of(input, 2, input.rank())})}
          : i < 4 ? by_dim(input, 1)
                  : channels);
    }
    split.adapt = [&op = call.op, width](auto& args, auto parts) {
      for (size_t i = 0; i < 4; ++i) {
        const at::Tensor by_sample = args[i].toTensor().transpose(0, 1);
        args[i] = (i < 2 ? by_sample.flatten(1, 2) : by_sample).contiguous();
      }
      if (args[4].isTensor() && args[4].toTensor().defined())
        args[4] = args[4].toTensor().flatten();
      args[op.find("C").value()] = std::ssize(parts) * width;
      args[op.find("group").value()] = std::ssize(parts);
    };
    return split;
  }
};

class BatchNormBackward final : public Kernel {
 public:
  using Kernel::Kernel;

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    return by_whole_channel(call);
  }
};

}  // namespace

void add_image_gradient_family(OpTable& table) {
  table.add("native_batch_norm_backward", 0, BatchNormBackward(Handling::of_gradient));
  table.add("native_group_norm_backward", 0, GroupNormBackward(Handling::of_gradient));
  table.add(
      "avg_pool2d_backward _adaptive_avg_pool2d_backward upsample_nearest2d_backward "
      "upsample_bilinear2d_backward upsample_bicubic2d_backward",
      0, BySample(Handling::of_gradient));
  table.add("max_pool2d_with_indices_backward", kExact,
            BySample(Handling::of_gradient,
                     [](const OpCall& x) { return scattered_sum(x, point(0), x.at(0)); }));
}

}  // namespace halfwatch::detail
