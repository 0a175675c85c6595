#pragma once

// The parts of a forecast, for the Python binding and the command, which convert a model in their
// own ways. They may change in any release.

#include <halfwatch/remedy.h>

#include <string>

namespace halfwatch::detail {

/// Runs `fn` once as it is, and works out what would fail. What it cannot tell is unobserved.
HALFWATCH_API Report simulate(const Computation& fn, c10::ScalarType target, Options options,
                              Casts casts);

/// The verdict of a real run in the target format, with the headroom of a simulation. `thrown` is
/// the message of the exception that ended the real run, if one did. If no op of that run was in
/// the format, the simulation stands alone.
/// Its findings about casting weights and inputs count too, unless the real run `saw_casts`.
HALFWATCH_API Report with_real_run(const Report& simulated, const Report& real,
                                   const std::string& thrown, bool saw_casts = false);

/// Whether an op such as "aten::linear" throws for operands of two floating-point dtypes.
HALFWATCH_API bool wants_one_dtype(std::string_view op);

/// Whether a cast would flush enough of the tensor, or round it among the subnormals, for a watch
/// to be shown that cast.
HALFWATCH_API bool loses_small_values(const at::Tensor& tensor, c10::ScalarType dtype);

}  // namespace halfwatch::detail
