#include "compiler/targets/triton/triton.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/text.h"
#include "compiler/host/python.h"
#include "compiler/targets/ascend/npu_footprint.h"
#include "compiler/targets/triton/triton_ops.h"

namespace kw {

namespace {

/// Those around the whole of an expression.
std::string without_parentheses(const std::string& text) {
  int depth = 0;
  for (size_t i = 0; i + 1 < text.size(); ++i) {
    depth += static_cast<int>(text[i] == '(') - static_cast<int>(text[i] == ')');
    if (depth == 0) return text;
  }
  return depth == 0 ? text : text.substr(1, text.size() - 2);
}

using tile::Statement;

/// A longer expression gets a line of its own.
constexpr size_t kLongestInlined = 56;

bool asserts(const std::vector<Statement>& body) {
  return std::any_of(body.begin(), body.end(), [](const Statement& statement) {
    const auto* loop = statement.as<tile::Loop>();
    return statement.as<tile::Assert>() != nullptr || (loop != nullptr && asserts(loop->body));
  });
}

class Printer {
 public:
  Printer(const tile::Program& program, TritonDialect dialect)
      : program_(program),
        dialect_(dialect),
        texts_(program.values.size()),
        literals_(program.values.size()),
        uses_(program.values.size()),
        rounds_(tile::rounds_to_integers(program)) {
    for (const Extent size : tile::sizes_of(program)) identifiers_.reserve(spelled(size));
    for (const tile::Buffer& buffer : program.buffers) pointers_.push_back(identifiers_.fresh(buffer.name + "_ptr"));
    survey(program.body);
  }

  std::string print(const std::string& name, const std::string& purpose, const std::string& origin) {
    failure_ = python_string("index out of range" + (origin.empty() ? "" : " at " + origin));
    std::vector<std::string> parameters = pointers_;
    for (const Extent size : tile::sizes_of(program_)) parameters.push_back(spelled(size));
    code_ = (asserts(program_.body) ? "@triton.jit(debug=True)\n" : "@triton.jit\n") +
            call_lines("", "def " + name, parameters, ":");
    if (!purpose.empty()) code_ += "    \"\"\"" + purpose + "\"\"\"\n";
    if (is_ascend()) {
      program_id_ = identifiers_.fresh("tile");
      code_ += fmt::format("    for {} in range(tl.program_id(0), {}, tl.num_programs(0)):\n", program_id_,
                           fixed(program_.grid));
    }
    print(program_.body, is_ascend() ? "        " : "    ");
    return std::move(code_);
  }

 private:
  const tile::ValueInfo& info(tile::Value value) const { return program_.values[value]; }
  bool is_ascend() const { return dialect_ == TritonDialect::Ascend; }

  /// Whether its last instruction may be a multiplication that rounds.
  bool may_be_product(const Statement& statement) const {
    const auto* apply = statement.as<tile::Apply>();
    const Op op = apply != nullptr ? apply->op : Op::Cast;
    if (op == Op::Mul || op == Op::Gelu || op == Op::Mish) return is_float(info(statement.result).dtype);
    const bool passes_on = op == Op::Where || op == Op::Neg || statement.as<tile::Reshape>() != nullptr ||
                           statement.as<tile::Broadcast>() != nullptr || statement.as<tile::Permute>() != nullptr;
    return passes_on && reads_product(statement);
  }

  bool is_times_zero(const Statement& statement) const {
    const auto* apply = statement.as<tile::Apply>();
    return apply != nullptr && apply->op == Op::Mul && literals_[statement.operands[1]] == Scalar(0.0);
  }

  bool reads_product(const Statement& statement) const {
    return std::any_of(statement.operands.begin(), statement.operands.end(),
                       [&](tile::Value value) { return products_.contains(value); });
  }

  /// Finds a convolution's `row + tap - 1`: sums of a tile, a scalar and a constant that are compared with bounds.
  void note_padded_positions(const std::vector<Statement>& body) {
    std::set<tile::Value> compared;
    for (const Statement& statement : body) {
      const auto* apply = statement.as<tile::Apply>();
      if (apply != nullptr && is_comparison(apply->op))
        compared.insert(statement.operands.begin(), statement.operands.end());
    }
    const auto is_scalar = [&](const Index::Term& it) { return it.variable >= 0 && info(it.variable).shape.empty(); };
    for (const Statement& statement : body) {
      const auto* sum = statement.as<tile::Affine>();
      if (sum != nullptr && compared.contains(statement.result) && !info(statement.result).shape.empty() &&
          sum->index.constant() != 0 && std::ranges::any_of(sum->index.terms(), is_scalar))
        padded_positions_.insert(statement.result);
    }
  }

