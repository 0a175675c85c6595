#pragma once

#include "shadow/dense_replayer.h"
#include "verdict/shadow_taint.h"

namespace halfwatch::detail {

/// What the errors of an operand's elements are taken from.
enum class RowErrors : uint8_t { bound, true_values };

/// `errors` has, for each row of a matmul, the most that the operands' errors can do to it, in fp64
/// on its device. This lowers those that are more than `enough`, in one pass over each operand.
void tighten(const at::Tensor& errors, const at::Tensor& enough, RowErrors from,
             const ShadowTaint::DeferredReplay& how, const DenseReplayer& replayer);

/// The places of the elements that are not zero, of a tensor with one dimension.
std::vector<int64_t> places_in(const at::Tensor& flags);

/// Calls `fn` on the parts, which are in order, in as few tiles as the replayer takes.
void for_each_tile(const DenseReplayer& replayer, std::span<const int64_t> parts,
                   c10::function_ref<void(const Selection&)> fn);

}  // namespace halfwatch::detail
