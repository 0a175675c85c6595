#pragma once

// A suspect value: where it was born, and the tensors that carry it.

#include <halfwatch/report.h>

#include "verdict/record.h"
#include "verdict/replay.h"

namespace halfwatch::detail {

/// An op with private copies of its operands, for a capture.
struct Snapshot {
  const Op* op;
  std::vector<c10::IValue> args;  // empty if they were lost or too large
  std::optional<at::ScalarType> autocast;
  std::vector<Stats> outputs;
};

struct Origin {
  Finding finding;  // its scope, `before` and `trail` are filled in from the members below
  NamePtr scope;
  std::vector<Record> before;
  std::vector<Record> trail;
  std::optional<Snapshot> snapshot;
  at::ScalarType dtype = at::ScalarType::Undefined;
  int carriers = 0;
  bool convicted = false;
  bool exact = false;     // a pole: infinite in any precision, so its limits are right
  bool sentinel = false;  // written from a literal, perhaps only to be overwritten
  bool copied = false;    // its op only copies or casts
  bool merged = false;    // it joined another origin's trail
  bool detected = false;  // a test gave another answer than it would for the true values
  bool excluded = false;
  bool allowed = false;
};

struct Taint {
  enum class Form : uint8_t {
    special,    // holds Inf or NaN
    saturated,  // holds the format's limit in place of larger values
    zeroed,     // holds zeros in place of other values
  };

  std::shared_ptr<Origin> origin{};  // null for an infinity that is meant, such as a mask
  Form form = Form::special;
  Stats stats{};
  std::vector<Record> trail{};
  std::optional<Shadow> shadow{};  // the true values, where they are known
  double lost = 0;                 // without a shadow: about how large a zeroed value was
  bool matters = false;            // a zeroed tensor that would be wrong as a result
  bool carried = false;            // a plan has held the true values in fp32 since the origin
  bool auxiliary = false;
  bool consumed = false;
  bool passed_over = false;  // an op read other elements of the storage
};

}  // namespace halfwatch::detail
