#pragma once

#include <ATen/core/ivalue.h>

#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::inputs {

/// Throws Error with one line on what is wrong with a file or an input.
[[noreturn]] void refuse(const std::string& file, std::string_view why);

/// Refuses anything but a whole archive from torch, and returns the names of its records.
std::vector<std::string> records_of(const std::string& file, std::string_view advice);

/// What torch.save wrote, on the CPU, with a dict for each OrderedDict.
c10::IValue read_saved(const std::string& file);

/// The same for one that lies inside another file.
c10::IValue parse_saved(const std::string& bytes);

}  // namespace halfwatch::inputs
