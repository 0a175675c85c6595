#pragma once

// Each parser of ours, with what must hold for any bytes. The property tests feed them seeded
// mutations, and `make fuzz` gives them to libFuzzer.

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::fuzz {

struct Parser {
  const char* name;
  /// Throws Error to refuse the bytes. Any other exception is a fault.
  void (*check)(std::string_view bytes);
  std::vector<std::string> (*seeds)();
};

std::span<const Parser> parsers();

}  // namespace halfwatch::fuzz
