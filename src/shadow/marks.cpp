#include "shadow/marks.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <numeric>

#include "shadow/each.h"
#include "shadow/elements.h"

namespace halfwatch::detail {
namespace {

// A code is an error times this, in bf16, which spans 1e-68 to 1e8. It is 0 for a sound element,
// and infinite if the error is larger or not known.
constexpr double kScale = 0x1p100;

at::Tensor packed_bits(const at::Tensor& flags) {
  const at::Tensor padded =
      at::zeros({(flags.numel() + 7) / 8 * 8}, flags.options().dtype(at::kBool));
  padded.narrow(0, 0, flags.numel()).copy_(flags);
  return padded.view(at::kLong).mul_(kPacksBytes).bitwise_right_shift_(56).to(at::kByte);
}

at::Tensor unpacked_bits(const at::Tensor& bits, int64_t count) {
  const at::Tensor values =
      at::full({8}, 1, bits.options()).bitwise_left_shift_(at::arange(8, bits.options()));
  return bits.unsqueeze(1).bitwise_and(values).view(-1).narrow(0, 0, count).to(at::kBool);
}

bool is_listed(const at::Tensor& places) { return places.scalar_type() == at::kInt; }

void decode(const at::Tensor& places, const at::Tensor& codes, const at::Tensor& all) {
  if (!places.defined()) {
    all.copy_(codes);
    return;
  }
  const at::Tensor off =
      is_listed(places) ? places.to(at::kLong) : unpacked_bits(places, all.numel());
  if (codes.defined()) {
    is_listed(places) ? all.put_(off, codes) : all.masked_scatter_(off, codes);
  } else {
    is_listed(places) ? all.index_fill_(0, off, HUGE_VAL) : all.masked_fill_(off, HUGE_VAL);
  }
}

/// Says how many of a chunk's places come before one, for places that are asked for in order.
class Ranks {
 public:
  explicit Ranks(const at::Tensor& places) : places_(places.defined() ? places.cpu() : places) {}

  /// Absent if it is not among them.
  std::optional<int64_t> of(int64_t place) {
    if (!places_.defined()) return place;
    if (is_listed(places_)) {
      const std::span listed(places_.const_data_ptr<int32_t>(), places_.numel());
      const auto found = std::ranges::lower_bound(listed, place);
      if (found == listed.end() || *found != place) return std::nullopt;
      return found - listed.begin();
    }
    const std::span bits(places_.const_data_ptr<uint8_t>(), places_.numel());
    for (; byte_ < place / 8; ++byte_) before_ += std::popcount(bits[byte_]);
    const unsigned bit = 1U << static_cast<unsigned>(place % 8);
    if ((bits[byte_] & bit) == 0) return std::nullopt;
    return before_ + std::popcount(bits[byte_] & (bit - 1));
  }

 private:
  at::Tensor places_;
  int64_t byte_ = 0;
  int64_t before_ = 0;  // in the bytes before that one
};

}  // namespace

at::Tensor Marks::encode(const at::Tensor& off, const at::Tensor& truth, const at::Tensor& actual) {
  const auto code = [](const auto& off, const auto& truth, const auto& actual) {
    constexpr double kLeast = std::numeric_limits<float>::min();
    const auto error = (truth - actual) * kScale;
    const auto known = where(abs(error) < kLeast, kLeast, error);
    return where(off > 0.0, where(abs(error) < kWideLimit, known, HUGE_VAL), 0.0);
  };
  return each(code, off, truth, actual).to(at::kFloat).to(at::kBFloat16);
}

bool Marks::add(int64_t begin, const at::Tensor& codes, double slack) {
  constexpr int64_t kPerChunk = 512;  // two tensors
  const bool has_errors = codes.is_floating_point();
  const at::Tensor bits = has_errors ? codes.view(at::kShort) : codes;
  const auto count = bits.count_nonzero().item<int64_t>();
  if (count == 0) return true;
  Chunk chunk{begin, begin + codes.numel(), {}, {}};
  const bool few = count * 32 < codes.numel();
  const bool most = count * 2 > codes.numel();
  const int64_t code_bytes = (most ? codes.numel() : count) * codes.element_size();
  const bool coded = has_errors && bytes_ + code_bytes + (elements_ - begin) / 8 < room_;
  if (coded && most) {
    chunk.codes = codes.clone();
  } else {
    const at::Tensor places = few || coded ? bits.nonzero().view(-1) : at::Tensor();
    chunk.places = few ? places.to(at::kInt) : packed_bits(bits);
    if (coded) chunk.codes = codes.index_select(0, places);
    bytes_ += static_cast<int64_t>(chunk.places.nbytes());
  }
  if (coded) slack_ = std::max(slack_, slack);
  has_unknown_ = has_unknown_ || !coded || std::isinf(chunk.codes.amax().item<float>());
  bytes_ += kPerChunk + (coded ? code_bytes : 0);
  chunks_.push_back(std::move(chunk));
  return bytes_ <= room_;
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
    const at::Tensor all = at::zeros({end - begin}, at::device(device_).dtype(at::kBFloat16));
    for (const Chunk& chunk : chunks)
      decode(chunk.places, chunk.codes, all.slice(0, chunk.begin - begin, chunk.end - begin));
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
  const at::Tensor codes = codes_of(block, last);
  if (!codes.defined()) return std::nullopt;
  const at::Tensor errors = in_fp64(codes);
  const double most = std::min(bound, kWideLimit);
  if (exact()) return Estimate{actual.add(errors, 1 / kScale)};
  const at::Tensor sizes = errors.abs();
  if (sizes.amax().item<double>() == 0) return Estimate{actual};
  if (!(slack_ < most)) return Estimate{actual, sizes.sign_().mul_(most)};
  const at::Tensor slack = sizes.sign().mul_(slack_);
  if (has_unknown_) {
    slack.add_(sizes.eq_(HUGE_VAL), most - slack_);
    errors.nan_to_num_(0, 0, 0);
  }
  const bool sure = slack.amax().item<double>() == 0;
  return Estimate{actual.add(errors, 1 / kScale), sure ? at::Tensor() : slack};
}

bool Marks::correct(std::span<const int64_t> offsets, std::span<double> values) const {
  std::vector<size_t> order(offsets.size());
  std::iota(order.begin(), order.end(), 0);
  const auto offset_of = [&](size_t i) { return offsets[i]; };
  if (!std::ranges::is_sorted(offsets)) std::ranges::sort(order, {}, offset_of);
  bool any = false;
  for (auto next = order.begin(); next != order.end();) {
    const auto chunk = std::ranges::upper_bound(chunks_, offsets[*next], {}, &Chunk::end);
    if (chunk == chunks_.end()) break;
    next = std::ranges::lower_bound(next, order.end(), chunk->begin, {}, offset_of);
    if (next == order.end() || offsets[*next] >= chunk->end) continue;
    Ranks ranks(chunk->places);
    const at::Tensor codes = chunk->codes.cpu();
    const std::span errors(codes.const_data_ptr<at::BFloat16>(), codes.numel());
    for (; next != order.end() && offsets[*next] < chunk->end; ++next) {
      const std::optional<int64_t> rank = ranks.of(offsets[*next] - chunk->begin);
      if (!rank || errors[*rank].x == 0) continue;
      values[*next] += static_cast<float>(errors[*rank]) / kScale;
      any = true;
    }
  }
  return any;
}

}  // namespace halfwatch::detail
