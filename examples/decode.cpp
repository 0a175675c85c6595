// decode [FAULT [BATCH [TOKENS]]]: a program that was never linked with halfwatch. Try:
//   halfwatch exec -- decode gate

#include <iostream>

#include "decoder.h"

int main(int argc, char** argv) {
  const example::Decoder decoder = example::make_decoder(argc > 1 ? argv[1] : "none");
  const int batch = argc > 2 ? std::stoi(argv[2]) : 1;
  const int tokens = argc > 3 ? std::stoi(argv[3]) : 8;
  const at::Tensor logits = decoder.generate(batch, tokens);
  std::cout << "next token: " << logits[0].argmax().item<int64_t>() << '\n';
}
