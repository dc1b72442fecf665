#include "compiler/anchors/contraction/bit_fields.h"

#include <algorithm>

#include "compiler/ir/arithmetic.h"

namespace kw {

namespace {

constexpr int64_t kLargestWithShortRuns = int64_t{1} << 23;
constexpr int kByteValues = 256;
constexpr int kSignificandBits = 23;

/// A node at some coordinates.
struct Element {
  NodeId id = -1;
  Coordinates at;
};

/// What an integer element is for each value of the one byte that it is computed from. A constant has one entry.
using Table = std::vector<Scalar>;

class Tabulator {
 public:
  explicit Tabulator(const Builder& builder) : builder_(builder) {}

  /// Empty if it has no table.
  Table of(NodeId id, const Coordinates& at) {
    const Node& node = builder_[id];
    if (is_float(node.dtype)) return {};
    if (const Fill* fill = node.as<Fill>()) return {fill->value};
    if (const Iota* iota = node.as<Iota>()) {
      const Index value = iota->value.substitute(at);
      return value.is_constant() ? Table{value.constant()} : Table{};
    }
    if (const View* view = node.as<View>()) {
      const Access access = view->access.at(at);
      if (access.bounds.empty()) return of(node.operands[0], access.coordinates);
      return std::ranges::any_of(access.bounds, &Bound::never_holds) ? Table{view->fill} : Table{};
    }
    if (node.is<Map>()) return of_map(node, at);
    if (!node.is<Input>() || byte_size(node.dtype) != 1 || node.dtype == DType::Bool) return {};
    if (bytes.id >= 0 && (bytes.id != id || bytes.at != at)) return {};
    bytes = {id, at};
    Table table;
    for (int64_t byte = 0; byte < kByteValues; ++byte) table.push_back(convert(byte, node.dtype));
    return table;
  }

  Element bytes;

 private:
  Table of_map(const Node& node, const Coordinates& at) {
    const Op op = node.as<Map>()->op;
    std::vector<Table> operands;
    size_t size = 1;
    for (const NodeId operand : node.operands) {
      size = std::max(size, operands.emplace_back(of(operand, at)).size());
      if (operands.back().empty()) return {};
      if (op == Op::Where && operands[0].size() == 1)
        return of(node.operands[as_double(operands[0][0]) != 0 ? 1 : 2], at);
    }
    Table table;
    std::vector<Scalar> values(operands.size());
    for (size_t byte = 0; byte < size; ++byte) {
      for (size_t i = 0; i < values.size(); ++i) values[i] = operands[i][byte % operands[i].size()];
      table.push_back(apply(op, values, builder_[node.operands.back()].dtype, node.dtype));
    }
    return table;
  }

