#include "kernels/source.h"

#include <fmt/core.h>

#include "base/text.h"

namespace kw {

namespace {

constexpr size_t kColumnLimit = 120;

const std::map<std::string_view, std::string_view>& texts() {
  static const std::map<std::string_view, std::string_view> by_name{
#include "texts.inc"
  };
  return by_name;
}

/// The items with commas between them, on as many lines as it takes.
std::string wrapped(const std::vector<std::string>& items, const std::string& before, const std::string& after = "") {
  std::string text;
  std::string line;
  for (size_t i = 0; i < items.size(); ++i) {
    if (!line.empty() && before.size() + line.size() + items[i].size() + after.size() + 2 > kColumnLimit) {
      text.append(before).append(line).append(after).append("\n");
      line.clear();
    }
    line += (line.empty() ? "" : " ") + items[i] + (i + 1 < items.size() ? "," : "");
  }
  return text + before + line + after;
}

}  // namespace

CudaKernel kernel_of(const std::string& name, const Instantiation& instantiation, const std::string& declarations,
                     const std::vector<std::string>& parameters, const std::string& body) {
  std::string source = fmt::format("#include \"{}\"\n", instantiation.header);
  if (declarations.find("fast_") != std::string::npos) source += "#include \"activations.cuh\"\n";
  std::vector<std::string> form = instantiation.form;
  if (instantiation.shared_bytes > 0) form.push_back(form_number("kSharedBytes", instantiation.shared_bytes));
  if (!form.empty()) source += "\nstruct Form {\n  " + join(form, "\n  ") + "\n};\n";
  if (!declarations.empty()) source += "\n" + declarations;
  source += fmt::format("\nextern \"C\" __global__ void __launch_bounds__({}, {})", instantiation.threads,
                        instantiation.blocks_per_core);
  if (instantiation.cluster > 1) source += fmt::format(" __cluster_dims__({}, 1, 1)", instantiation.cluster);
  source += fmt::format(" {}(\n{}) {{\n  {}\n}}\n", name, wrapped(parameters, "    "), body);
  return {name, source, instantiation.threads, instantiation.shared_bytes};
}

std::string statement_of(const std::string& head, const std::vector<std::string>& items, const std::string& tail) {
  const std::string line = head + join(items, ", ") + tail;
  return line.size() + 2 <= kColumnLimit ? line : head + "\n" + wrapped(items, "      ") + tail;
}

std::string form_number(std::string_view name, int64_t value) {
  return fmt::format("static constexpr int {} = {};", name, value);
}

std::string form_flag(std::string_view name, bool value) {
  return fmt::format("static constexpr bool {} = {};", name, value);
}

std::string form_type(std::string_view name, std::string_view type) {
  return fmt::format("using {} = {};", name, type);
}

std::string form_product(std::string_view name, std::string_view element, int columns, Operands operands) {
  const int sums = columns / 2;
  const bool is_fp8 = element == "Float8";
  const std::string type = is_fp8 ? "e4m3" : (element == "Half" ? "f16" : "bf16");
  std::vector<std::string> places;
  std::vector<std::string> outputs;
  for (int i = 0; i < sums; ++i) {
    places.push_back(fmt::format("%{}", i));
    outputs.push_back(fmt::format("\"+f\"(d[{}])", i));
  }
  const bool is_shared = !operands.is_a_in_registers;
  const int b = sums + (is_shared ? 1 : 4);
  const std::string a =
      is_shared ? fmt::format("%{}", sums) : fmt::format("{{%{}, %{}, %{}, %{}}}", sums, sums + 1, sums + 2, sums + 3);
  std::string transposes;
  if (is_shared && !is_fp8) transposes += fmt::format(", {:d}", operands.is_a_transposed);
  if (!is_fp8) transposes += fmt::format(", {:d}", operands.is_b_transposed);
  return fmt::format(
      "DEVICE static void {}(float (&d)[{}], {} a, u64 b, bool adds) {{\n"
      "    asm volatile(\"{{ .reg .pred adds; setp.ne.b32 adds, %{}, 0;\"\n"
      "      \"wgmma.mma_async.sync.aligned.m64n{}k{}.f32.{}.{} {{\"\n{}\n"
      "      \"}}, {}, %{}, adds, 1, 1{}; }}\" :\n{} :\n"
      "      {}, \"l\"(b), \"r\"(int(adds)));\n  }}",
      name, sums, is_shared ? "u64" : "const u32*", b + 1, columns, is_fp8 ? 32 : 16, type, type,
      wrapped(places, "      \"", "\""), a, b, transposes, wrapped(outputs, "      "),
      is_shared ? R"("l"(a))" : R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))");
}

std::map<std::string, std::string> headers_of(std::string_view source) {
  std::map<std::string, std::string> found;
  for (const auto& [name, text] : texts()) {
    if (source.find(fmt::format("#include \"{}\"", name)) == std::string_view::npos) continue;
    found.emplace(name, text);
    found.merge(headers_of(text));
  }
  return found;
}

}  // namespace kw
