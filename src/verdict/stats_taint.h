#pragma once

// Suspects that are followed by statistics, since they have no true values to go by or need none.

#include "verdict/origins.h"

namespace halfwatch::detail {

/// What has become of a tainted tensor. It only ever moves down this list.
enum class Use : uint8_t {
  unread,
  tested,       // by isnan or the like, which leave it as it is
  passed_over,  // an op read other elements, or only compared these
  consumed,     // an op took it on, or the program has been seen not to need it
  read_out,     // as a number, which makes it a result
};

struct Taint {
  Provenance provenance;
  Stats stats{};
  Use use = Use::unread;
};

struct StatsTaint : Taint {
  enum class Form : uint8_t {
    mask,     // -Inf where a mask overflowed
    pole,     // Inf or NaN in any precision
    unknown,  // Inf or NaN in place of values that are not known
    zeros,    // that a fault has left behind
  };

  /// A masked logit of -Inf is what the program meant, and what a wider format would give.
  [[nodiscard]] std::optional<Proof> as_result(const Stats& seen) const {
    return masked && only_neg_inf(seen) && seen.neg_inf < seen.numel ? Proof::by_mask(scale)
                                                                     : std::nullopt;
  }

  Form form = Form::unknown;
  bool masked = false;  // its -Inf stand where the program has put a mask
  double scale = 1;     // by which a mask has been multiplied since
  Unknown why{nullptr, Obstacle::not_repeatable};  // its values are not known
};

/// What an op made of such an operand.
struct Consumption {
  Handling handling;
  Stats operand;
  const Stats* output;  // null for integers and booleans
  bool makes_booleans;
  double limit;    // of the output's format
  Kind kind;       // of the origin
  bool from_data;  // a NaN came from outside, and nothing has computed with it yet
};

/// For an origin that is not closed. Carry means that the output has the taint too.
decltype(Outcome::is) rule_on(const StatsTaint& taint, const Consumption& use, const Step* step);

/// Orders suspects by how likely they are to be the cause: the worst, and then the earliest.
std::pair<int, int64_t> blame_priority(const Provenance& provenance, const Stats& stats);

}  // namespace halfwatch::detail
