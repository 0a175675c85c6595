// The slot pool, and verdicts on statistics that arrive late.

#include "encoder.h"
#include "scan/pool.h"
#include "scan/tensor.h"
#include "support/support.h"
#include "torch_private/no_hook.h"

namespace halfwatch {
namespace {

/// Counts what the pool asks of a device, and can fail like one.
struct Spy final : detail::Device {
  Spy() : Device(2, 3) {}

  void launch(const detail::View& view, detail::Stream stream, int batch, int slot) override {
    inner->launch(view, stream, batch, slot);
  }
  void seal(int /*batch*/) override { ++seals; }
  bool arrived(int /*batch*/) override { return prompt; }
  std::span<const detail::Tally> read(int batch) override {
    if (broken) throw Error("the device is lost");
    ++reads;
    return inner->read(batch);
  }

  std::shared_ptr<Device> inner = detail::make_delaying_device(2, 3);
  int seals = 0;
  int reads = 0;
  bool prompt = false;
  bool broken = false;
};

uint64_t submit(detail::SlotPool& pool, double value) {
  const at::Tensor x = filled(value);
  return pool.submit(detail::view_of(x), {});
}

TEST(SlotPool, WaitsOnlyWhenFullAndLosesNothing) {
  const auto spy = std::make_shared<Spy>();
  detail::SlotPool pool(spy);
  for (int i = 0; i < 6; ++i) submit(pool, i);
  EXPECT_EQ(spy->reads, 0);
  EXPECT_FALSE(pool.ready(0));
  submit(pool, 6);
  EXPECT_EQ(spy->reads, 1);
  EXPECT_TRUE(pool.ready(2));
  EXPECT_FALSE(pool.ready(3));
  for (int i = 7; i < 20; ++i) submit(pool, i);
  for (int i = 19; i >= 0; --i) EXPECT_EQ(pool.take(i).max, i);
  EXPECT_EQ(spy->seals, 7);
}

TEST(SlotPool, CollectsBatchesThatHaveArrivedAndGoesOnAfterAPartialOne) {
  const auto spy = std::make_shared<Spy>();
  spy->prompt = true;
  detail::SlotPool pool(spy);
  EXPECT_EQ(pool.take(submit(pool, 50)).max, 50);
  for (int i = 1; i <= 4; ++i) submit(pool, i);
  EXPECT_TRUE(pool.ready(3));
  EXPECT_EQ(pool.take(4).max, 4);
}

TEST(SlotPool, ADeviceFailureIsAnError) {
  const auto spy = std::make_shared<Spy>();
  detail::SlotPool pool(spy);
  const uint64_t number = submit(pool, 1);
  spy->broken = true;
  EXPECT_THAT([&] { pool.take(number); }, Refused("lost"));
}

class Late : public ::testing::Test {
  void SetUp() override { detail::delay_scans(64); }
  void TearDown() override { detail::delay_scans(0); }
};

TEST_F(Late, GivesTheSameReportAsAtOnce) {
  const example::Encoder model = example::make_encoder({}, at::kHalf);
  const at::Tensor ids = example::make_ids(16);
  const auto json = [&](int batch) {
    detail::delay_scans(batch);
    return run([&] { return model.forward(ids); }, {.model = model.modules}).report.to_json();
  };
  const std::string at_once = json(0);
  EXPECT_THAT(at_once, HasSubstr("true maximum"));
  for (const int batch : {1, 5, 1000}) EXPECT_EQ(json(batch), at_once) << batch;
}

TEST_F(Late, AnOverwrittenOperandIsReplayedFromACopyOrNotAtAll) {
  for (const bool watched_write : {true, false}) {
    const at::Tensor x = filled(300);
    const Report report = run([&] {
                            const at::Tensor square = x * x;
                            if (watched_write) x.fill_(1000);
                            if (!watched_write) detail::unwatched([&] { x.fill_(1000); });
                            return square;
                          }).report;
    ASSERT_THAT(report, Found(Kind::overflow, "aten::mul"));
    EXPECT_THAT(report.findings()[0].reason,
                HasSubstr(watched_write ? "true maximum 90000" : "without a replay"));
  }
}

TEST_F(Late, LentMemoryIsTheProgramsAgainOnceTheOpHasReturned) {
  std::vector<at::Half> memory(64, 300);
  const at::Tensor x = at::from_blob(memory.data(), {64}, at::kHalf);
  Watch watch;
  const at::Tensor square = x * x;
  std::ranges::fill(memory, 400);
  EXPECT_EQ(watch.finish().first().value().true_max, 90000);
}

TEST_F(Late, HoldsOperandsOnlyWithinTheBudget) {
  const Watch watch({.replay_bytes = 10000});
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> outputs;
  outputs.reserve(20);
  for (int i = 0; i < 20; ++i) outputs.push_back(filled(1, {1000}).storage().getWeakStorageImpl());
  EXPECT_THAT(std::ranges::count_if(outputs, [](const auto& weak) { return !weak.expired(); }),
              AllOf(::testing::Gt(0), ::testing::Le(5)));
}

TEST_F(Late, SynchronousStopsAtTheOpItself) {
  const at::Tensor x = filled(300);
  Watch late({.on_finding = OnFinding::raise});
  const auto all_nan = [&] { return x.pow(2).softmax(-1).matmul(x.t()); };
  EXPECT_NO_THROW(all_nan());
  EXPECT_THROW(late.finish(), FindingError);
  Watch exact({.on_finding = OnFinding::raise, .synchronous = true});
  EXPECT_THROW(all_nan(), FindingError);
  EXPECT_EQ(exact.finish().ops().back().op, "aten::matmul");
  Watch strict({.on_finding = OnFinding::raise, .strict = true, .synchronous = true});
  EXPECT_THROW(static_cast<void>(x.pow(2)), FindingError);
}

}  // namespace
}  // namespace halfwatch
