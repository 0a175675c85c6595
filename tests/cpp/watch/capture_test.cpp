#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "support/support.h"

namespace halfwatch {
namespace {

namespace fs = std::filesystem;

Replay captured(const Folder& folder, const std::function<void()>& fn) {
  Watch watch({.capture_dir = folder.path / "new" / "folder"});
  try {
    fn();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the report has it
  }
  return replay(watch.finish().findings().at(0).capture);
}

ON_EVERY_SCANNER(Capture);

TEST_P(Capture, ReplaysNarrowAndWide) {
  const Folder folder;
  const at::Tensor x = full(300);
  const Replay replayed = captured(folder, [&] { rms_norm(x); });
  EXPECT_TRUE(replayed.reproduced);
  EXPECT_THAT(replayed.report, Found(Kind::overflow, "aten::pow"));
  EXPECT_EQ(replayed.narrow.at(0).stats.value().pos_inf, 32);
  EXPECT_EQ(replayed.wide.at(0).stats.value().max, 90000);
}

TEST(Captures, HoldListsAndTheOperandsOfInPlaceOpsAndOfOpsThatThrew) {
  const Folder folder;
  const at::Tensor x = filled(40000);
  EXPECT_EQ(captured(folder, [&] { static_cast<void>(x.sum(at::IntArrayRef{0, 1})); })
                .wide.at(0)
                .stats.value()
                .max,
            32 * 40000);
  EXPECT_TRUE(captured(folder, [&] { at::einsum("ij,kj->ik", {x, x}); }).reproduced);
  EXPECT_EQ(captured(folder, [&] { x.clone().mul_(2); }).wide.at(0).stats.value().max, 80000);
  const Replay threw = captured(folder, [&] { static_cast<void>(x.masked_fill(x > 0, -1e9)); });
  EXPECT_TRUE(threw.reproduced);
  EXPECT_THAT(threw.narrow_error, HasSubstr("overflow"));
  EXPECT_EQ(threw.wide.at(0).stats.value().min, -1e9);
}

TEST(Captures, AreForTheirOwnerAlone) {
  namespace fs = std::filesystem;
  const Folder folder;
  const at::Tensor x = filled(300);
  const Report report = run([&] { return x * x; }, {.capture_dir = folder.path / "new"}).report;
  EXPECT_EQ(fs::status(folder.path / "new").permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(report.first().value().capture).permissions(), fs::perms{0600});
}

TEST(Captures, StayWithinTheirBudget) {
  const Folder folder;
  const at::Tensor x = filled(300, {100, 100});
  std::vector<Report> reports(20);
  for (Report& report : reports)
    report =
        run([&] { return x * 300; }, {.capture_dir = folder.path, .capture_bytes = 30000}).report;
  uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(folder.path)) bytes += entry.file_size();
  EXPECT_LE(bytes, 30000);
  EXPECT_TRUE(replay(reports[0].findings().at(0).capture).reproduced);
  EXPECT_THAT([&] { replay(reports[1].findings().at(0).capture); }, Refused("no operands"));
  EXPECT_THAT(reports.back().warnings(), Contains(HasSubstr("reached capture_bytes")));
}

TEST(Captures, ABadFolderOrAFullDiskHarmsNoRequest) {
  const Folder folder;
  const at::Tensor x = filled(300, {100, 100});
  std::ofstream(folder.path / "file") << "in the way";
  const auto serve = [&](const fs::path& where) {
    const auto [output, report] = run([&] { return rms_norm(x); }, {.capture_dir = where});
    EXPECT_TRUE(same_bits(output, rms_norm(x)));
    EXPECT_THAT(report, Found(Kind::overflow, "aten::pow"));
    return report.warnings();
  };
  EXPECT_THAT(serve(folder.path / "file" / "below"), ElementsAre(HasSubstr("not captured")));

  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::vector<std::string> warnings = serve(folder.path / "full");
  setrlimit(RLIMIT_FSIZE, &before);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("File too large")));
  EXPECT_TRUE(fs::is_empty(folder.path / "full"));
}

TEST(Captures, ATruncatedOneIsRefused) {
  const Folder folder;
  const fs::path cut = folder.path / "cut.hwcapture";
  fs::copy_file(HALFWATCH_FIXTURES "/v1.hwcapture", cut);
  fs::resize_file(cut, fs::file_size(cut) - 100);
  EXPECT_THAT([&] { replay(cut); }, Refused("truncated"));
}

TEST(Captures, Version1StillOpens) {
  const Replay replayed = replay(HALFWATCH_FIXTURES "/v1.hwcapture");
  EXPECT_TRUE(replayed.reproduced);
  EXPECT_THAT(replayed.report,
              AllOf(Found(Kind::overflow, "aten::pow"), FirstScope("encoder.norm")));
  EXPECT_EQ(replayed.wide.at(0).stats.value().max, 90000);
  EXPECT_THAT([] { replay(HALFWATCH_FIXTURES "/v1.report.json"); },
              Refused("not a halfwatch capture"));
}

}  // namespace
}  // namespace halfwatch
