// From zeros to the right result under a plan, with no change to the model's code.

#include <halfwatch/halfwatch.h>

#include <iostream>

#include "encoder.h"

int main() {
  const example::Encoder wide = example::make_encoder({}, at::kFloat);
  const example::Encoder half = example::make_encoder({}, at::kHalf);
  const at::Tensor ids = example::make_ids(64);
  const auto forward = [&] { return half.forward(ids); };

  // 1. Before converting: what would fail?
  const halfwatch::Report outlook =
      halfwatch::forecast([&] { return wide.forward(ids); }, at::kHalf, {.model = wide.modules});
  std::cout << outlook << '\n';

  // 2. After converting: zeros, from the op that the forecast named.
  const halfwatch::Report broken = halfwatch::run(forward, {.model = half.modules}).report;
  if (!broken.first() || !outlook.first() || broken.first()->scope != outlook.first()->scope)
    return 1;
  std::cout << *broken.first() << '\n';

  // 3. The fewest ops to keep in fp32.
  const halfwatch::Plan plan = halfwatch::find_plan(forward, {.watch = {.model = half.modules}});
  std::cout << plan << '\n';

  // 4. The same model under the plan, on other tokens.
  const at::Tensor other = example::make_ids(16, /*seed=*/2);
  const at::Tensor truth = wide.forward(other);
  const auto guard = halfwatch::apply(plan, half.modules);
  const auto [output, report] =
      halfwatch::run([&] { return half.forward(other); }, {.model = half.modules});
  const auto error = output.to(at::kFloat).sub(truth).norm().div(truth.norm()).item<double>();
  std::cout << (report.ok() ? "ok" : "not ok") << " under the plan, and " << 100 * error
            << "% from the fp32 model\n";
  return report.ok() && error < 0.01 ? 0 : 1;
}
