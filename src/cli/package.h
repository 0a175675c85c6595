#pragma once

#include "cli/model.h"

namespace halfwatch::cli {

/// Loads an AOTInductor package and its inputs. Throws Error with one line on what is wrong.
Model load_package(const ModelArguments& arguments);

}  // namespace halfwatch::cli
