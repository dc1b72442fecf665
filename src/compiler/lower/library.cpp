#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "base/text.h"
#include "compiler/lower/families.h"

namespace kw {

namespace {

/// Writes arguments as Python, and collects the tensors among them.
class CallWriter {
 public:
  explicit CallWriter(const Call& call) : call_(call) {}

  /// An empty tensor like the first argument, whose axes lie in this order.
  std::string blank(const SourceValue& order) {
    const std::string shape =
        join(call_.shape(), ", ", [&](Extent it) { return is_run_time(it) ? python(it) : spelled(it); });
    const std::string kind = fmt::format("dtype={}, device={{device}}", python(call_.tensor().dtype()));
    const auto axis = [](const SourceValue& it) { return *it.as<int64_t>(); };
    if (std::ranges::is_sorted(*order.as<std::vector<SourceValue>>(), {}, axis))
      return fmt::format("torch.empty([{}], {})", shape, kind);
    return fmt::format("torch.empty_permuted([{}], {}, {})", shape, write(order), kind);
  }

  std::string write(const SourceValue& value) {
    return std::visit([&](const auto& content) { return python(content); }, value.value);
  }

  /// The named arguments, separated by commas. One that the schema lacks is None.
  std::string arguments(std::initializer_list<std::string_view> names) {
    std::string text;
    for (const std::string_view name : names) text += (text.empty() ? "" : ", ") + write(call_.argument(name));
    return text;
  }

  /// A `text` that is given stands for the first of them.
  std::string all_arguments(std::string text = "") {
    bool by_name = false;
    for (const SourceArgument& argument : std::span(call_.op().arguments).subspan(text.empty() ? 0 : 1)) {
      by_name = by_name || argument.is_keyword || argument.is_default;
      if (argument.is_default) continue;
      text += (text.empty() ? "" : ", ") + (by_name ? argument.name + "=" : "");
      // Capture switches cuDNN off while it traces.
      text += argument.name.starts_with("cudnn_enable") ? "torch.backends.cudnn.enabled" : write(argument.value);
    }
    return text;
  }

  Value finish(std::string code, bool returns_tuple) {
    const SourceOperator& op = call_.op();
    const bool is_opaque = std::ranges::any_of(op.results, &SourceResult::is_opaque);
    Node node{Library{op.target, std::move(code), returns_tuple, op.is_random, reads_sizes_, op.is_view, is_opaque},
              operands_};
    if (!returns_tuple && !op.results.empty()) {
      node.shape = call_.shape();
      node.dtype = call_.dtype();
    }
    return {call_.builder(), call_.builder().add(std::move(node))};
  }

 private:
  static std::string python(std::monostate /*none*/) { return "None"; }
  static std::string python(bool flag) { return flag ? "True" : "False"; }
  static std::string python(int64_t number) { return std::to_string(number); }
  static std::string python(DType dtype) { return fmt::format("torch.{}", name_of(dtype)); }
  static std::string python(Device /*device*/) { return "{device}"; }
  std::string python(Extent size) {
    reads_sizes_ = true;
    return spelled(size);
  }

  std::string python(const Verbatim& verbatim) {
    reads_sizes_ = reads_sizes_ || verbatim.reads_sizes;
    return verbatim.code;
  }

  static std::string python(double number) {
    const std::string digits = fmt::format("{}", number);
    if (!std::isfinite(number)) return "float(\"" + digits + "\")";
    return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
  }

  static std::string python(const std::string& text) {
    std::string quoted = "\"";
    for (const char letter : text) {
      const auto code = static_cast<unsigned char>(letter);
      const bool is_special = code < ' ' || std::string_view("\"\\{}").find(letter) != std::string_view::npos;
      quoted += is_special ? fmt::format("\\x{:02x}", code) : std::string(1, letter);
    }
    return quoted + "\"";
  }

  std::string python(TensorId id) {
    const NodeId node = call_.lowered(id).node;
    const auto position = std::find(operands_.begin(), operands_.end(), node) - operands_.begin();
    if (static_cast<size_t>(position) == operands_.size()) operands_.push_back(node);
    return fmt::format("{{{}}}", position);
  }

  std::string python(const std::vector<SourceValue>& items) {
    std::string text;
    for (const SourceValue& item : items) text += (text.empty() ? "" : ", ") + write(item);
    return "[" + text + "]";
  }

