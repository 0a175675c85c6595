#pragma once

#include <link.h>

#include <cstdint>
#include <string_view>

namespace halfwatch::detail {

enum class Redirected : uint8_t { never, earlier, now };

/// Has a loaded library call `replacement` wherever it calls the function `name` of another.
Redirected redirect_import(const dl_phdr_info& library, std::string_view name, void* replacement);

}  // namespace halfwatch::detail
