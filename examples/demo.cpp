// A T5-style encoder returns zeros in fp16, with no NaN or Inf in its output. One run says why.

#include <halfwatch/halfwatch.h>

#include <iostream>

#include "encoder.h"

namespace {

halfwatch::Report watch_encoder(bool norm_in_fp32) {
  const example::Encoder model = example::make_encoder({.norm_in_fp32 = norm_in_fp32}, at::kHalf);
  const at::Tensor ids = example::make_ids(16);

  auto [output, report] =
      halfwatch::run([&] { return model.forward(ids); }, {.model = model.modules});

  const halfwatch::Stats stats = halfwatch::stats(output);
  std::cout << "With its norms in " << (norm_in_fp32 ? "fp32" : "fp16") << ", " << stats.zeros
            << " of the encoder's " << stats.numel << " outputs are zero.\n\n"
            << report << '\n';
  return report;
}

}  // namespace

int main() {
  const halfwatch::Report broken = watch_encoder(false);
  const halfwatch::Report mended = watch_encoder(true);
  return broken.first() && broken.first()->op == "aten::pow" && mended.ok() ? 0 : 1;
}
