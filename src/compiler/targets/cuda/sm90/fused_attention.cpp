#include "compiler/targets/cuda/sm90/fused_attention.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "compiler/host/python.h"
#include "compiler/targets/cuda/cuda.h"
#include "compiler/targets/cuda/cuda_ops.h"
#include "kernels/sm90/attention_passes.h"

namespace kw::sm90 {

namespace {

/// Where FlashAttention's forward operator gives the state that its dropout was drawn from.
constexpr size_t kState = 6;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// With fewer, a mask has too few blocks for its map to pay.
constexpr int64_t kFewestMappedQueries = 256;

/// The first is scaled_dot_product_attention itself, which has no backward operator.
enum class Family { Whole, Flash, FlashOnHost, Cudnn, Efficient };

struct Pass {
  Family family;
  bool is_backward;
};

std::optional<Pass> pass_of(const std::string& target) {
  if (target == "aten.scaled_dot_product_attention.default") return Pass{Family::Whole, false};
  for (const auto& [name, family] : {std::pair{"flash_attention", Family::Flash},
                                     {"flash_attention_for_cpu", Family::FlashOnHost},
                                     {"cudnn_attention", Family::Cudnn},
                                     {"efficient_attention", Family::Efficient}}) {
    for (const bool is_backward : {false, true}) {
      if (target == fmt::format("aten._scaled_dot_product_{}{}.default", name, is_backward ? "_backward" : ""))
        return Pass{family, is_backward};
    }
  }
  return std::nullopt;
}

const char* python(bool flag) { return flag ? "True" : "False"; }

/// Writes a call of kernelwright/cuda_attention.py.
class PassWriter {
 public:
  PassWriter(const Call& call, Pass pass, const Chip& chip)
      : call_(call),
        pass_(pass),
        chip_(chip),
        q_(call.tensor("query")),
        k_(call.tensor("key")),
        v_(call.tensor("value")),
        dropout_(call.real("dropout_p")) {
    for (const char* name : {"attn_bias", "attn_mask"}) {
      if (call.has(name)) mask_ = call.tensor(name);
    }
  }

  bool fits() const {
    if (q_.rank() != 4 || k_.rank() != 4 || k_.extent(0) != q_.extent(0) || !is_multiple(q_.extent(1), k_.extent(1)) ||
        !is_float(q_.dtype()) || byte_size(q_.dtype()) != 2 || k_.shape() != v_.shape() ||
        element_count(q_.shape()) == 0 || element_count(k_.shape()) == 0 ||
        (mask_ && mask_->dtype() != q_.dtype() && mask_->dtype() != DType::Bool) ||
        (pass_.family == Family::Whole && !is_worth_a_map())) {
      return false;
    }
    const bool is_flash = pass_.family == Family::Flash;
    for (size_t i = pass_.is_backward ? 3 : 2; i < call_.op().results.size(); ++i) {
      if (call_.wants(i) && !(i == kState && dropout_ > 0)) return false;
    }
    // Only FlashAttention's dropout is the templates' own. Its causal mask ends at the last key, not at the first.
    return depth() % 8 == 0 && depth() <= (pass_.is_backward ? kWidestBackward : kWidestForward) && scale() > 0 &&
           std::isfinite(scale()) && (dropout_ == 0 || (is_flash && dropout_ < 1)) &&
           !(is_flash && call_.flag("is_causal") && q_.extent(2) != k_.extent(2));
  }

  Results forward() {
    std::optional<Value> state;
    if (dropout_ > 0) state = drawn_state();
    std::vector<std::string> arguments{how(attention_forward(described())), operand(q_), operand(k_), operand(v_)};
    add_settings(arguments, state);
    arguments.emplace_back(python(is_by_position(q_)));
    const NodeId both = finish("attention_forward", arguments);
    if (pass_.family == Family::Whole) return {result(both, 0, q_, q_.extent(1))};
    Value sums = part(both, 1, {q_.extent(0), q_.extent(1), q_.extent(2)}, DType::Float32);
    // What the library gives for a query that sees no key, and so what its backward pass expects.
    if (mask_ && pass_.family != Family::Cudnn) sums = where(equal(sums, -kInfinity), 0, sums);
    const Shape& wanted = call_.op().results[1].shape;
    Results results{result(both, 0, q_, q_.extent(1))};
    if (call_.wants(1)) {
      const bool is_padded = wanted[2] != q_.extent(2);
      results.push_back(is_padded ? sums.sliced(2, 0, wanted[2], 1, kInfinity) : sums.reshaped(wanted));
    }
    if (state) {
      results.resize(kState, results[0]);
      results.push_back(*state);
    }
    return results;
  }

