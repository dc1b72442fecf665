#include "data/corpus/kernel_finder.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/words.h"
#include "syntax/python_forms.h"

namespace kw {

namespace {

constexpr size_t npos = std::string::npos;

/// With spaces for its comments and literals. `in_python`: the strings are where the code is.
std::string without_comments(std::string text, bool in_python) {
  for (size_t at = 0; at < text.size(); ++at) {
    size_t end = at;
    if (text.compare(at, 2, "//") == 0 || (in_python && text.compare(at, 2, "# ") == 0)) end = text.find('\n', at);
    if (text.compare(at, 2, "/*") == 0) end = text.find("*/", at);
    if (!in_python && text[at] == '"') {
      for (++end; end < text.size() && text[end] != '"' && text[end] != '\n';) end += text[end] == '\\' ? 2 : 1;
    }
    for (end = std::min(end, text.size()); at < end; ++at) text[at] = text[at] == '\n' ? '\n' : ' ';
  }
  return text;
}

size_t closing(const std::string& code, size_t opening, char close) {
  int depth = 0;
  for (size_t at = opening; at < code.size(); ++at) {
    if (code[at] == code[opening]) ++depth;
    if (code[at] == close && --depth == 0) return at;
  }
  return npos;
}

std::vector<Excerpt> cuda_kernels(const std::string& content, bool in_python) {
  constexpr std::string_view kMark = "__global__";
  if (content.find(kMark) == npos) return {};
  const std::string code = without_comments(content, in_python);
  std::vector<Excerpt> kernels;
  for (size_t at = 0; (at = code.find(kMark, at)) != npos; at += kMark.size()) {
    const size_t body = code.find_first_of("{;\"'", at);
    if (body == npos || code[body] != '{') continue;
    // The last parentheses before the body are the parameters; attributes come earlier.
    size_t parameters = npos;
    for (size_t open = code.find('(', at); open < body; open = code.find('(', closing(code, open, ')')))
      parameters = open;
    const size_t end = parameters == npos ? npos : closing(code, body, '}');
    if (end == npos) continue;
    const size_t name_end = code.find_last_not_of(" \t\r\n", parameters - 1) + 1;
    size_t name_start = name_end;
    while (name_start > at && is_in_word(code[name_start - 1])) --name_start;
    if (name_start == name_end) continue;
    size_t start = code.rfind('\n', at) + 1;
    const size_t before = code.rfind("template", at);
    if (before < start && code.find_first_of(";}", before) > at) start = before;
    kernels.push_back({code.substr(name_start, name_end - name_start), "cuda",
                       std::count(code.begin(), code.begin() + start, '\n') + 1,
                       content.substr(start, end + 1 - start) + "\n"});
    at = end - kMark.size();
  }
  return kernels;
}

bool is_launcher(PythonNode function) {
  const std::string_view word = last_word(function);
  const bool is_pallass = last_word(function["object"]).starts_with("pl");
  return word == "pallas_call" || word == "as_gpu_kernel" || (is_pallass && (word == "kernel" || word == "core_map"));
}

/// A launcher may also be the first argument of `partial`.
bool launches_pallas(PythonNode call) { return is_launcher(call["function"]) || is_launcher(argument_of(call, "", 0)); }

/// Pallas kernels have no mark of their own, but by custom their parameters are named as references.
bool takes_references(PythonNode function) {
  const std::vector<PythonNode> names = function["parameters"].all("identifier");
  const auto is_reference = [](PythonNode name) {
    const std::string_view word = name.text();
    return word.ends_with("_ref") || word.ends_with("_refs") || word.ends_with("_gmem") || word.ends_with("_hbm");
  };
  return std::count_if(names.begin(), names.end(), is_reference) >= 2 && names[0].text() != "self";
}

class PythonKernels {
 public:
  explicit PythonKernels(PythonNode root) {
    for (const PythonImport& imported : imports_in(root)) {
      if (imported.package() == "triton" && imported.member == "jit") decorators_.insert(imported.name());
    }
    for (const PythonNode call : root.all("call")) {
      if (!launches_pallas(call)) continue;
      PythonNode kernel = argument_of(call, "kernel", 0);
      if (last_word(kernel["function"]) == "partial") kernel = argument_of(kernel, "", 0);
      launched_.insert(kernel.text());
    }
  }

  /// Of a function with its decorators. Null if it neither is a kernel nor holds one.
  const char* language_of(PythonNode statement) const {
    const auto has = [&](std::string_view kind, const auto& test) {
      const std::vector<PythonNode> nodes = statement.all(kind);
      return std::any_of(nodes.begin(), nodes.end(), test);
    };
    const auto is_jit = [&](PythonNode decorator) {
      const PythonNode marker = decorator.child(0);
      return decorators_.contains(dotted_name(marker.is("call") ? marker["function"] : marker));
    };
    const auto is_launched = [&](PythonNode function) { return launched_.contains(function["name"].text()); };
    if (has("decorator", is_jit)) return "triton";
    const bool is_pallas = is_launched(definition_in(statement)) ||
                           (!launched_.empty() && has("function_definition", takes_references)) ||
                           (has("call", launches_pallas) && has("function_definition", is_launched));
    return is_pallas ? "pallas" : nullptr;
  }

 private:
  std::set<std::string> decorators_{"triton.jit", "gluon.jit"};
  std::set<std::string_view> launched_;
};

std::vector<Excerpt> python_kernels(const std::string& content) {
  const auto mentions = [&](std::string_view word) { return content.find(word) != npos; };
  if (!mentions("triton") && !mentions("pallas") && !mentions("mosaic")) return {};
  const PythonTree tree(content);
  const PythonKernels known(tree.root());
  std::vector<Excerpt> kernels;
  PythonNode outer;
  for (const PythonNode function : tree.root().all("function_definition")) {
    if (outer.contains(function)) continue;
    outer = function.parent().is("decorated_definition") ? function.parent() : function;
    if (const char* language = known.language_of(outer); language != nullptr && function["name"])
      kernels.push_back({std::string(function["name"].text()), language, function.line(), std::string(outer.lines())});
  }
  return kernels;
}

}  // namespace

bool is_source_file(const std::string& path) {
  static const std::set<std::string> kExtensions{".py", ".cu", ".cuh", ".h", ".hpp", ".cc", ".cpp"};
  return kExtensions.contains(std::filesystem::path(path).extension());
}

std::vector<Excerpt> kernels_in(const std::string& path, const std::string& content) {
  if (!is_source_file(path)) return {};
  const bool is_python = path.ends_with(".py");
  std::vector<Excerpt> kernels = cuda_kernels(content, is_python);
  for (Excerpt& kernel : is_python ? python_kernels(content) : std::vector<Excerpt>{})
    kernels.push_back(std::move(kernel));
  return kernels;
}

}  // namespace kw
