#include "kernels/sm90/attention_passes.h"

#include <fmt/core.h>

#include <bit>

#include "kernels/sm90/attention_form.h"
#include "kernels/sm90/machine.h"

namespace kw::sm90 {

namespace {

constexpr int kTileKeys = 128;
constexpr int kStepQueries = 64;
constexpr int64_t kSlopeAndSumBytes = 49152;
constexpr int64_t kBarrierBytes = 512;

/// Some of a kernel's parameters, and the C++ that makes one value of them.
struct Parameters {
  std::vector<std::string> declared;
  std::string value;
};

Parameters one(const std::string& type, const std::string& name) { return {{type + " " + name}, name}; }
Parameters count(const std::string& name) { return {{"i64 " + name}, "int(" + name + ")"}; }
Parameters tiles(const std::string& name) { return one("const __grid_constant__ TensorMap", name); }
Parameters known(const std::string& value) { return {{}, value}; }

Parameters listed(const std::vector<Parameters>& parts, const std::string& open = "{", const std::string& close = "}") {
  Parameters all{{}, open};
  for (const Parameters& part : parts) {
    all.declared.insert(all.declared.end(), part.declared.begin(), part.declared.end());
    all.value += (&part == &parts.front() ? "" : ", ") + part.value;
  }
  all.value += close;
  return all;
}

Parameters strides(const std::string& name) {
  return listed({one("i64", name + "_batch"), one("i64", name + "_head"), one("i64", name + "_row")});
}

Parameters mask_of(const AttentionOperator& op) {
  if (op.mask.empty()) return known("{}");
  return listed({one("const " + op.mask + "*", "mask"), strides("mask"), one("u8*", "map"), strides("map"),
                 one("u32*", "hidden"), one(op.mask + "*", "biases"), count("mask_queries"), count("mask_keys")});
}

Parameters dropout_of(const AttentionOperator& op) {
  if (!op.drops) return known("{nullptr, 255, 1}");
  return listed({one("const u64*", "state"), {{"i64 most_kept"}, "u32(most_kept)"}, one("float", "kept_share")});
}

std::string name_of(const AttentionOperator& op, std::string_view role) {
  std::string name(role);
  if (op.is_causal) name += "_causal";
  if (!op.mask.empty()) name += op.mask == "bool" ? "_masked" : "_biased";
  if (op.drops) name += "_dropout";
  return fmt::format("{}_{}_{}", name, op.element == "Half" ? "f16" : "bf16", op.depth);
}

CudaKernel kernel_calling(const std::string& name, const Instantiation& instantiation, const std::string& entry,
                          const std::vector<Parameters>& arguments) {
  std::vector<std::string> values;
  for (const Parameters& argument : arguments) values.push_back(argument.value);
  return kernel_of(name, instantiation, "", listed(arguments).declared, statement_of(entry + "(", values, ");"));
}

std::string mask_type(const AttentionOperator& op) {
  return form_type("MaskValue", op.mask.empty() ? "bool" : op.mask);
}

CudaKernel map_kernel(const AttentionOperator& op, bool is_by_key) {
  return kernel_calling(name_of(op, is_by_key ? "attention_key_map" : "attention_map"),
                        {"mask_tensor.cuh", {}, kTileKeys},
                        fmt::format("map_mask<{}, {}, {}>", is_by_key, op.is_causal, op.mask),
                        {mask_of(op), count("heads"), count("rows")});
}

}  // namespace

AttentionPass attention_forward(const AttentionOperator& op) {
  const bool is_masked = !op.mask.empty();
  AttentionForm form = attention_form({.element = op.element,
                                       .depth = op.depth,
                                       .columns = op.depth,
                                       .is_causal = op.is_causal,
                                       .zeroes_empty_rows = is_masked,

                                       .is_mapped = is_masked,
                                       .drops = op.drops});
  form.instantiation.header = "attention_operator.cuh";
  form.instantiation.form.push_back(mask_type(op));
  AttentionPass pass{{}, form.keys};
  if (is_masked) {
    const auto rows = [&](const std::string& name) {
      return listed({one("const " + op.element + "*", name), strides(name)});
    };
    pass.kernels = {map_kernel(op, false),
                    kernel_calling(name_of(op, "attention_spoilt"), {"mask_tensor.cuh", {}, kTileKeys},
                                   fmt::format("find_spoilt_keys<{}, {}, {}>", op.depth, op.mask, op.element),
                                   {mask_of(op), rows("k"), rows("v"), one("bool*", "spoilt"), count("key_heads"),
                                    count("heads_per_key")})};
  }
  const Parameters problem =
      listed({mask_of(op), is_masked ? one("const bool*", "spoilt") : known("nullptr"), known("int(heads_per_key)"),
              known("int(heads / heads_per_key)"), known("scale"), dropout_of(op)},
             "OperatorProblem<Form>{");
  const Parameters sizes =
      listed({count("batches"), count("heads"), count("queries"), count("keys"), count("heads_per_key"), known("0, 0"),
              one("float", "scale"), one("i64", "out_batch"), one("i64", "out_head"), one("i64", "out_row")});
  const std::vector<Parameters> rest{
      tiles("q"), tiles("k"), tiles("v"), one(op.element + "*", "out"), one("float*", "log_sum_exp"), sizes};
  pass.kernels.push_back(
      kernel_of(name_of(op, "attention"), form.instantiation, "", listed({listed(rest), problem}).declared,
                statement_of("attention<Form>(", {problem.value, listed(rest, "", "").value}, ");")));
  return pass;
}

AttentionPass attention_backward(const AttentionOperator& op) {
  const int head = static_cast<int>(std::bit_ceil<unsigned>(std::max(op.depth, 64)));
  const bool is_wide = head > 64;
  const int stages = is_wide ? 2 : 5;
  const int value_buffers = is_wide ? 1 : 2;
  const std::vector<std::string> shape{form_type("Element", op.element), form_number("kDepth", op.depth),
                                       form_number("kHead", head), form_flag("kMasked", !op.mask.empty()),
                                       form_flag("kIsVast", op.element != "Half")};
  Instantiation main{"attention_backward.cuh", shape, 4 * kWarpgroup};
  main.form.insert(
      main.form.end(),
      {mask_type(op), form_flag("kCausal", op.is_causal), form_flag("kDrops", op.drops), form_number("kStages", stages),
       form_number("kValueBuffers", value_buffers), form_flag("kIsWide", is_wide),
       form_product("by_keys", op.element, kStepQueries, {.is_a_in_registers = !is_wide}),
       form_product("by_queries", op.element, head, {.is_a_in_registers = true, .is_b_transposed = true}),
       form_product("for_queries", op.element, 64, {.is_a_transposed = true, .is_b_transposed = true})});
  main.shared_bytes = int64_t{2} * kTileKeys * (2 + value_buffers) * head +
                      int64_t{stages} * kStepQueries * (4 * head + 8) + kSlopeAndSumBytes + kBarrierBytes;

  const Parameters work =
      listed({one("QueryNotes*", "notes"), one("float*", "sums"), one("int*", "counters"), count("batches"),
              count("heads"), count("queries"), count("groups"), one("float", "scale"), dropout_of(op)});
  const std::string written = op.element + "*";
  const std::string read = "const " + written;
  AttentionPass pass{{}, kStepQueries};
  if (!op.mask.empty()) pass.kernels.push_back(map_kernel(op, true));
  pass.kernels.push_back(
      kernel_calling(name_of(op, "attention_prepare"), {main.header, shape, 256}, "prepare_gradients<Form>",
                     {work, one(read, "out"), strides("out"), one(read, "gradient"), strides("gradient"),
                      one("const float*", "log_sum_exp"), one("const float*", "its_gradient")}));
  pass.kernels.push_back(kernel_calling(
      name_of(op, "attention_backward"), main, "attention_backward<Form>",
      {tiles("q"), tiles("k"), tiles("v"), tiles("gradient"),
       listed({work, count("keys"), count("heads_per_key"), count("heads_per_tile"), count("is_ordered"),
               one(written, "k_gradient"), strides("k"), one(written, "v_gradient"), strides("v"), mask_of(op)})}));
  pass.kernels.push_back(kernel_calling(name_of(op, "attention_finish"), {main.header, shape, kWarpgroup},
                                        "finish_gradients<Form>", {work, one(written, "q_gradient"), strides("q")}));
  return pass;
}

int64_t heads_in_a_tile(int64_t heads_per_key, int64_t key_heads_in_all, int64_t keys, bool is_causal, int cores) {
  // The longest causal tile is twice the mean.
  const int64_t wanted = is_causal ? int64_t{7} * cores / 4 : int64_t{7} * cores / 8;
  const int64_t tiles = key_heads_in_all * parts(keys, kTileKeys);
  int64_t heads = heads_per_key;
  while (heads > 1 && (heads_per_key % heads != 0 || tiles * (heads_per_key / heads) < wanted)) --heads;
  return heads;
}

}  // namespace kw::sm90