  Results backward() {
    const Value gradient = call_.tensor(pass_.family == Family::Efficient ? "grad_out_" : "grad_out");
    const Value sums = call_.tensor("logsumexp").sliced(2, 0, q_.extent(2));
    const int64_t sharing = fixed(q_.extent(1)) / fixed(k_.extent(1));
    const int64_t together = heads_in_a_tile(sharing, typical(k_.extent(0) * k_.extent(1)), typical(k_.extent(2)),
                                             call_.flag("is_causal"), chip_.cores);
    std::vector<std::string> arguments{how(attention_backward(described()))};
    for (const Value tensor : {gradient, q_, k_, v_, call_.tensor("out"), sums}) arguments.push_back(operand(tensor));
    add_settings(arguments, dropout_ > 0 ? std::optional(call_.tensor("philox_seed")) : std::nullopt);
    arguments.push_back(
        "(" + join(std::array{q_, k_, v_}, ", ", [&](Value it) { return std::string(python(is_by_position(it))); }) +
        ")");
    arguments.push_back(std::to_string(together));
    const NodeId all = finish("attention_backward", arguments);
    const auto whole = [&](int position, Value like) {
      const Value parts = result(all, position, like, q_.extent(1) / together);
      if (together == sharing) return parts;
      const Shape apart{like.extent(0), like.extent(1), sharing / together, like.extent(2), like.extent(3)};
      return parts.reshaped(apart).widened().sum({2}).reshaped(like.shape()).to(like.dtype());
    };
    return {result(all, 0, q_, q_.extent(1)), whole(1, k_), whole(2, v_)};
  }

 private:
  int depth() const { return static_cast<int>(fixed(q_.extent(3))); }
  double scale() const { return call_.real("scale", 1 / std::sqrt(depth())); }

  /// Whether its mask is given, with a value for each score. Of any other the compiler can prove more.
  bool is_worth_a_map() const {
    if (!mask_ || mask_->rank() < 2 || typical(q_.extent(2)) < kFewestMappedQueries) return false;
    const Node& mask = mask_->node();
    const Index offset = offset_of(*mask_);
    // Numbers that differ by head are a bias, which hides nothing.
    if (mask.dtype != DType::Bool && mask_->rank() > 2 && offset.uses(mask_->rank() - 3)) return false;
    return call_.builder()[mask.is<View>() ? mask.operands[0] : mask_->id()].is<Input>() &&
           offset.factor_of(mask_->rank() - 1) == 1 && offset.uses(mask_->rank() - 2);
  }

  AttentionOperator described() const {
    const std::string element = cuda_type(q_.dtype());
    return {element, depth(), call_.flag("is_causal"), mask_ ? cuda_type(mask_->dtype()) : "", dropout_ > 0};
  }

  /// Whether the library lays out what goes with this tensor as [batch, position, head].
  bool is_by_position(Value tensor) const {
    if (pass_.family == Family::Efficient || (pass_.family == Family::FlashOnHost && pass_.is_backward)) return true;
    const Index offset = offset_of(tensor);
    return typical(offset.factor_of(1)) < typical(offset.factor_of(2));
  }

  /// In the tensor that it is a view of, if it is one.
  Index offset_of(Value tensor) const {
    const View* view = tensor.node().as<View>();
    if (view == nullptr) return flatten(axes_of(tensor.shape()), tensor.shape());
    return flatten(view->access.coordinates, call_.builder()[tensor.node().operands[0]].shape);
  }

  std::string passed(NodeId node) {
    operands_.push_back(node);
    return fmt::format("{{{}}}", operands_.size() - 1);
  }

