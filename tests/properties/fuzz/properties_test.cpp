#include <gtest/gtest.h>
#include <halfwatch/error.h>

#include <random>

#include "parsers.h"

namespace halfwatch::fuzz {
namespace {

constexpr int kMutations = 2000;

std::string mutated(std::string bytes, std::mt19937& random) {
  constexpr std::string_view kTelling("0123456789-.,:*@()[]{}\"'\\ \n\0\x80\xff", 30);
  for (unsigned edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const size_t length = 1 + random() % 12;
    switch (random() % 6) {
      case 0:
        bytes[at] = static_cast<char>(random());
        break;
      case 1:
        bytes.erase(at, length);
        break;
      case 2:
        bytes.insert(at, bytes.substr(random() % bytes.size(), length));
        break;
      case 3:
        bytes.resize(at);
        break;
      default:
        bytes[at] = kTelling[random() % kTelling.size()];
    }
  }
  return bytes;
}

using Properties = ::testing::TestWithParam<Parser>;
INSTANTIATE_TEST_SUITE_P(Parsers, Properties,
                         ::testing::ValuesIn(parsers().begin(), parsers().end()),
                         [](const auto& info) { return info.param.name; });

TEST_P(Properties, HoldForDamagedInputUnlessItIsRefused) {
  const std::vector<std::string> seeds = GetParam().seeds();
  ASSERT_FALSE(seeds.empty());
  for (const std::string& seed : seeds) GetParam().check(seed);
  std::mt19937 random(1);
  int accepted = 0;
  for (int i = 0; i < kMutations; ++i) {
    const std::string bytes = mutated(seeds[i % seeds.size()], random);
    try {
      GetParam().check(bytes);
      ++accepted;
    } catch (const Error& refusal) {
      ASSERT_STRNE(refusal.what(), "");
    } catch (const std::exception& fault) {
      FAIL() << fault.what() << ", for " << ::testing::PrintToString(bytes);
    }
  }
  EXPECT_GT(accepted, 0);
}

}  // namespace
}  // namespace halfwatch::fuzz
