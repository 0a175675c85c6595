#pragma once

#include <optional>

namespace halfwatch::detail {

struct Launch {
  int rank;
  int ranks;
};

/// What torchrun, mpirun or srun has told this process, if one of them started it.
std::optional<Launch> launch();

}  // namespace halfwatch::detail
