#include "cli/archive.h"

#include <caffe2/serialize/inline_container.h>
#include <fmt/format.h>

#include <fstream>

#include "core/files.h"

namespace halfwatch::cli {

namespace fs = std::filesystem;

void refuse(const std::string& file, std::string_view why) {
  throw Error(fmt::format("{}: {}", file, why));
}

std::vector<std::string> records_of(const std::string& file, std::string_view advice) {
  std::error_code error;
  if (!fs::is_regular_file(file, error))
    refuse(file, fs::exists(file, error) ? "it is not a file" : "there is no such file");
  std::string head(32, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream) refuse(file, "cannot read it");
  head.resize(stream.readsome(head.data(), std::ssize(head)));
  constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (head.find(kLegacyMagic) != std::string::npos) {
    refuse(file, fmt::format("it is in torch.save's legacy format, which only Python reads; load "
                             "it there and {}, in the default zip format",
                             advice));
  }
  if (!head.starts_with("PK")) {
    const std::string_view content = head.empty() ? "empty" : detail::guess_content(head);
    refuse(file, fmt::format("it is {}; {}", content.empty() ? "not a file from torch" : content,
                             advice));
  }
  try {
    return caffe2::serialize::PyTorchStreamReader(file).getAllRecords();
  } catch (const std::exception& thrown) {
    if (std::string_view(thrown.what()).find("maximum supported version") != std::string::npos) {
      refuse(file, "it was saved by a newer torch; build halfwatch against that version");
    }
    refuse(file, fmt::format(
                     "it is truncated, or a zip archive that is not torch's; copy it again, or {}",
                     advice));
  }
}

}  // namespace halfwatch::cli
