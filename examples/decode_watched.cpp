// decode_watched [FAULT]: names the line of decoder.cpp at which a planted fault arises.

#include <halfwatch/halfwatch.h>
#include <torch/nn/module.h>

#include <iostream>

#include "decoder.h"

int main(int argc, char** argv) {
  const example::Decoder decoder = example::make_decoder(argc > 1 ? argv[1] : "none");
  const auto [logits, report] =
      halfwatch::run([&] { return decoder.generate(1, 8); }, {.model = decoder.model});
  std::cout << report;
  return report.ok() ? 0 : 1;
}