  /// Counts uses. One from a deeper loop counts twice, which keeps the value out of that loop.
  void survey(const std::vector<Statement>& body) {
    std::set<tile::Value> here;
    const auto use = [&](tile::Value value) { uses_[value] += here.contains(value) ? 1 : 2; };
    for (const Statement& statement : body) {
      for (const tile::Value read : reads(statement)) use(read);
      here.insert(statement.result);
      if (may_be_product(statement)) products_.insert(statement.result);
      if (const auto* loop = statement.as<tile::Loop>()) {
        survey(loop->body);
        if (!is_ascend() && has_dot(program_)) note_padded_positions(loop->body);
        for (const tile::Carried& carried : loop->carried) ++uses_[carried.next];
      }
    }
  }

  std::string filled(tile::Value value, const Scalar& number) const {
    const std::string shape = "[" + join_numbers(info(value).shape) + "]";
    return fmt::format("tl.full({}, {}, {})", shape, python_literal(number), triton_type(info(value).dtype));
  }

  /// A bare number takes the dtype of the tensor beside it, so it stands only where that is its own.
  std::vector<Expression> operand_texts(const Statement& statement, bool allows_literals) const {
    const bool has_tensor = std::any_of(statement.operands.begin(), statement.operands.end(), [&](tile::Value value) {
      return !literals_[value] && info(value).dtype == info(statement.operands.back()).dtype;
    });
    std::vector<Expression> texts;
    for (const tile::Value value : statement.operands) {
      const std::optional<Scalar>& literal = literals_[value];
      const DType dtype = info(value).dtype;
      const bool is_bare = literal && allows_literals &&
                           (dtype == DType::Float32 || (has_tensor && byte_size(dtype) >= 4 && !is_float(dtype)));
      const bool is_natural = is_bare && (has_tensor || statement.operands.size() == 3);
      texts.push_back(is_natural ? Expression{python_literal(*literal),
                                              as_double(*literal) < 0 ? Expression::Unary : Expression::Atom}
                                 : texts_[value]);
    }
    return texts;
  }

  Expression index_text(const Index& index) const {
    const bool is_wide = tile::needs_64_bits(index);
    const std::string text = index.str([&](int value) {
      const bool widens = is_wide && info(value).dtype != DType::Int64;
      return widens ? fmt::format("tl.cast({}, tl.int64)", texts_[value].text)
                    : texts_[value].at_least(Expression::Atom);
    });
    if (index.as_variable() >= 0) return {text};
    const bool is_product = index.terms().size() == 1 && index.constant() == 0 && index.terms()[0].factor.factor() > 0;
    return {text, is_product ? Expression::Product : Expression::Sum};
  }

  /// The buffer plus an offset, added one shape at a time: no sum wraps, and the fewest are made on a whole tile.
  std::string pointer_text(int buffer, const Index& offset, const Statement& statement) const {
    std::map<std::pair<int64_t, FixedShape>, Index> by_shape{{{0, {}}, offset.constant()}};
    FixedShape spanned;
    for (const Index::Term& term : offset.terms()) {
      const FixedShape& shape = info(term.variable).shape;
      const auto first_long = std::find_if(shape.begin(), shape.end(), [](int64_t size) { return size > 1; });
      Index& part = by_shape[{shape.end() - first_long, shape}];
      part = part + Index::of(term);
      spanned.resize(std::max(spanned.size(), shape.size()), 1);
      for (size_t axis = 0; axis < shape.size(); ++axis) spanned[axis] = std::max(spanned[axis], shape[axis]);
    }
    std::string text = pointers_[buffer];
    for (const auto& [key, part] : by_shape) {
      if (part != 0)
        text += " + " + index_text(part).at_least(part.is_constant() ? Expression::Sum : Expression::Product);
    }
    for (const tile::Value operand : statement.operands) {
      const FixedShape& shape = info(operand).shape;
      const bool fits =
          shape.empty() || std::equal(shape.begin(), shape.end(), spanned.begin(), spanned.end(), std::less_equal<>());
      if (!fits) text += fmt::format(" + tl.zeros([{}], tl.int32)", join_numbers(shape));
    }
    return text;
  }

