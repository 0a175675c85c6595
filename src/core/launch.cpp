#include "core/launch.h"

#include <charconv>
#include <cstdlib>
#include <string_view>
#include <utility>

namespace halfwatch::detail {
namespace {

std::optional<int> number_in_environment(const char* name) {
  const char* variable = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  const std::string_view text = variable != nullptr ? variable : "";
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

}  // namespace

std::optional<Launch> launch() {
  for (const auto& [own, all] : {std::pair("RANK", "WORLD_SIZE"),
                                 {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                 {"PMI_RANK", "PMI_SIZE"},
                                 {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}) {
    if (const auto rank = number_in_environment(own))
      return Launch{*rank, number_in_environment(all).value_or(1)};
  }
  return std::nullopt;
}

}  // namespace halfwatch::detail
