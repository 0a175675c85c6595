#include "ops/table.h"

#include <array>
#include <ranges>

namespace halfwatch::detail {
namespace {

/// Of ops that belong to no family.
void add_roles(OpTable& table) {
  table.add("empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
            kAllocates | kShapeOnly);
  table.add("resize resize_as _resize_output", kAllocates);
  table.add("rand_like randn_like randint_like", kShapeOnly);
  table.add("normal uniform bernoulli random cauchy log_normal geometric", kOverwrites);
  table.add("expand_as view_as resize_as", kBorrowsType);
  table.add(
      "_weight_norm_interface nll_loss_forward nll_loss2d_forward log_sigmoid_forward _ctc_loss",
      kAuxiliary);
  table.add("_amp_foreach_non_finite_check_and_unscale", kChecksGradients | kUnrepeatable);
  table.add("_amp_update_scale", kEndsScaledStep | kUnrepeatable);
  table.add("_fused_adam _fused_adamw _fused_adagrad _fused_sgd", kStepsOptimizer);
  table.add("bernoulli poisson binary_cross_entropy normal _assert_async", kAsserts);
  table.add("lift_fresh", kAdopts);
  table.add("from_file set record_stream pin_memory _pin_memory _print _assert_async",
            kUnrepeatable);
  table.add("_backward", kTransparent);
  table.add("__and__ __or__ __xor__ __iand__ __ior__ special_polygamma", kPointwise);
  table.add("tan", kNeedsDigits);
  table.add(
      "add sub neg sum mean to _to_copy type_as clone contiguous reshape flatten cat stack where "
      "masked_fill index index_select gather topk sort softmax log_softmax sigmoid tanh exp relu "
      "sqrt rsqrt reciprocal",
      kSavesNoOperand);
}

}  // namespace

void OpTable::add(std::string_view names, uint64_t facts,
                  const std::shared_ptr<const OpModel>& model) {
  for (const auto name : std::views::split(names, ' ')) {
    Entry& entry = entries_[std::string_view(name.begin(), name.end())];
    entry.facts |= facts;
    if (model) entry.model = model;
  }
}

const OpTable::Entry& OpTable::find(std::string_view name) {
  static const auto* const all = [] {
    auto* table = new OpTable;  // never destroyed, as ops are not
    for (const auto add :
         {add_roles, add_move_family, add_arithmetic_family, add_unary_family, add_compare_family,
          add_reduce_family, add_contract_family, add_scaled_family, add_attention_family,
          add_norm_family, add_image_gradient_family}) {
      add(*table);
    }
    table->entries_[""] = {};
    return &table->entries_;
  }();
  return all->at(all->contains(name) ? name : "");
}

uint64_t facts_of(std::string_view name) { return OpTable::find(name).facts; }

}  // namespace halfwatch::detail
