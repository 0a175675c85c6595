#pragma once

#include <stdexcept>

#define HALFWATCH_API __attribute__((visibility("default")))

namespace halfwatch {

/// A bad option, a bad file or a failure of halfwatch's own. An op's exception is never wrapped.
class HALFWATCH_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace halfwatch
