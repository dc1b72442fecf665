#include "kernels/operators.h"

#include <fmt/core.h>

#include <numeric>

#include "kernels/sm90/matmul_forms.h"
#include "kernels/sm90/row_forms.h"

namespace kw {

namespace {

int lanes_for(const std::string& element, int64_t alignment) {
  return static_cast<int>(std::gcd<int64_t>(alignment, element == "float" ? 4 : 8));
}

std::vector<CudaLaunch> row_launches(const std::string& name, std::vector<sm90::RowForm> forms,
                                     const std::vector<std::string>& types, const std::vector<std::string>& parameters,
                                     const std::string& problem) {
  std::vector<CudaLaunch> launches;
  for (sm90::RowForm& form : forms) {
    form.instantiation.header = "norms.cuh";
    form.instantiation.form.insert(form.instantiation.form.begin(), types.begin(), types.end());
    const std::string body = "reduce_rows<Form>(" + problem + ", rows, int(columns));";
    launches.push_back({kernel_of(name, form.instantiation, "", parameters, body), form.blocks});
  }
  return launches;
}

}  // namespace

std::vector<CudaLaunch> swiglu_launches(const std::string& out, int64_t tokens, int64_t columns, int64_t depth,
                                        int cores) {
  const std::string map = "const __grid_constant__ TensorMap ";
  const std::string body = fmt::format(
      "const SwiGlu<{}, {}> problem{{x_scale, gate_scale, up_scale, out, int(x_step), int(gate_step), int(up_step),\n"
      "                                      int(columns)}};\n"
      "  matmul<Form>(problem, x, gate, up, {{1, int(tokens), int(columns), int(depth)}}, nullptr);",
      out, columns % 8 == 0);
  std::vector<CudaLaunch> launches;
  for (sm90::MatmulForm& form : sm90::matmul_forms({"Float8", true, 1, tokens, columns, depth}, cores)) {
    form.instantiation.header = "swiglu.cuh";
    launches.push_back({kernel_of("swiglu_kernel", form.instantiation, "",
                                  {map + "x", map + "gate", map + "up", "const float* x_scale",
                                   "const float* gate_scale", "const float* up_scale", out + "* out", "i64 x_step",
                                   "i64 gate_step", "i64 up_step", "i64 tokens", "i64 columns", "i64 depth"},
                                  body),
                        form.blocks, form.b_lines});
  }
  return launches;
}

std::vector<CudaLaunch> add_norm_launches(const std::string& element, const std::string& weight, bool centres,
                                          int64_t rows, int64_t columns, int cores) {
  return row_launches("add_norm_kernel",
                      sm90::row_forms(centres ? "kMoments" : "kSum", rows, columns, lanes_for(element, columns), cores),
                      {form_type("Element", element), form_type("Weight", weight)},
                      {"const " + element + "* x", "const " + element + "* residual", "const " + weight + "* weight",
                       "const " + weight + "* bias", element + "* out", element + "* sum", "i64 rows", "i64 columns",
                       "float alpha", "float epsilon"},
                      "AddNorm<Form>{x, residual, weight, bias, out, sum, int(columns), alpha, epsilon}");
}

std::vector<CudaLaunch> quantize_launches(const std::string& element, int64_t rows, int64_t columns, int cores) {
  return row_launches("quantize_kernel", sm90::row_forms("kMax", rows, columns, lanes_for(element, columns), cores),
                      {form_type("Element", element)},
                      {"const " + element + "* x", "const float* shared_scale", "Float8* out", "float* scales",
                       "i64 rows", "i64 columns"},
                      "Quantize<Form>{x, shared_scale, out, scales, int(columns)}");
}

CudaLaunch rope_launch(const std::string& element, const std::string& angle, bool is_interleaved,
                       const RopeShape& shape) {
  constexpr int kThreads = 512;
  const int lanes = lanes_for(element, std::gcd(shape.alignment, std::gcd(shape.pairs, shape.head_size)));
  const Instantiation instantiation{"rope.cuh",
                                    {form_type("Element", element), form_type("Angle", angle),
                                     form_number("kLanes", lanes), form_flag("kInterleaved", is_interleaved)},
                                    kThreads,
                                    0,
                                    1,
                                    3};
  std::vector<std::string> parameters;
  std::string body;
  for (const char* tensor : {"q", "k"}) {
    for (const char* parameter : {"const {1}* {0}", "{1}* {0}_out", "i64 {0}_heads", "i64 {0}0", "i64 {0}1", "i64 {0}2",
                                  "i64 {0}3", "i64 {0}4", "i64 {0}5"}) {
      parameters.push_back(fmt::format(fmt::runtime(parameter), tensor, element));
    }
    body += fmt::format("{{{0}, {0}_out, u32({0}_heads), {{{0}0, {0}1, {0}2}}, {{{0}3, {0}4, {0}5}}}}, ", tensor);
  }
  parameters.insert(parameters.end(), {"const " + angle + "* cos", "const " + angle + "* sin", "const i64* positions",
                                       "i64 rows", "i64 cos_stride", "i64 sin_stride", "i64 positions_stride",
                                       "i64 length", "i64 head_size", "i64 pairs"});
  const int64_t items = (shape.query_heads + shape.key_heads) * shape.length * (shape.head_size - shape.pairs) / lanes;
  return {kernel_of("rope_kernel", instantiation, "", parameters,
                    "rope<Form>(" + body +
                        "\n             {cos, sin, positions, rows, cos_stride, sin_stride, positions_stride}, length, "
                        "head_size, pairs);"),
          shape.batches * ((items + kThreads - 1) / kThreads)};
}

}  // namespace kw
