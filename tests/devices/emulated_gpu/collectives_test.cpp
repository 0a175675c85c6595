// Collectives that work as NCCL's do: on a stream of their own, for which wait() makes only the
// current stream wait.

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "../cuda/gpu.h"

namespace halfwatch {
namespace {

struct StreamWork final : c10d::Work {
  bool isCompleted() override { return end.query(); }
  void synchronize() override { end.block(c10::cuda::getCurrentCUDAStream()); }
  bool wait(std::chrono::milliseconds /*timeout*/) override { return synchronize(), true; }

  c10::Event end{at::kCUDA};
};

/// The other rank has the same values.
struct StreamBackend final : c10d::Backend {
  StreamBackend() : Backend(/*rank=*/1, /*size=*/2) {}

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    if (!options.asyncOp) return tensors.at(0).mul_(2), nullptr;
    c10::Event ready(at::kCUDA);
    ready.record(c10::cuda::getCurrentCUDAStream());
    ready.block(stream);
    const c10::cuda::CUDAStreamGuard on(stream);
    tensors.at(0).mul_(2);
    const auto work = c10::make_intrusive<StreamWork>();
    work->end.record(stream);
    return work;
  }

  c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
};

class EmulatedCollectives : public Gpu {
 protected:
  void SetUp() override { group_->setBackend(at::kCUDA, c10d::ProcessGroup::NCCL, backend); }
  void TearDown() override { EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess); }

  c10::intrusive_ptr<c10d::Work> all_reduce(const at::Tensor& tensor, bool async) {
    std::vector tensors{tensor};
    c10d::AllreduceOptions options;
    options.asyncOp = async;
    return group_->allreduce(tensors, options);
  }

  c10::intrusive_ptr<StreamBackend> backend = c10::make_intrusive<StreamBackend>();

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> group_ = c10::make_intrusive<c10d::ProcessGroup>(1, 2);
};

TEST_F(EmulatedCollectives, ASumThatOverflowsIsFoundWithOrWithoutAReader) {
  for (const bool async : {false, true}) {
    for (const bool read : {false, true}) {
      for (const double value : {1, 40000}) {
        SCOPED_TRACE(::testing::Message() << async << read << value);
        const at::Tensor x = full(value);
        Watch watch;
        const at::Tensor sum = x * 1;
        if (const auto work = all_reduce(sum, async)) work->wait();
        if (read) static_cast<void>(sum * 1);
        const Report report = watch.finish();
        EXPECT_EQ(report.ok(), value == 1) << report;
        EXPECT_THAT(report.warnings(), IsEmpty());
        EXPECT_EQ(report.rank(), 1);
      }
    }
  }
}

TEST_F(EmulatedCollectives, OneThatIsStuckIsNeitherReadNorWaitedFor) {
  const at::Tensor x = full(1);
  const Roadblock roadblock(backend->stream);
  Watch watch;
  const auto work = all_reduce(x, /*async=*/true);
  EXPECT_THAT(watch.finish().unobserved(),
              ElementsAre(Field(&Unobserved::reason, HasSubstr("had not finished"))));
  EXPECT_FALSE(work->isCompleted());
}

}  // namespace
}  // namespace halfwatch
