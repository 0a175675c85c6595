#pragma once

#include <halfwatch/report.h>

#include "render/document.h"

namespace halfwatch::detail {

Json json_of(const std::vector<Site>& sites);

}  // namespace halfwatch::detail
