#include "pool.h"

#include <future>
#include <thread>

namespace {

// NOLINTBEGIN(*-throwing-static-initialization)
auto* const next_job = new std::promise<void (*)()>;
auto* const worker = new std::thread([job = next_job->get_future()]() mutable {
  if (job.wait_for(std::chrono::seconds(2)) == std::future_status::ready) job.get()();
});
// NOLINTEND(*-throwing-static-initialization)

}  // namespace

void run_on_pool(void (*job)()) {
  next_job->set_value(job);
  worker->join();
}
