#pragma once

// The folder in which the processes of one run leave their reports.

#include <halfwatch/report.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::cli {

/// In the order of their names, which begin with the process's number.
std::vector<std::filesystem::path> files_in(const std::filesystem::path& folder,
                                            std::string_view suffix);

/// The marks of the processes that owe a report.
std::vector<std::filesystem::path> owing(const std::filesystem::path& folder);

bool is_alive(const std::filesystem::path& mark);
std::string text_of(const std::filesystem::path& mark);

/// `own` with the folder's reports, and with what its marks say about the other processes.
Report with_children(const Report& own, const std::filesystem::path& folder);

}  // namespace halfwatch::cli
