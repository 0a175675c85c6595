#pragma once

#include <memory>
#include <unordered_map>

#include "ops/model.h"

namespace halfwatch::detail {

/// The facts and the model of each op, by a name as facts_of() takes it.
class OpTable {
 public:
  struct Entry {
    uint64_t facts = 0;
    std::shared_ptr<const OpModel> model;  // null for an opaque op
  };

  static const Entry& find(std::string_view name);

  /// `names` are separated by spaces. An op may get facts from several rows, and a model from one.
  void add(std::string_view names, uint64_t facts,
           const std::shared_ptr<const OpModel>& model = {});
  template <std::derived_from<OpModel> Model>
  void add(std::string_view names, uint64_t facts, Model model) {
    add(names, facts, std::make_shared<const Model>(std::move(model)));
  }

 private:
  std::unordered_map<std::string_view, Entry> entries_;
};

// The families, each in a file of that name.
void add_move_family(OpTable& table);
void add_arithmetic_family(OpTable& table);
void add_unary_family(OpTable& table);
void add_compare_family(OpTable& table);
void add_reduce_family(OpTable& table);
void add_contract_family(OpTable& table);
void add_scaled_family(OpTable& table);
void add_attention_family(OpTable& table);
void add_norm_family(OpTable& table);
void add_image_gradient_family(OpTable& table);

}  // namespace halfwatch::detail
