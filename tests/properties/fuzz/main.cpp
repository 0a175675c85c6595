// libFuzzer's target. An input's first byte chooses the parser. The first argument is the corpus,
// which gets the seeds.

#include <filesystem>

#include "core/files.h"
#include "parsers.h"

using halfwatch::fuzz::parsers;

extern "C" __attribute__((visibility("default"))) int LLVMFuzzerInitialize(const int* argc,
                                                                           char*** argv) {
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  int count = 0;
  for (size_t i = 0; i < parsers().size(); ++i) {
    for (const std::string& seed : parsers()[i].seeds()) {
      halfwatch::detail::write_file(std::filesystem::path((*argv)[1]) / std::to_string(count++),
                                    static_cast<char>(i) + seed);
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  try {
    parsers()[data[0] % parsers().size()].check(
        {reinterpret_cast<const char*>(data + 1), size - 1});
  } catch (const halfwatch::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is no fault
  }
  return 0;
}