  /// A view that only reshapes and permutes an argument is left to PyTorch. The argument may then have gaps, as queries
  /// saved from one projection with the keys and values do, and is not copied.
  std::string operand(Value tensor) {
    const View* view = tensor.node().as<View>();
    if (view == nullptr || !view->access.bounds.empty()) return passed(tensor.id());
    const Value whole = tensor.sibling(tensor.node().operands[0]);
    const Index offset = offset_of(tensor);
    std::vector<int> order = axis_range(0, tensor.rank());
    std::ranges::stable_sort(order, std::greater(), [&](int axis) { return typical(offset.factor_of(axis)); });
    Shape stored;
    Coordinates at;
    FixedShape places(order.size());
    for (const int axis : order) {
      places[axis] = std::ssize(stored);
      stored.push_back(tensor.extent(axis));
      at.push_back(axes_of(tensor.shape())[axis]);
    }
    if (!whole.node().is<Input>() || element_count(stored) != element_count(whole.shape()) ||
        flatten(at, stored) != offset)
      return passed(tensor.id());
    const bool reshapes = stored != whole.shape();
    reads_sizes_ |= reshapes && std::ranges::any_of(stored, [](Extent it) { return is_run_time(it); });
    return fmt::format("{}{}.permute({})", passed(whole.id()), reshapes ? ".reshape(" + python_tuple(stored) + ")" : "",
                       join_numbers(places));
  }

  std::string how(const AttentionPass& pass) {
    for (const CudaKernel& kernel : pass.kernels) definitions_.push_back(cuda_definition(kernel));
    return fmt::format("AttentionPass([{}], {}, {})",
                       join(pass.kernels, ", ", [](const CudaKernel& it) { return it.name; }), pass.rows, chip_.cores);
  }

  void add_settings(std::vector<std::string>& arguments, std::optional<Value> state) {
    arguments.push_back(mask_ ? operand(*mask_) : "None");
    arguments.push_back(fmt::format("{:#}", scale()));
    arguments.push_back(state ? fmt::format("({}, {})", dropout_, operand(*state)) : "None");
  }

  /// The library moves the generator on by as much for one query as for all, and does so in a CUDA graph too.
  Value drawn_state() const {
    const std::string code = fmt::format("torch.ops.{}({{0}}[:, :, :1], {{1}}[:, :, :1], {{1}}[:, :, :1], {})[{}]",
                                         call_.op().target, dropout_, kState);
    const Library library{.name = call_.op().target, .call = code, .is_random = true};
    return q_.sibling(call_.builder().add({library, {q_.id(), k_.id()}, {2}, call_.op().results[kState].dtype}));
  }

  NodeId finish(const std::string& function, const std::vector<std::string>& arguments) const {
    return call_.builder().add({Library{.name = function,
                                        .call = function + "(" + join(arguments, ", ") + ")",
                                        .returns_tuple = true,
                                        .reads_sizes = reads_sizes_,
                                        .definitions = definitions_},
                                operands_});
  }

  Value part(NodeId tuple, int position, const Shape& shape, DType dtype) const {
    return q_.sibling(call_.builder().add({Part{position}, {tuple}, shape, dtype}));
  }

  Value result(NodeId tuple, int position, Value like, Extent heads) const {
    Shape shape{like.extent(0), heads, like.extent(2), like.extent(3)};
    if (!is_by_position(like)) return part(tuple, position, shape, like.dtype());
    std::swap(shape[1], shape[2]);
    return part(tuple, position, shape, like.dtype()).permuted({0, 2, 1, 3});
  }

  const Call& call_;
  Pass pass_;
  const Chip& chip_;
  Value q_;
  Value k_;
  Value v_;
  std::optional<Value> mask_;
  double dropout_;
  bool reads_sizes_ = false;
  std::vector<NodeId> operands_;
  std::vector<std::string> definitions_;
};

}  // namespace

Results lower_fused_attention(const Call& call, const Chip& chip) {
  const std::optional<Pass> pass = pass_of(call.op().target);
  if (!pass) return {};
  PassWriter writer(call, *pass, chip);
  if (!writer.fits()) return {};
  return pass->is_backward ? writer.backward() : writer.forward();
}

}  // namespace kw::sm90