  Expression lanes_text(const FixedShape& shape) const {
    const std::string lanes = fmt::format("tl.arange(0, {})", element_count(shape));
    if (shape.size() == 1) return {lanes};
    return {lanes + "[" + join(shape, ", ", [](int64_t size) { return size > 1 ? ":" : "None"; }) + "]"};
  }

  Expression apply_text(const Statement& statement, Op op) const {
    const DType from = info(statement.operands.back()).dtype;
    const DType to = info(statement.result).dtype;
    // Fused with the subtraction, a product would keep digits that the same product has lost elsewhere, so that
    // x * s - max(x * s) would not be zero at the maximum.
    if (op == Op::Sub && !is_ascend() && reads_product(statement)) {
      const std::vector<Expression> terms = operand_texts(statement, false);
      return {fmt::format("libdevice.sub_rn({}, {})", terms[0].text, terms[1].text)};
    }
    if (const auto zeroed = zeroed_.find(statement.operands[0]);
        op == Op::Add && zeroed != zeroed_.end() && zeroed->second == statement.operands[1])
      return {"nan_if_infinite(" + texts_[zeroed->second].text + ")"};
    const bool is_library =
        op == Op::Pow || op == Op::Atan2 || (op == Op::Fmod && is_float(from)) || (op == Op::Div && rounds_);
    const std::vector<Expression> operands = operand_texts(statement, arity(op) > 1 && !is_library);
    if (op == Op::Bitcast) return {fmt::format("tl.cast({}, {}, bitcast=True)", operands[0].text, triton_type(to))};
    if (op == Op::Cast && to == DType::Bool)
      return {operands[0].at_least(Expression::BitOr) + " != 0", Expression::Comparison};
    if (op == Op::Cast) return {fmt::format("tl.cast({}, {})", operands[0].text, triton_type(to))};
    return triton_operation(op, from, operands, rounds_, dialect_);
  }

  std::vector<std::string> load_arguments(const Statement& statement, const tile::Load& load) const {
    std::vector<std::string> arguments{pointer_text(load.buffer, load.offset, statement)};
    if (!statement.operands.empty()) {
      const Scalar fill = is_float(info(statement.result).dtype) ? Scalar(as_double(load.fill)) : load.fill;
      arguments.insert(arguments.end(), {texts_[statement.operands[0]].text, python_literal(fill)});
    }
    if (load.reuse != tile::Reuse::Unknown && !is_ascend()) {
      arguments.push_back(
          fmt::format("eviction_policy=\"evict_{}\"", load.reuse == tile::Reuse::Again ? "last" : "first"));
    }
    return arguments;
  }

  Expression fold_text(const std::string& operand, const tile::Fold& fold, const tile::ValueInfo& result) const {
    const std::string axis = result.shape.empty() ? "None" : std::to_string(fold.axis);
    const std::string keep = result.shape.empty() ? "" : ", keep_dims=True";
    if (fold.reducer == Reducer::Product || (fold.reducer != Reducer::Sum && is_float(result.dtype))) {
      const std::string combine =
          fold.reducer == Reducer::Product ? "times" : fmt::format("nan_{}", name_of(fold.reducer));
      return {fmt::format("tl.reduce({}, {}, {}{})", operand, axis, combine, keep)};
    }
    return {fmt::format("tl.{}({}, {}{})", name_of(fold.reducer), operand, axis, keep)};
  }

  Expression expression(const Statement& statement) const {
    const tile::ValueInfo& result = info(statement.result);
    if (statement.as<tile::ProgramId>() != nullptr) return {"tl.program_id(0)"};
    if (statement.as<tile::Lanes>() != nullptr) return lanes_text(result.shape);
    if (const auto* affine = statement.as<tile::Affine>()) {
      const Expression sum = index_text(affine->index);
      return padded_positions_.contains(statement.result) ? Expression{sum.text + " + wide_zero()", Expression::Sum}
                                                          : sum;
    }
    if (const auto* apply = statement.as<tile::Apply>()) return apply_text(statement, apply->op);
    const std::string operands = join(statement.operands, ", ", [&](tile::Value value) { return texts_[value].text; });
    if (const auto* dot = statement.as<tile::Dot>()) {
      if (info(statement.operands[0]).dtype != DType::Float32) return {"tl.dot(" + operands + ")"};
      const char* exact = is_ascend() ? "ieee" : (dot->in_thirds ? "bf16x6" : "tf32x3");
      const char* rounded = is_ascend() ? "hf32" : "tf32";
      return {fmt::format("tl.dot({}, input_precision=\"{}\")", operands,
                          dot->precision == Precision::Tf32 ? rounded : exact)};
    }
    if (statement.as<tile::RoundedAdd>() != nullptr) {
      return {"rounded_add(" + operands + ")"};
    }
    if (const auto* fold = statement.as<tile::Fold>()) return fold_text(operands, *fold, result);
    if (const auto* prefix = statement.as<tile::Prefix>()) {
      return {
          fmt::format("tl.{}({}, {})", prefix->reducer == Reducer::Sum ? "cumsum" : "cumprod", operands, prefix->axis)};
    }
    if (statement.as<tile::Largest>() != nullptr)
      return {fmt::format("tl.topk({}, {})", operands, result.shape.back())};
    if (const auto* permute = statement.as<tile::Permute>()) {
      const std::string order = permute->order.size() == 2 ? "" : ", " + join_numbers(permute->order);
      return {fmt::format("tl.trans({}{})", operands, order)};
    }
    const char* function = statement.as<tile::Reshape>() != nullptr ? "reshape" : "broadcast_to";
    return {fmt::format("tl.{}({}, [{}])", function, operands, join_numbers(result.shape))};
  }

