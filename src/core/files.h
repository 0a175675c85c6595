#pragma once

#include <halfwatch/error.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace halfwatch::detail {

inline constexpr int64_t kLargestJson = int64_t{512} << 20;
inline constexpr int64_t kLargestTensorFile = int64_t{8} << 30;

/// Throws Error, naming the file, if it is known to be longer than `limit` bytes.
void check_size(const std::filesystem::path& path, int64_t limit);

/// Throws Error, naming the file, if it cannot be read or is longer than `limit` bytes.
std::string read_file(const std::filesystem::path& path, int64_t limit);

/// All or nothing: on failure it throws Error and leaves any old file as it was.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// The same for a file that only its owner may read.
void write_private_file(const std::filesystem::path& path, std::string_view bytes);

/// Throws Error unless this release reads that version of a report, plan or capture.
void check_version(std::string_view what, int64_t version, int64_t newest);

/// From its first bytes: a header's length, and the start of that header.
bool is_safetensors(std::string_view bytes);

/// What a file seems to be from its first bytes, as in "an ONNX model"; empty if unknown.
std::string_view guess_content(std::string_view bytes);

template <class T>
T load_json(const std::filesystem::path& path, T (*parse)(std::string_view)) {
  const std::string text = read_file(path, kLargestJson);
  try {
    return parse(text);
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

}  // namespace halfwatch::detail
