#include "core/files.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <optional>

namespace halfwatch::detail {
namespace {

namespace fs = std::filesystem;

struct Close {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};
using File = std::unique_ptr<std::FILE, Close>;

[[noreturn]] void fail(const char* verb, const fs::path& path, int code) {
  throw Error(fmt::format("{}: cannot {} it: {}", path.string(), verb,
                          std::generic_category().message(code)));
}

[[noreturn]] void too_large(const fs::path& path, int64_t limit) {
  throw Error(fmt::format("{}: it is larger than the limit of {} MiB", path.string(), limit >> 20));
}

/// Returns errno, or 0. A new file is made with those permissions, less the umask.
int write_all(const fs::path& path, std::string_view bytes, std::optional<fs::perms> fresh) {
  const int flags = O_WRONLY | O_CLOEXEC | (fresh ? O_CREAT | O_EXCL : O_TRUNC);
  const int number = open(path.c_str(), flags, fresh.value_or(fs::perms::none));
  if (number < 0) return errno;
  const File file(fdopen(number, "wb"));
  const bool written = file &&
                       std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                       std::fflush(file.get()) == 0 && (!fresh || fsync(number) == 0);
  return written ? 0 : errno;
}

void replace_file(const fs::path& path, std::string_view bytes, fs::perms if_new) {
  std::error_code absent;
  const fs::file_status old = fs::status(path, absent);
  if (fs::exists(old) && !fs::is_regular_file(old)) {  // a pipe or a device is not replaced
    if (const int code = write_all(path, bytes, std::nullopt)) fail("write", path, code);
    return;
  }
  static std::atomic<int> serial{0};
  const fs::path target = fs::exists(old) ? fs::canonical(path) : path;
  const fs::path partial =
      target.parent_path() / fmt::format(".halfwatch-{}-{}.partial", getpid(), serial++);
  int code = write_all(partial, bytes, fs::exists(old) ? old.permissions() : if_new);
  if (code == 0 && fs::exists(old)) fs::permissions(partial, old.permissions(), absent);
  if (code == 0 && std::rename(partial.c_str(), target.c_str()) != 0) code = errno;
  if (code == 0) return;
  fs::remove(partial, absent);
  fail("write", path, code);
}

}  // namespace

void check_size(const fs::path& path, int64_t limit) {
  std::error_code unknown;
  const uintmax_t size = fs::file_size(path, unknown);
  if (!unknown && size > static_cast<uintmax_t>(limit)) too_large(path, limit);
}

std::string read_file(const fs::path& path, int64_t limit) {
  check_size(path, limit);
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail("read", path, errno);
  try {
    std::string bytes;
    std::error_code unknown;
    if (const uintmax_t size = fs::file_size(path, unknown); !unknown) bytes.reserve(size);
    std::array<char, 16384> block{};
    while (std::feof(file.get()) == 0) {
      const size_t count = std::fread(block.data(), 1, block.size(), file.get());
      if (std::ferror(file.get()) != 0) fail("read", path, errno);
      bytes.append(block.data(), count);
      if (std::ssize(bytes) > limit) too_large(path, limit);
    }
    return bytes;
  } catch (const std::bad_alloc&) {
    fail("read", path, ENOMEM);
  }
}

void write_file(const fs::path& path, std::string_view bytes) {
  replace_file(path, bytes, fs::perms{0666});
}

void write_private_file(const fs::path& path, std::string_view bytes) {
  replace_file(path, bytes, fs::perms{0600});
}

void check_version(std::string_view what, int64_t version, int64_t newest) {
  if (version < 1) throw Error(fmt::format("{} is not a version of the {} format", version, what));
  if (version > newest) {
    throw Error(fmt::format(
        "this {} has format version {}, and this halfwatch reads up to {}: upgrade halfwatch", what,
        version, newest));
  }
}

bool is_safetensors(std::string_view bytes) {
  return bytes.size() > 8 && bytes.substr(4, 5) == std::string_view("\0\0\0\0{", 5);
}

std::string_view guess_content(std::string_view bytes) {
  if (is_safetensors(bytes)) return "a safetensors file";
  if (bytes.starts_with("PK\x03\x04")) return "a zip archive, such as a model or a capture";
  if (bytes.size() > 1 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5)
    return "a Python pickle";
  if (bytes.starts_with("\x93NUMPY")) return "a NumPy array";
  if (bytes.starts_with("\x1f\x8b\x08")) return "compressed with gzip";
  if (bytes.starts_with("\x89HDF")) return "an HDF5 file";
  if (bytes.starts_with("version https://git-lfs")) return "a Git LFS pointer, not the file itself";
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    return "UTF-16 text, to be saved again as UTF-8";
  if (bytes.starts_with("<!doctype html")) return "an HTML page";
  // A protobuf that opens with a small ir_version, then a producer's name or a graph.
  if (bytes.size() > 2 && bytes[0] == 0x08 && bytes[1] < 0x20 &&
      (bytes[2] == 0x12 || bytes[2] == 0x3a))
    return "an ONNX model";
  return {};
}

}  // namespace halfwatch::detail
