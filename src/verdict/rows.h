#pragma once

// What verdicts ask about a tensor's rows. On a GPU each question is a wait, so those that come up
// in every layer of a healthy model are asked as the op runs: of a matmul's output if it weighs by
// an fp16 softmax, which has zeros wherever there is a mask, or reads fp8.

#include "trace/step.h"

namespace halfwatch::detail {

/// For every step on a GPU, after its op has been queued.
void scan_rows_ahead(Step& step, Scanner& scanner);

/// Whether every row holds a magnitude of at least `least`. False if the output is lost.
bool output_rows_reach(const Step& step, const Value& output, double least);

/// Of an fp8 matmul's first operand. Infinite if that is lost.
double most_zeros_in_a_row(Step& step, Scanner& scanner);

}  // namespace halfwatch::detail