  std::string define(tile::Value value) {
    const tile::ValueInfo& it = info(value);
    const std::string fallback = it.dtype == DType::Bool ? "mask" : (is_float(it.dtype) ? "value" : "index");
    texts_[value] = {identifiers_.fresh(it.name.empty() ? fallback : it.name)};
    return texts_[value].text;
  }

  void note_constant(tile::Value value, const Scalar& number) {
    texts_[value] = {filled(value, number)};
    // Triton makes a bare number that is too small for a normal float32 a float64.
    const bool is_subnormal = std::fpclassify(static_cast<float>(as_double(number))) == FP_SUBNORMAL;
    if (info(value).shape.empty() && !is_subnormal) literals_[value] = number;
  }

  void print_loop(const Statement& statement, const tile::Loop& loop, const std::string& indent) {
    if (info(statement.operands[0]).dtype == DType::Bool) {
      code_ += fmt::format("{}if {}:\n", indent, without_parentheses(texts_[statement.operands[0]].text));
      return print(loop.body, indent + "    ");
    }
    for (const tile::Carried& carried : loop.carried) {
      code_ += fmt::format("{}{} = {}\n", indent, define(carried.current), texts_[carried.initial].text);
      texts_[carried.last] = texts_[carried.current];
    }
    const std::optional<Scalar>& fixed = literals_[statement.operands[0]];
    std::string range = fixed ? python_literal(*fixed) : without_parentheses(texts_[statement.operands[0]].text);
    const bool unrolls = loop.unroll > 1 && !is_ascend();  // each copy would take buffers of its own
    if (unrolls) range += fmt::format(", loop_unroll_factor={}", loop.unroll);
    // The launch's own number of stages applies only to what a dot reads.
    const bool loads_ahead = program_.stages > 1 && !is_ascend() && !unrolls && !has_dot(program_);
    if (loads_ahead) range += fmt::format(", num_stages={}", program_.stages);
    code_ += fmt::format("{}for {} in {}range({}):\n", indent, define(statement.result),
                         unrolls || loads_ahead ? "tl." : "", range);
    // With one carried value that is computed last, the loop can assign to it directly.
    const bool assigns_last =
        loop.carried.size() == 1 && !loop.body.empty() && loop.body.back().result == loop.carried[0].next;
    if (assigns_last) assigned_[loop.carried[0].next] = texts_[loop.carried[0].current].text;
    print(loop.body, indent + "    ");
    if (assigns_last || loop.carried.empty()) return;
    code_ += fmt::format("{}    {} = {}\n", indent,
                         join(loop.carried, ", ", [&](const tile::Carried& it) { return texts_[it.current].text; }),
                         join(loop.carried, ", ", [&](const tile::Carried& it) { return texts_[it.next].text; }));
  }

