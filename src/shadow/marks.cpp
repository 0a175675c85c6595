#include "shadow/marks.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "shadow/elements.h"

namespace halfwatch::detail {
namespace {

// The code of a sound element is 0. From kNoError, the others go up and down in kSteps.
constexpr int kUnknownError = 1;
constexpr int kNoError = 128;
constexpr int kSteps = 126;

at::Tensor packed_bits(const at::Tensor& flags) {
  const at::Tensor padded = at::zeros({(flags.numel() + 7) / 8 * 8}, flags.options());
  padded.narrow(0, 0, flags.numel()).copy_(flags);
  return padded.view(at::kLong).mul_(kPacksBytes).bitwise_right_shift_(56).to(at::kByte);
}

at::Tensor unpacked_bits(const at::Tensor& bits, int64_t count) {
  const at::Tensor values =
      at::full({8}, 1, bits.options()).bitwise_left_shift_(at::arange(8, bits.options()));
  return bits.unsqueeze(1).bitwise_and(values).view(-1).narrow(0, 0, count).to(at::kBool);
}

}  // namespace

bool Marks::add(int64_t begin, const at::Tensor& off, const at::Tensor& errors, double slack) {
  constexpr int64_t kPerChunk = 512;  // two tensors
  const auto count = off.count_nonzero().item<int64_t>();
  if (count == 0) return true;
  Chunk chunk{begin, begin + off.numel(), {}, {}};
  const bool few = count * 32 < off.numel();
  const bool has_room = bytes_ + count + (elements_ - begin) / 8 < room_;
  const bool coded = errors.defined() && has_room;
  const at::Tensor places = few || coded ? off.nonzero().view(-1) : at::Tensor();
  chunk.places = few ? places.to(at::kInt) : packed_bits(off);
  if (coded) {
    const at::Tensor some = errors.take(places);
    chunk.most = std::max(some.abs().amax().item<double>(), std::numeric_limits<double>::min());
    chunk.codes = some.div_(chunk.most).mul_(kSteps).round_().add_(kNoError).to(at::kByte);
    most_ = std::max(most_, chunk.most);
    slack_ = std::max(slack_, slack);
  }
  bytes_ += kPerChunk + static_cast<int64_t>(chunk.places.nbytes()) + (coded ? count : 0);
  chunks_.push_back(std::move(chunk));
  return bytes_ <= room_;
}

/// In steps that all chunks share.
void Marks::decode(const Chunk& chunk, const at::Tensor& codes) const {
  const bool listed = chunk.places.scalar_type() == at::kInt;
  const at::Tensor off =
      listed ? chunk.places.to(at::kLong) : unpacked_bits(chunk.places, codes.numel());
  if (!chunk.codes.defined()) {
    static_assert(kUnknownError == 1);
    listed ? codes.index_fill_(0, off, kUnknownError) : codes.copy_(off);
    return;
  }
  const at::Tensor steps = chunk.codes.to(at::kFloat).sub_(kNoError).mul_(chunk.most / most_);
  const at::Tensor shared = steps.round_().add_(kNoError).to(at::kByte);
  listed ? codes.put_(off, shared) : codes.masked_scatter_(off, shared);
}

at::Tensor Marks::codes_of(const Block& block, Decoded& last) const {
  constexpr int64_t kLongestStretch = int64_t{1} << 25;
  constexpr int64_t kPage = 1 << 16;
  if (!last.codes.defined() || block.begin() < last.begin ||
      block.end() > last.begin + last.codes.numel()) {
    int64_t begin = block.begin() / kPage * kPage;
    int64_t end = std::max(std::min(block.end() + kPage, elements_), block.end());
    const std::ranges::subrange chunks(std::ranges::upper_bound(chunks_, begin, {}, &Chunk::end),
                                       std::ranges::lower_bound(chunks_, end, {}, &Chunk::begin));
    if (!chunks.empty()) {
      begin = std::min(begin, chunks.front().begin);
      end = std::max(end, chunks.back().end);
    }
    if (end - begin > kLongestStretch) return {};
    const at::Tensor all = at::zeros({end - begin}, at::device(device_).dtype(at::kByte));
    for (const Chunk& chunk : chunks)
      decode(chunk, all.slice(0, chunk.begin - begin, chunk.end - begin));
    last = {begin, all};
  }
  return block.read(last.codes, -last.begin);
}

at::Tensor Marks::off_in(const Block& block) const {
  Decoded none;
  const at::Tensor codes = codes_of(block, none);
  return codes.defined() ? codes.to(at::kBool) : codes;
}

std::optional<Estimate> Marks::true_values(const Block& block, const at::Tensor& actual,
                                           double bound, Decoded& last) const {
  const at::Tensor bytes = codes_of(block, last);
  if (!bytes.defined()) return std::nullopt;
  if (bytes.amax().item<int>() == 0) return Estimate{actual};
  const at::Tensor codes = bytes.to(at::kDouble);
  const double most = std::min(bound, kWideLimit);
  const double step = most_ / kSteps;  // a code has been rounded twice
  if (!(step + slack_ < most)) return Estimate{actual, codes.sign_().mul_(most)};
  const at::Tensor coded = codes.clone().gt_(kUnknownError);
  const at::Tensor slack = codes.clone().eq_(kUnknownError).mul_(most);
  return Estimate{actual.addcmul(codes.sub_(kNoError), coded, step),
                  slack.add_(coded, step + slack_)};
}

}  // namespace halfwatch::detail