  const Builder& builder_;
};

/// A level is `(bits ^ flip) + bias`. Flipping the highest bit makes a signed field an unsigned one.
struct Coding {
  int64_t flip = 0;
  int64_t bias = 0;
  bool operator==(const Coding&) const = default;
};

std::optional<Coding> coding_of(const Table& table, int64_t shift, int64_t width) {
  for (const int64_t flip : {int64_t{0}, int64_t{1} << (width - 1)}) {
    bool fits = table.size() == kByteValues;
    const int64_t bias = fits ? std::get<int64_t>(table[0]) - flip : 0;
    for (int64_t byte = 0; fits && byte < kByteValues; ++byte)
      fits = std::get<int64_t>(table[byte]) == (((byte >> shift) & ((1 << width) - 1)) ^ flip) + bias;
    if (fits) return Coding{flip, bias};
  }
  return std::nullopt;
}

/// The fields of an input's words.
struct Fields {
  Element words;  ///< the input of bytes, with its last coordinate counted in words
  Coding coding;
  Index position;  ///< of the lowest bit of each in its word
};

/// The sum over each run of x times its unsigned fields.
Value run_products(Value x, const Fields& fields, int64_t width) {
  Builder& builder = x.builder();
  const Shape shape = x.shape();
  const std::vector<int> in_run = axis_range(x.rank() - 2, x.rank());
  const auto by_field = [&](const Index& value) { return x.sibling(builder.iota(value, shape)).to(DType::Int32); };
  Node input = builder[fields.words.id];
  input.dtype = DType::Int32;
  input.shape.back() /= 4;
  Value words = x.sibling(builder.add(std::move(input))).viewed(shape, {fields.words.at});
  int64_t flips = 0;
  for (int64_t bit = 0; bit < 32; bit += width) flips |= fields.coding.flip << bit;
  if (flips != 0) words = map(Op::Xor, words, convert(flips, DType::Int32));
  // The upper half of a word reaches into the exponent, so it moves down first.
  const Value place = by_field(fields.position % 16);
  const Value half = map(Op::ShiftRight, words, by_field(fields.position / 16 * 16));
  const Value levels = (half & map(Op::ShiftLeft, (int64_t{1} << width) - 1, place)).bits_as(DType::Float32);
  // A level is now 2^(place - 149) times itself. x makes up for that, as far as its largest value leaves room.
  const Value largest = map(Op::Max, map(Op::Abs, x).reduced(Reducer::Max, in_run), 1.0).bits_as(DType::Int32);
  const Value exponent = map(Op::And, map(Op::ShiftRight, largest, kSignificandBits), 255);
  const auto power = [&](Value biased) { return map(Op::ShiftLeft, biased, kSignificandBits).bits_as(DType::Float32); };
  const Value sums = (x * power(380 - exponent - place) * levels).sum(in_run);
  return sums * static_cast<double>(1 << kSignificandBits) * power(exponent);
}

/// Of some step of the weights' formula: its sum with x over each run, or its value if that is one for the whole run.
struct Partial {
  Value value;
  bool is_summed = false;
};

/// Takes weights apart, for one width of field. Their last axis has become three: runs, words and fields.
class Parser {
 public:
  Parser(Value x, int64_t width, const std::function<bool(const Node&)>& is_constant)
      : builder_(x.builder()),
        x_(x),
        shape_(x.shape()),
        field_(x.rank() - 1),
        width_(width),
        is_constant_(is_constant) {}

  std::optional<Partial> partial_of(NodeId id, const Coordinates& at) {
    const Node node = builder_[id];
    if (!varies_in_run(id, at)) {
      Shape by_run = shape_;
      by_run[field_] = by_run[field_ - 1] = 1;
      return Partial{x_.sibling(id).viewed(by_run, {substitute(at, axes_of(by_run))}).to(DType::Float32)};
    }
    if (const std::optional<Fields> fields = is_float(node.dtype) ? std::nullopt : fields_of(id, at)) {
      const Value products = run_products(x_, *fields, width_);
      const Value bias = products.constant(fields->coding.bias);
      return Partial{fields->coding.bias == 0 ? products : products + summed({bias}), true};
    }
    if (const View* view = node.as<View>()) {
      const Access access = view->access.at(at);
      return access.bounds.empty() ? partial_of(node.operands[0], access.coordinates) : std::nullopt;
    }
    // Narrower arithmetic wraps or rounds on purpose.
    if (!node.is<Map>() || byte_size(node.dtype) < (is_float(node.dtype) ? 2 : 4) || node.dtype == DType::Float64)
      return std::nullopt;
    const Op op = node.as<Map>()->op;
    if (op == Op::Cast && (is_float(node.dtype) || !is_float(builder_[node.operands[0]].dtype)))
      return partial_of(node.operands[0], at);
    if (op != Op::Add && op != Op::Sub && op != Op::Mul && op != Op::Div) return std::nullopt;
    const std::optional<Partial> a = partial_of(node.operands[0], at);
    const std::optional<Partial> b = a ? partial_of(node.operands[1], at) : std::nullopt;
    if (!a || !b) return std::nullopt;
    if (op == Op::Add || op == Op::Sub) {
      const Value first = summed(*a);
      return Partial{map(op, first, summed(*b)), true};
    }
    if (b->is_summed && (a->is_summed || op == Op::Div)) return std::nullopt;
    return Partial{map(op, a->value, b->value), true};
  }

