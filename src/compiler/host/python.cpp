#include "compiler/host/python.h"

#include <fmt/core.h>

#include <cmath>
#include <iterator>
#include <sstream>
#include <utility>

#include "base/text.h"
#include "base/words.h"
#include "compiler/host/host_support.h"

namespace kw {

namespace {

constexpr size_t kLineWidth = 120;

std::string wrapped(const std::string& indent, const std::string& head, const std::vector<std::string>& items,
                    const std::string& tail) {
  const std::string whole = indent + head + join(items, ", ") + tail;
  if (whole.size() <= kLineWidth) return whole + "\n";
  std::string text = indent + head + "\n";
  std::string line;
  for (const std::string& item : items) {
    if (!line.empty() && line.size() + item.size() + 2 > kLineWidth) {
      text += line + "\n";
      line.clear();
    }
    line += (line.empty() ? indent + "    " : " ") + item + ",";
  }
  return text + line + "\n" + indent + tail + "\n";
}

}  // namespace

void Identifiers::reserve_words(const std::string& code) {
  std::string word;
  for (const char character : code + " ") {
    if (is_in_word(character) || character < 0) {
      word += character;
    } else {
      reserve(std::exchange(word, {}));
    }
  }
}

bool Identifiers::is_taken(const std::string& name) const {
  static const std::set<std::string> kReserved = [] {
    std::set<std::string> names(host_names().begin(), host_names().end());
    std::istringstream words(
        "False None True and as assert async await break class continue def del elif else except finally for from "
        "global if import in is lambda nonlocal not or pass raise return try while with yield "
        "float getattr list range zip self device keep torch triton tl libdevice jax jnp lax "
        "nan_max nan_min times exp_f32 tanh_f32 sigmoid_f32 gelu_f32 mish_f32 gelu_f64 mish_f64 "
        "rounded_add nan_if_infinite wide_zero prefetch await_last_kernel "
        "AttentionPass attention_forward attention_backward not_finite "
        "CudaKernel CudaTiles cuda_aligned cuda_count cuda_misfits CUDA_HEADERS prepare_weights launch_all BUILT_FOR");
    names.insert(std::istream_iterator<std::string>(words), {});
    return names;
  }();
  return taken_.contains(name) || kReserved.contains(name);
}

std::string Identifiers::first_free(const std::string& wanted) {
  if (!is_taken(wanted)) return wanted;
  int& number = last_number_.try_emplace(wanted, 2).first->second;
  while (is_taken(fmt::format("{}_{}", wanted, number))) ++number;
  return fmt::format("{}_{}", wanted, number);
}

std::string python_tuple(const Shape& numbers) { return "(" + spelled(numbers) + (numbers.size() == 1 ? ",)" : ")"); }

std::string python_tuple(const FixedShape& numbers) { return python_tuple(extents_of(numbers)); }

std::string torch_type(DType dtype) { return "torch." + std::string(name_of(dtype)); }

std::string python_literal(const Scalar& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return std::to_string(*integer);
  const double number = std::get<double>(value);
  if (std::isnan(number)) return "float(\"nan\")";
  if (std::isinf(number)) return number > 0 ? "float(\"inf\")" : "float(\"-inf\")";
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string python_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char character : text) {
    if (character == '"' || character == '\\') quoted += '\\';
    quoted += character == '\n' ? std::string("\\n") : std::string(1, character);
  }
  return quoted + '"';
}

std::string call_lines(const std::string& indent, const std::string& head, const std::vector<std::string>& arguments,
                       const std::string& tail) {
  return wrapped(indent, head + "(", arguments, ")" + tail);
}

std::string list_lines(const std::string& indent, const std::string& head, const std::vector<std::string>& items,
                       const std::string& tail) {
  return wrapped(indent, head + "[", items, "]" + tail);
}

std::string dict_lines(const std::string& indent, const std::string& head, const std::vector<std::string>& items,
                       const std::string& tail) {
  return wrapped(indent, head + "{", items, "}" + tail);
}

}  // namespace kw
