#include "shadow/block.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/index.h>
#include <ATen/ops/stack.h>

namespace halfwatch::detail {

Selection Selection::of(std::span<const int64_t> parts) {
  const int64_t count = std::ssize(parts);
  const bool in_a_row = parts.back() - parts.front() + 1 == count;
  return {parts.front(), count, in_a_row ? std::span<const int64_t>() : parts};
}

Block::Block(const Cut& cut, at::IntArrayRef strides, int64_t offset, const Selection& parts)
    : inner_rank_(cut.inner.size()), count_(cut.shared ? 0 : parts.count) {
  const auto stride_of = [&](const Axis& axis) {
    return axis.dim == Axis::kBroadcast ? 0 : strides[axis.dim] * axis.step;
  };
  const Layout layout(cut, strides, offset);
  offset_ = layout.first_of(parts.first);
  // Parts in a row make a box if they fill each axis but the outermost one that they run along.
  int64_t first = parts.first;
  int64_t left = parts.listed.empty() ? count_ : 0;
  for (const Axis& axis : cut.parts | std::views::reverse) {
    const int64_t along = std::min(left, axis.size);
    if (left <= 1 || first % axis.size + along > axis.size || left % along != 0) break;
    sizes_.insert(sizes_.begin(), along);
    strides_.insert(strides_.begin(), stride_of(axis));
    first /= axis.size;
    left /= along;
  }
  if (count_ > 0 && left != 1) {
    sizes_ = strides_ = {};
    firsts_ = at::empty({count_}, at::kLong);
    const std::span firsts(firsts_.mutable_data_ptr<int64_t>(), count_);
    for (int64_t i = 0; i < count_; ++i)
      firsts[i] = layout.first_of(parts.listed.empty() ? parts.first + i : parts.listed[i]);
    offset_ = std::ranges::min(firsts);
    firsts_.sub_(offset_);
  }
  for (const Axis& axis : cut.inner) {
    sizes_.push_back(axis.size);
    strides_.push_back(stride_of(axis));
  }
}

Block Block::narrowed(size_t inner_axis, int64_t first, int64_t count) const {
  Block less = *this;
  const size_t dim = sizes_.size() - inner_rank_ + inner_axis;
  less.offset_ += first * strides_[dim];
  less.sizes_[dim] = count;
  return less;
}

std::optional<Block> Block::transposed() const {
  if (firsts_.defined() || sizes_.size() != 2 || shape() != sizes_ || strides_[0] == 0 ||
      strides_[0] >= strides_[1])
    return std::nullopt;
  Block other = *this;
  std::swap(other.sizes_[0], other.sizes_[1]);
  std::swap(other.strides_[0], other.strides_[1]);
  other.inner_rank_ = 2;
  other.count_ = 0;
  return other;
}

Shape Block::shape() const {
  Shape shape(sizes_.end() - inner_rank_, sizes_.end());
  if (count_ > 0) shape.insert(shape.begin(), count_);
  return shape;
}

int64_t Block::end() const {
  int64_t last = offset_ + (firsts_.defined() ? firsts_.max().item<int64_t>() : 0);
  for (size_t d = 0; d < sizes_.size(); ++d) last += (sizes_[d] - 1) * strides_[d];
  return last + 1;
}

at::Tensor Block::read(const at::Tensor& memory, int64_t shift) const {
  constexpr int64_t kLongPart = 1024;  // an index goes element by element
  if (!firsts_.defined())
    return memory.as_strided(sizes_, strides_, offset_ + shift).reshape(shape());
  // A part is taken to begin at every offset, and the index picks those that do.
  Shape sizes = sizes_;
  Shape strides = strides_;
  sizes.insert(sizes.begin(), firsts_.max().item<int64_t>() + 1);
  strides.insert(strides.begin(), 1);
  const at::Tensor all = memory.as_strided(sizes, strides, offset_ + shift);
  const int64_t each = numel() / count_;
  if (!memory.is_cpu() || each < kLongPart)
    return at::index(all, {std::optional(firsts_.to(memory.device()))});
  std::vector<at::Tensor> parts;
  for (const int64_t first : std::span(firsts_.const_data_ptr<int64_t>(), count_))
    parts.push_back(all[first]);
  return at::stack(parts);
}

void Block::write(const at::Tensor& memory, int64_t shift, const at::Tensor& values) const {
  if (firsts_.defined()) {
    memory.put_(offsets(memory.device()).add(shift), values);
  } else {
    memory.as_strided(sizes_, strides_, offset_ + shift).copy_(values.reshape(sizes_));
  }
}

at::Tensor Block::offsets(c10::Device device) const {
  const auto options = at::device(device).dtype(at::kLong);
  at::Tensor all =
      firsts_.defined() ? firsts_.add(offset_).to(device) : at::full({}, offset_, options);
  for (size_t d = 0; d < sizes_.size(); ++d)
    all = all.unsqueeze(-1).add(at::arange(sizes_[d], options), strides_[d]);
  return all.view(shape());
}

bool Block::for_each_run(c10::function_ref<void(int64_t, int64_t, int64_t)> fn) const {
  if (sizes_.empty() || strides_.back() != 1) return false;
  const int64_t length = sizes_.back();
  for (int64_t run = 0, runs = numel() / length; run < runs; ++run) {
    int64_t offset = offset_;
    int64_t rest = run;
    for (size_t d = sizes_.size() - 1; d-- > 0; rest /= sizes_[d])
      offset += rest % sizes_[d] * strides_[d];
    fn(run * length, offset + (firsts_.defined() ? firsts_.const_data_ptr<int64_t>()[rest] : 0),
       length);
  }
  return true;
}

at::Tensor in_fp64(const at::Tensor& tensor) {
  // Only the way through fp32 is vectorised.
  const bool narrow = tensor.is_floating_point() && tensor.itemsize() < sizeof(float);
  return (narrow && tensor.is_cpu() ? tensor.to(at::kFloat) : tensor).to(at::kDouble);
}

}  // namespace halfwatch::detail