 private:
  Value summed(const Partial& it) const { return it.is_summed ? it.value : x_.sum({field_ - 1, field_}) * it.value; }

  bool varies_in_run(NodeId id, const Coordinates& at) const {
    const Node& node = builder_[id];
    const auto varies = [&](const Index& index) { return index.uses(field_) || index.uses(field_ - 1); };
    if (const Iota* iota = node.as<Iota>()) return varies(iota->value.substitute(at));
    if (const View* view = node.as<View>()) {
      const Access access = view->access.at(at);
      return std::ranges::any_of(access.bounds, varies, &Bound::value) ||
             varies_in_run(node.operands[0], access.coordinates);
    }
    if (node.is<Input>()) return std::ranges::any_of(at, varies);
    return std::ranges::any_of(node.operands, [&](NodeId operand) { return varies_in_run(operand, at); });
  }

  /// The first field of a byte is its lowest or its highest.
  std::optional<Fields> fields_of(NodeId id, const Coordinates& at) const {
    const Index field = axes_of(shape_)[field_];
    const int64_t in_byte = 8 / width_;
    for (const Index& position :
         {field * width_, field / in_byte * 8 + (Index(in_byte - 1) - field % in_byte) * width_}) {
      if (std::optional<Fields> found = fields_at(id, at, position)) return found;
    }
    return std::nullopt;
  }

  std::optional<Fields> fields_at(NodeId id, const Coordinates& at, const Index& position) const {
    std::optional<Fields> found;
    Coordinates point = axes_of(shape_);
    for (int64_t field = 0; field < fixed(shape_[field_]); ++field) {
      point[field_] = field;
      const int64_t bit = position.substitute(point).constant();
      Tabulator tabulator(builder_);
      const std::optional<Coding> coding = coding_of(tabulator.of(id, substitute(at, point)), bit % 8, width_);
      if (!coding || !is_constant_(builder_[tabulator.bytes.id])) return std::nullopt;
      Element words = tabulator.bytes;
      const Shape& stored = builder_[words.id].shape;
      const Index offset = flatten(words.at, stored) - bit / 8;
      if (stored.empty() || !is_multiple(stored.back(), 4) || offset % 4 != 0 || offset.factor_of(field_ - 1) != 4)
        return std::nullopt;
      words.at.back() = words.at.back() / 4;
      if (found && (found->coding != *coding || found->words.id != words.id || found->words.at != words.at))
        return std::nullopt;
      found = Fields{words, *coding, position};
    }
    return found;
  }

  Builder& builder_;
  Value x_;
  Shape shape_;
  int field_;  ///< the last axis
  int64_t width_;
  const std::function<bool(const Node&)>& is_constant_;
};

}  // namespace

std::optional<Value> terms_by_runs(Value x, Value weights, const std::function<bool(const Node&)>& is_constant) {
  // A small matmul waits for its longest thread, and not for the chip's rate.
  const bool is_small = is_at_most(element_count(x.shape()), kLargestWithShortRuns) && is_at_most(x.extent(-1), 4096);
  const int64_t words = is_small ? kMostRunWords / 2 : kMostRunWords;
  for (const int64_t width : {4, 8, 2}) {
    const int64_t in_word = 32 / width;
    Shape shape = x.shape();
    if (!is_multiple(shape.back(), words * in_word)) continue;
    shape.back() /= words * in_word;
    shape.insert(shape.end(), {words, in_word});
    const Value runs = weights.reshaped(shape);
    const std::optional<Partial> terms =
        Parser(x.reshaped(shape), width, is_constant).partial_of(runs.id(), axes_of(shape));
    if (terms && terms->is_summed) return terms->value.reshaped({shape.begin(), shape.end() - 2});
  }
  return std::nullopt;
}

}  // namespace kw