  const Call& call_;
  std::vector<NodeId> operands_;
  bool reads_sizes_ = false;
};

Value part_of(const Call& call, Value tuple, int position, size_t result) {
  const SourceResult& type = call.op().results[result];
  return tuple.sibling(call.builder().add({Part{position}, {tuple.id()}, type.shape, type.dtype}));
}

/// Whether the argument is an input that is overwritten in the end, and that nothing else reads until then.
bool may_overwrite(const Call& call, std::string_view name) {
  const LoweredTensor& tensor = call.lowered(*call.argument(name).as<TensorId>());
  return tensor.is_updated && tensor.readers == 1;
}

/// Capture has replaced batch_norm with its native kernel, where eager would choose cuDNN and update in place.
Results call_batch_norm(const Call& call) {
  const bool updates = call.op().results.size() == 5;
  if (call.wants(1) || call.wants(2)) return {};
  if (updates && !(may_overwrite(call, "running_mean") && may_overwrite(call, "running_var"))) return {};
  CallWriter writer(call);
  std::string code = "torch.nn.functional.batch_norm(";
  code += writer.arguments({"input", "running_mean", "running_var", "weight", "bias"});
  code += fmt::format(", {}, {})", call.flag("training") ? "True" : "False", writer.arguments({"momentum", "eps"}));
  if (!updates) return {writer.finish(code, false)};
  const Value tuple = writer.finish("(" + code + ", " + writer.arguments({"running_mean", "running_var"}) + ")", true);
  const Value result = part_of(call, tuple, 0, 0);
  return {result, result, result, part_of(call, tuple, 1, 3), part_of(call, tuple, 2, 4)};
}

/// Python for the operator's function.
std::string function_of(const std::string& target) {
  // A kernel's result need not have the strides that let eager take a view.
  if (target == "aten.view.default" || target == "aten._unsafe_view.default") return "torch.reshape";
  if (target.ends_with(".from"))
    return fmt::format("getattr(torch.ops.{}, \"from\")", target.substr(0, target.size() - 5));
  if (target.starts_with("host.")) return target.substr(target.find('.') + 1);
  // Arithmetic on sizes that depend on data.
  if (target.starts_with("python.")) return "__import__(\"operator\")." + target.substr(target.find('.') + 1);
  return "torch.ops." + target;
}

}  // namespace

bool draws_like_its_operand(const SourceOperator& op) {
  static const std::set<std::string, std::less<>> kDraws{
      "aten.bernoulli.p",        "aten.cauchy.default",       "aten.exponential.default",
      "aten.geometric.default",  "aten.log_normal.default",   "aten.normal_functional.default",
      "aten.rand_like.default",  "aten.randint_like.default", "aten.randint_like.low_dtype",
      "aten.randn_like.default", "aten.uniform.default"};
  return kDraws.contains(op.target);
}

Results call_draw(const Call& call, const SourceValue& order) {
  CallWriter writer(call);
  const std::string blank = writer.blank(order);
  // The functional form would draw row by row, whatever the order.
  if (call.op().target == "aten.bernoulli.p" && !call.has("generator"))
    return {writer.finish(blank + ".bernoulli_(" + writer.arguments({"p"}) + ")", false)};
  return {writer.finish(function_of(call.op().target) + "(" + writer.all_arguments(blank) + ")", false)};
}

Results call_library(const Call& call) {
  const SourceOperator& op = call.op();
  if (op.target.starts_with("aten._native_batch_norm_legit")) {
    if (Results results = call_batch_norm(call); !results.empty()) return results;
  }
  CallWriter writer(call);
  if (op.target == "aten.native_dropout.default" && call.has("train") && !call.wants(1)) {
    return {writer.finish("torch.dropout(" + writer.arguments({"input", "p", "train"}) + ")", false)};
  }
  const Value value = writer.finish(function_of(op.target) + "(" + writer.all_arguments() + ")", op.returns_tuple);
  if (!op.returns_tuple) return {value};
  Results parts;
  for (size_t i = 0; i < op.results.size(); ++i) parts.push_back(part_of(call, value, static_cast<int>(i), i));
  return parts;
}

}  // namespace kw