  void print(const std::vector<Statement>& body, const std::string& indent) {
    for (const Statement& statement : body) {
      const tile::Value result = statement.result;
      if (const auto* loop = statement.as<tile::Loop>()) {
        print_loop(statement, *loop, indent);
      } else if (const auto* store = statement.as<tile::Store>()) {
        std::vector<std::string> arguments{pointer_text(store->buffer, store->offset, statement)};
        for (const tile::Value operand : statement.operands) arguments.push_back(texts_[operand].text);
        if (store->reducer) arguments.emplace_back("sem=\"relaxed\"");
        const std::string_view how =
            store->reducer == Reducer::Sum ? "add" : name_of(store->reducer.value_or(Reducer::Sum));
        code_ += call_lines(indent, store->reducer ? fmt::format("tl.atomic_{}", how) : "tl.store", arguments);
      } else if (statement.as<tile::Await>() != nullptr) {
        code_ += indent + "await_last_kernel()\n";
      } else if (statement.as<tile::Barrier>() != nullptr) {
        code_ += indent + "tl.debug_barrier()\n";
      } else if (statement.as<tile::Assert>() != nullptr) {
        code_ += call_lines(indent, "tl.device_assert", {texts_[statement.operands[0]].text, failure_});
      } else if (statement.as<tile::Load>() != nullptr && result < 0) {
        code_ += call_lines(indent, "prefetch", load_arguments(statement, *statement.as<tile::Load>()));
      } else if (const auto* load = statement.as<tile::Load>()) {
        const std::vector<std::string> arguments = load_arguments(statement, *load);
        // Triton-Ascend loads truth values as bytes.
        const bool is_byte = is_ascend() && info(result).dtype == DType::Bool;
        code_ += call_lines(indent, define(result) + " = tl.load", arguments, is_byte ? " != 0" : "");
      } else if (statement.as<tile::ProgramId>() != nullptr && is_ascend()) {
        texts_[result] = {program_id_};
      } else if (const auto* constant = statement.as<tile::Constant>()) {
        note_constant(result, constant->value);
      } else if (const auto* size = statement.as<tile::SizeOf>()) {
        const std::string text = spelled(size->extent);
        texts_[result] = {text, text == spelled_whole(size->extent) ? Expression::Atom : Expression::Product};
      } else if (const auto assigned = assigned_.find(result); assigned != assigned_.end()) {
        code_ += fmt::format("{}{} = {}\n", indent, assigned->second, expression(statement).text);
      } else {
        const Expression value = expression(statement);
        texts_[result] = value;
        if (uses_[result] == 1 && info(result).name.empty() && value.text.size() <= kLongestInlined) {
          if (is_times_zero(statement)) zeroed_[result] = statement.operands[0];
          continue;
        }
        code_ += fmt::format("{}{} = {}\n", indent, define(result), value.text);
      }
    }
  }

  const tile::Program& program_;
  TritonDialect dialect_;
  Identifiers identifiers_;
  std::string program_id_;  ///< on an NPU, the counter of the loop over the grid
  std::vector<std::string> pointers_;
  std::vector<Expression> texts_;
  std::vector<std::optional<Scalar>> literals_;
  std::vector<int> uses_;
  std::set<tile::Value> products_;
  std::set<tile::Value> padded_positions_;
  std::map<tile::Value, std::string> assigned_;
  std::map<tile::Value, tile::Value> zeroed_;  ///< what each product with zero is of
  bool rounds_;
  std::string failure_;  ///< what a check of an index says
  std::string code_;
};

}  // namespace

std::string triton_kernel(const tile::Program& program, const std::string& name, const std::string& purpose,
                          const std::string& origin, const Chip& chip) {
  return Printer(program, chip.npu ? TritonDialect::Ascend : TritonDialect::Gpu).print(name, purpose, origin);
}

std::string triton_launch(const tile::Program& program, const std::string& name, const Chip& chip) {
  std::vector<std::string> arguments;
  for (const tile::Buffer& buffer : program.buffers) arguments.push_back(buffer.name);
  for (const Extent size : tile::sizes_of(program)) arguments.push_back(spelled(size));
  Extent grid = program.grid;
  if (chip.npu) {
    grid = std::min<int64_t>(fixed(grid), has_dot(program) ? chip.npu->cube_cores : chip.cores);
    arguments.emplace_back("multibuffer=True");
  } else {
    arguments.push_back(fmt::format("num_warps={}", program.warps));
    arguments.push_back(fmt::format("num_stages={}", program.stages));
  }
  const auto awaits = [](const Statement& statement) { return statement.as<tile::Await>() != nullptr; };
  if (std::any_of(program.body.begin(), program.body.end(), awaits)) arguments.emplace_back("launch_pdl=True");
  if (asserts(program.body)) arguments.emplace_back("sanitize_overflow=False");  // which `debug` would turn on
  return call_lines("    ", fmt::format("{}[({},)]", name, without_parentheses(spelled(grid))), arguments);
}

}  // namespace kw
