#pragma once

// Suspects that are followed by statistics, since they have no true values to go by or need none.

#include "verdict/docket.h"

namespace halfwatch::detail {

/// What has become of a suspect tensor. It only ever moves down this list.
enum class Use : uint8_t {
  unread,
  tested,       // by isnan or the like, which leave it as it is
  passed_over,  // an op read other elements, or only compared these
  consumed,     // an op took it on, or the program has been seen not to need it
  read_out,     // as a number, which makes it a result
};

struct Suspect {
  Lead lead;
  Stats stats;
  Use use = Use::unread;
};

struct Marked : Suspect {
  enum class Form : uint8_t {
    mask,     // -Inf where a mask overflowed
    pole,     // Inf or NaN in any precision
    unknown,  // Inf or NaN in place of values that are not known
    zeros,    // that a fault has left behind
  };

  Form form = Form::unknown;
  double scale = 1;  // by which a mask has been multiplied since
};

struct Ruling {
  enum class Action : uint8_t { pass_on, acquit, convict, unsettle, none };

  Action action;
  Effect effect = Effect::none;
  Evidence evidence = Evidence::statistics;
};

/// What an op made of a marked operand. `output` is null for integers and booleans.
struct Consumption {
  uint64_t traits;
  size_t position;
  Stats operand;
  const Stats* output;
  bool makes_booleans;
  double limit;  // of the output's format
};

/// `from_data` if a NaN came from outside and nothing has computed with it yet.
Ruling rule_on(Marked::Form form, Kind kind, double scale, bool from_data, const Consumption& use);

}  // namespace halfwatch::detail
