#include <algorithm>

#include "compiler/lower/families.h"

namespace kw {

namespace {

/// ATen's values of the argument `reduction`.
enum Reduction : int64_t { kNone = 0, kMean = 1, kSum = 2 };

std::vector<int> all_axes(Value x) { return axis_range(0, x.rank()); }

Value reduce_loss(const Call& call, Value loss) {
  if (call.integer("reduction") == kNone) return loss;
  return call.integer("reduction") == kMean ? loss.mean(all_axes(loss)) : loss.sum(all_axes(loss));
}

Value weighted(const Call& call, Value loss) { return call.has("weight") ? loss * call.operand("weight") : loss; }

Value difference(const Call& call) { return call.operand() - call.operand("target"); }

Value smooth_l1(const Call& call) {
  const double beta = call.real("beta");
  const Value distance = map(Op::Abs, difference(call));
  return beta == 0 ? distance : where(less(distance, beta), distance * distance * (0.5 / beta), distance - 0.5 * beta);
}

Value huber(const Call& call) {
  const double delta = call.real("delta");
  const Value distance = map(Op::Abs, difference(call));
  return where(less(distance, delta), distance * distance * 0.5, (distance - 0.5 * delta) * delta);
}

Value kl_divergence(const Call& call) {
  const Value target = call.operand("target");
  if (call.flag("log_target")) return map(Op::Exp, target) * (target - call.operand());
  return where(equal(target, 0), 0, target * map(Op::Log, target)) - target * call.operand();
}

Value binary_cross_entropy(const Call& call) {
  const Value x = call.operand();
  const Value target = call.operand("target");
  return weighted(call,
                  (target - 1) * map(Op::Max, map(Op::Log1p, -x), -100) - target * map(Op::Max, map(Op::Log, x), -100));
}

Value binary_cross_entropy_with_logits(const Call& call) {
  const Value x = call.operand();
  const Value target = call.operand("target");
  Value log_likelihood = log_sigmoid(x);
  if (call.has("pos_weight")) log_likelihood = log_likelihood * ((call.operand("pos_weight") - 1) * target + 1);
  return weighted(call, (1 - target) * x - log_likelihood);
}

Value distance(const Call& call, std::string_view a, std::string_view b) {
  // Integers wrap before `eps` makes them floats.
  const DType dtype = compute_type(call.promoted(a, b));
  const Value apart =
      (call.operand(a, dtype) - call.operand(b, dtype)).to(compute_type(call.dtype())) + call.real("eps");
  return vector_norm(apart, call.real("p"), axis_range(std::max(apart.rank() - 1, 0), apart.rank()));
}

Value triplet_margin(const Call& call) {
  Value negative = distance(call, "anchor", "negative");
  if (call.flag("swap")) negative = map(Op::Min, negative, distance(call, "positive", "negative"));
  return map(Op::Max, distance(call, "anchor", "positive") + call.real("margin") - negative, 0);
}

Value along_classes(const Call& call, Value x) {
  return x.rank() == 1 ? call.operand("weight") : per_channel(call.operand("weight"), x.rank());
}

/// Cross entropy with a probability for each class.
Value soft_cross_entropy(const Call& call, int axis) {
  const Value x = call.operand();
  const double smoothing = call.real("label_smoothing");
  Value target = call.operand("target");
  if (smoothing != 0) target = target * (1 - smoothing) + smoothing / static_cast<double>(fixed(x.extent(axis)));
  if (call.has("weight")) target = target * along_classes(call, x);
  return reduce_loss(call, -(log_softmax(x, axis) * target).sum({axis}));
}

/// The negative log likelihood of each target class. Logits are gathered first, and only then normalized.
Results lower_class_loss(const Call& call, bool of_logits) {
  const Value x = call.operand();
  const int axis = x.rank() == 1 ? 0 : 1;
  if (is_float(call.tensor("target").dtype())) return {soft_cross_entropy(call, axis)};
  Shape shape = x.shape();
  shape[axis] = 1;
  const Value target = call.operand("target", DType::Int64).reshaped(shape);
  const Value counts = unequal(target, call.integer("ignore_index"));
  const Value chosen = within(where(counts, target, 0), x.extent(axis));
  Value loss = -gather(call.tensor(), axis, chosen).widened();
  if (of_logits) {
    const Value pair = x.reduced(Reducer::Softmax, {axis});
    loss = pair.part(0) + loss + map(Op::Log, pair.part(1));
  }
  Value weight = x.constant(1.0);
  if (call.has("weight")) {
    weight = take(call.tensor("weight"), 0, {chosen}).to(x.dtype());
    loss = loss * weight;
  }
  if (const double smoothing = call.real("label_smoothing"); smoothing != 0) {
    const Value all = call.has("weight") ? log_softmax(x, axis) * along_classes(call, x) : log_softmax(x, axis);
    loss = loss * (1 - smoothing) - all.mean({axis}) * smoothing;
  }
  loss = where(counts, loss, 0);
  if (call.integer("reduction") != kMean) return {reduce_loss(call, loss)};
  return {loss.sum(all_axes(x)) / where(counts, weight, 0).sum(all_axes(x))};
}

}  // namespace

void add_losses(Lowerings& table) {
  const auto add = [&](std::string_view names, Value (*of_each)(const Call&)) {
    table.add(names, [=](const Call& call) {
      return is_float(call.dtype()) ? Results{reduce_loss(call, of_each(call))} : Results{};
    });
  };
  add("mse_loss", [](const Call& call) { return power(difference(call), 2); });
  add("l1_loss", [](const Call& call) { return map(Op::Abs, difference(call)); });
  add("smooth_l1_loss", smooth_l1);
  add("huber_loss", huber);
  add("kl_div", kl_divergence);
  add("binary_cross_entropy", binary_cross_entropy);
  add("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits);
  add("triplet_margin_loss", triplet_margin);
  add("pairwise_distance", [](const Call& call) { return distance(call, "x1", "x2"); });
  table.add("cross_entropy_loss", [](const Call& call) { return lower_class_loss(call, true); });
  table.add("nll_loss_nd nll_loss", [](const Call& call) { return lower_class_loss(call, false); });
}

}  // namespace kw
