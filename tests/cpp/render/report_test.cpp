#include <fstream>
#include <nlohmann/json.hpp>

#include "support/support.h"

namespace halfwatch {
namespace {

Report broken(const std::string& scope = "encoder.norm", Options options = {}) {
  const at::Tensor x = filled(150);
  return run(
             [&] {
               const at::Tensor sum = x + x;
               const Scope named(scope, std::source_location());
               return rms_norm(sum) / 0;
             },
             std::move(options), std::source_location())
      .report;
}

TEST(Report, ReadsAsText) {
  EXPECT_EQ(broken().to_text(),
            "halfwatch: fp16 overflow in aten::pow (op 2 of 7)\n"
            "  at      encoder.norm\n"
            "  input   f16[4,8]         300 .. 300               from aten::add (op 1)\n"
            "  output  f16[4,8]         32 +Inf\n"
            "  why     true maximum 90000 is 1.37x the fp16 limit of 65504\n"
            "  effect  mean -> add -> rsqrt -> mul (op 6): output collapsed to zero, 32 of 32\n"
            "  basis   replay\n"
            "  fix     compute pow .. rsqrt in fp32, or use bf16; or keep fp16 with halfwatch "
            "repair --rescale\n"
            "  before      1 aten::add          f16[4,8]         300 .. 300\n");
  EXPECT_THAT(
      broken().to_table(),
      ::testing::ContainsRegex("7 aten::div +f16.4,8. +- +- +- +0 +32 +0 +0  encoder.norm"));
}

TEST(Report, JsonIsValidWithNanAndInfAndLosesNothing) {
  const Report report = broken("encoder.norm", {.label = "request 7", .rank = 3});
  const auto json = nlohmann::json::parse(report.to_json());
  EXPECT_EQ(json["version"], 1);
  EXPECT_EQ(json["ok"], false);
  EXPECT_EQ(json["sites"][0]["headroom"], "-inf");
  EXPECT_TRUE(json["ops"][6]["outputs"][0]["stats"]["max"].is_null());
  EXPECT_EQ(Report::from_json(report.to_json()).to_json(), report.to_json());

  std::string resaved = "\xef\xbb\xbf";  // with a BOM, CRLF and sorted keys
  for (const char c : json.dump(2)) resaved += c == '\n' ? "\r\n" : std::string(1, c);
  EXPECT_EQ(Report::from_json(resaved).to_json(), report.to_json());
}

TEST(Report, HostileNamesStayText) {
  const std::string name = "</script><img src=x>\x1b[2J\n\"\xff\xe2\x80\xae";
  const Report report = broken(name);
  EXPECT_THAT(report.to_text(), HasSubstr(R"(</script><img src=x>\x1b[2J\x0a"\xff\xe2\x80\xae)"));
  EXPECT_THAT(report.to_table(), Not(HasSubstr("\x1b")));
  EXPECT_THAT(report.to_html(), Not(HasSubstr("<img")));
  EXPECT_THAT(Report::from_json(report.to_json()),
              FirstScope(::testing::StartsWith(name.substr(0, name.find('\xff')))));
  EXPECT_THAT(broken("b\u00f6\u00df").to_text(), HasSubstr("b\u00f6\u00df"));
}

TEST(Report, BadFilesAreRefusedWithTheirCause) {
  const std::string good = broken().to_json();
  const auto edited = [&](const std::string& from, const std::string& to) {
    return std::string(good).replace(good.find(from), from.size(), to);
  };
  const std::vector<std::pair<std::string, const char*>> bad = {
      {"", "empty"},
      {good.substr(0, good.size() / 2), "truncated"},
      {"{\n,}", "line 2"},
      {"[1]", "no \"format\""},
      {Plan().to_json(), "it is a plan"},
      {edited("\"version\":1", "\"version\":2"), "upgrade halfwatch"},
      {edited("\"findings\"", "\"fi\""), "'findings' is missing"},
      {edited("\"index\":2", "\"index\":\"2\""), "'index' has the wrong type"},
      {edited("\"overflow\"", "\"leak\""), "'leak' is not a kind"},
      {std::string(100000, '['), "nested deeper"},
  };
  for (const auto& pair : bad)
    EXPECT_THAT([&] { Report::from_json(pair.first); }, Refused(pair.second));
  EXPECT_THAT([] { Report::load("/no/such.json"); }, Refused("/no/such.json: cannot read it"));
}

TEST(Report, SavesWholeOrNotAtAll) {
  const Folder folder;
  broken().save(folder.path / "report.json");
  EXPECT_THAT(Report::load(folder.path / "report.json"), FirstOp("aten::pow"));
  EXPECT_THAT([&] { broken().save(folder.path / "missing" / "report.json"); },
              Refused("cannot write"));
  EXPECT_THAT([&] { broken().save("/dev/full"); }, Refused("No space"));
}

TEST(Report, Version1StillOpens) {
  const Report report = Report::load(HALFWATCH_FIXTURES "/v1.report.json");
  std::ifstream file(HALFWATCH_FIXTURES "/v1.report.json");
  const auto stored = nlohmann::json::parse(file).flatten();
  const auto kept = nlohmann::json::parse(report.to_json()).flatten();
  for (const auto& [key, value] : stored.items()) {
    if (key != "/version") {
      EXPECT_EQ(kept.value(key, nlohmann::json("missing")), value) << key;
    }
  }
  EXPECT_THAT(report, FirstScope("encoder.norm"));
  EXPECT_EQ(report.findings().at(0).evidence, "");
  EXPECT_EQ(Report::from_json(broken().to_json()).findings().at(0).evidence, "replay");
}

TEST(Report, ModulesHaveTheirTightestOpsHeadroom) {
  const Report report = run([] {
                          const Scope outer("a");
                          const at::Tensor x = filled(65504.0 / 256);
                          const Scope inner("b");
                          return x * 16;
                        }).report;
  std::map<std::string, double> bits;
  for (const Site& module : report.modules()) bits[module.scope] = module.headroom;
  EXPECT_EQ(bits, (std::map<std::string, double>{{"", 4}, {"a", 4}, {"a.b", 4}}));
  EXPECT_EQ(report.sites().back().headroom, 8);
}

TEST(Merge, IsOkOnlyIfEveryPartIs) {
  const Report healthy = run([] { return filled(1); }, {.rank = 0}).report;
  EXPECT_THAT(merge({healthy, healthy}), IsOk());
  EXPECT_THAT(merge({healthy, run([] {}).report}), Not(IsOk()));
  const Report merged = merge({healthy, broken("norm", {.rank = 1})});
  EXPECT_EQ(merged.findings().at(0).rank, 1);
  EXPECT_THAT(merged.ops(), SizeIs(7));
  EXPECT_THAT([] { merge({}); }, Refused("no reports"));
}

}  // namespace
}  // namespace halfwatch
