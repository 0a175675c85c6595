#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

namespace halfwatch::detail {

/// An op's scope. One inferred from torch::nn parameters is settled only a few ops later, by the
/// watch that owns it.
struct Name {
  std::string text{};
  bool settled = true;
  /// Of an inferred name: the module whose parameter was read last, or an empty name.
  std::shared_ptr<const Name> after{};
  /// It is a Scope's, and not a module's path.
  bool is_scope = false;
  /// Of a Scope's name: the module that the op is in, which need not be settled when the name is.
  std::shared_ptr<Name> module{};
  /// Of an ONNX node's name: its op, such as "onnx::Pow", which reports give for all that it runs.
  std::string node_op{};
};

using NamePtr = std::shared_ptr<Name>;

inline const std::string& text_of(const NamePtr& name) {
  static const std::string root;
  return name ? name->text : root;
}

inline constexpr std::string_view kOnnx = "onnx::";

inline bool is_onnx_node(const NamePtr& scope) { return scope && !scope->node_op.empty(); }

const std::string& shown_op(std::string&& op, const NamePtr& scope) = delete;
/// What reports call the op with that name, where it runs in that scope.
inline const std::string& shown_op(const std::string& op, const NamePtr& scope) {
  return is_onnx_node(scope) ? scope->node_op : op;
}

inline bool settled(const NamePtr& name) { return !name || name->settled; }

const NamePtr& module_of(NamePtr&& name) = delete;
inline const NamePtr& module_of(const NamePtr& name) {
  return name && name->is_scope ? name->module : name;
}

/// The name of a compiled model's `module`, where the model was called from `scope`.
inline NamePtr below(const NamePtr& scope, const NamePtr& module) {
  if (!scope || !module) return scope ? scope : module;
  return std::make_shared<Name>(
      Name{.text = scope->text + (scope->text.empty() ? "" : ".") + module->text,
           .is_scope = scope->is_scope,
           .module = scope->is_scope ? below(scope->module, module) : nullptr});
}

inline bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(
      parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

inline std::string_view first_line(std::string_view text) {
  return text.substr(0, text.find('\n'));
}

/// "pow" for "aten::pow".
inline std::string_view without_namespace(std::string_view op) {
  const size_t colons = op.find("::");
  return op.substr(colons == std::string_view::npos ? 0 : colons + 2);
}

/// What a sentence calls an op: "pow", or for an ONNX node, "node 'norm/Pow'".
inline std::string called(std::string_view op, const std::string& scope) {
  return op.starts_with(kOnnx) ? "node '" + scope + "'" : std::string(without_namespace(op));
}

/// "a.b" for "a.b.c", and "" for "a".
inline std::string_view parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// Whether `path` is `ancestor` or below it.
inline bool within(std::string_view path, std::string_view ancestor) {
  return ancestor.empty() || (path.starts_with(ancestor) &&
                              (path.size() == ancestor.size() || path[ancestor.size()] == '.'));
}

}  // namespace halfwatch::detail
