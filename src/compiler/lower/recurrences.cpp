#include "compiler/lower/families.h"

namespace kw {

namespace {

/// The places in a direction's run of parameters.
constexpr int64_t kInputWeight = 0;
constexpr int64_t kHiddenWeight = 1;
constexpr int64_t kInputBias = 2;
constexpr int64_t kHiddenBias = 3;

/// A stack of recurrent layers. Each is one matmul for the inputs of all its steps, and a Recur node.
class Stack {
 public:
  Stack(const Call& call, Cell cell)
      : call_(call),
        recur_{cell},
        directions_(call.flag("bidirectional") ? 2 : 1),
        run_(call.flag("has_biases") ? 4 : 2) {}

  Results lower() const {
    const int64_t layers = call_.integer("num_layers");
    const bool projects = std::ssize(call_.list("params")) != layers * directions_ * run_;
    const bool drops_out = call_.flag("train") && call_.real("dropout") != 0 && layers > 1;
    if (projects || drops_out || !is_float(call_.dtype())) return {};
    const std::vector<int> order = call_.flag("batch_first") ? std::vector{1, 0, 2} : std::vector{0, 1, 2};
    Value x = call_.tensor("input").to(call_.dtype()).permuted(order);
    std::vector<std::vector<Value>> last(recur_.states());
    for (int64_t layer = 0; layer < layers; ++layer) {
      const Value states = run_layer(layer, x);
      const Extent steps = states.extent(1);
      const Extent units = states.extent(3) / directions_;
      for (int64_t state = 0; state < recur_.states(); ++state) {
        for (int64_t direction = 0; direction < directions_; ++direction) {
          last[state].push_back(states.sliced(0, state, 1)
                                    .sliced(1, direction == 0 ? Index(steps) - 1 : Index(0), 1)
                                    .sliced(3, direction * units, units));
        }
      }
      x = states.sliced(0, 0, 1).reshaped({steps, states.extent(2), states.extent(3)}).to(call_.dtype());
    }
    Results results{x.permuted(order)};
    for (const std::vector<Value>& pieces : last) results.push_back(concatenated(pieces, 0, layers * directions_));
    return results;
  }

 private:
  /// One of a layer's parameters, for both directions.
  Value parameter(int64_t layer, int64_t place) const {
    std::vector<Value> each;
    for (int64_t direction = 0; direction < directions_; ++direction)
      each.push_back(call_.tensor(call_.list("params")[(layer * directions_ + direction) * run_ + place]));
    return concatenated(each, 0, directions_ * each[0].extent(0)).to(call_.dtype());
  }

  Value first_state(int64_t layer, size_t state) const {
    const Value all = recur_.cell == Cell::Lstm ? call_.tensor(call_.list("hx")[state]) : call_.tensor("hx");
    return all.sliced(0, layer * directions_, directions_);
  }

  Value run_layer(int64_t layer, Value x) const {
    const Value weight = parameter(layer, kHiddenWeight);
    const auto bias = [&](int64_t place) {
      return call_.flag("has_biases") ? parameter(layer, place) : weight.constant(0.0).broadcast({weight.extent(0)});
    };
    Value gates = linear(x, parameter(layer, kInputWeight), call_.op().precision) + bias(kInputBias).widened();
    // A GRU's reset gate scales the hidden state's bias too.
    if (recur_.cell != Cell::Gru) gates = gates + bias(kHiddenBias).widened();
    std::vector<NodeId> operands{gates.id(), weight.id(), first_state(layer, 0).id()};
    if (recur_.cell == Cell::Lstm) operands.push_back(first_state(layer, 1).id());
    if (recur_.cell == Cell::Gru) operands.push_back(bias(kHiddenBias).id());
    const Shape shape{recur_.states(), x.extent(0), x.extent(1), directions_ * weight.extent(1)};
    return x.sibling(call_.builder().add({recur_, operands, shape, gates.dtype()}));
  }

  const Call& call_;
  Recur recur_;
  int64_t directions_;
  int64_t run_;  ///< parameters of one direction
};

}  // namespace

void add_recurrences(Lowerings& table) {
  const auto add = [&](std::string_view name, Cell cell) {
    table.add(name, [=](const Call& call) { return Stack(call, cell).lower(); });
  };
  add("rnn_tanh.input", Cell::Tanh);
  add("rnn_relu.input", Cell::Relu);
  add("gru.input", Cell::Gru);
  add("lstm.input", Cell::Lstm);
}

}  // namespace kw
