#include "data/corpus/kernel_finder.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "base/words.h"
#include "data/tasks/python_text.h"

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

bool launches_pallas(const PythonLine& line) {
  for (size_t i = 0; i < line.tokens.size(); ++i) {
    const bool is_called = line[i + 1] == "(" || line[i + 1] == ",";  // also as the first argument of partial
    if (!is_called || line[i - 1] == "def" || line[0] == "from") continue;
    if (line[i] == "pallas_call" || line[i] == "as_gpu_kernel") return true;
    if ((line[i] == "kernel" || line[i] == "core_map") && line[i - 1] == "." && line[i - 2].text.starts_with("pl")) {
      return true;
    }
  }
  return false;
}

/// Pallas kernels have no mark of their own, but by custom their parameters are named as references.
bool takes_references(const PythonLine& line) {
  return line[0] == "def" && line[3] != "self" &&
         std::count_if(line.tokens.begin(), line.tokens.end(), [](const PythonToken& token) {
           return token.text.ends_with("_ref") || token.text.ends_with("_refs") || token.text.ends_with("_gmem") ||
                  token.text.ends_with("_hbm");
         }) >= 2;
}

bool is_jit_decorator(const PythonLine& line, bool has_plain_jit) {
  size_t position = 1;
  const std::string name = line[0] == "@" ? dotted_name(line, position) : "";
  return name == "triton.jit" || name == "gluon.jit" || (has_plain_jit && name == "jit");
}

std::vector<Excerpt> python_kernels(const std::string& content) {
  const auto mentions = [&](std::string_view word) { return content.find(word) != npos; };
  if (!mentions("triton") && !mentions("pallas") && !mentions("mosaic")) return {};
  const std::vector<PythonLine> lines = python_lines(content);
  bool has_plain_jit = false;
  std::set<std::string_view> launched;  // and whatever else the launching lines name
  for (const PythonLine& line : lines) {
    has_plain_jit |=
        line[0] == "from" && line[1] == "triton" && std::count(line.tokens.begin(), line.tokens.end(), "jit");
    if (!launches_pallas(line)) continue;
    launched.insert("");
    for (size_t i = 0; i < line.tokens.size(); ++i) {
      const bool is_first =
          line[i - 1] == "(" && (line[i - 2] == "pallas_call" || line[i - 2] == "partial" || line[i - 2] == "kernel");
      if (is_first && line[i].is_name) launched.insert(line[i].text);
    }
  }
  std::vector<Excerpt> kernels;
  const std::function<void(std::span<const PythonLine>)> search = [&](std::span<const PythonLine> block) {
    for (const PythonStatement& statement : statements_in(block)) {
      const std::string_view name = statement.defines("def");
      const auto any_line = [&](const auto& is) {
        return std::any_of(statement.lines.begin(), statement.lines.end(), is);
      };
      const auto add = [&](const char* language) {
        kernels.push_back({std::string(name), language, statement.head().number, std::string(statement.text())});
      };
      if (name.empty()) {
        search(statement.body());
      } else if (any_line([&](const PythonLine& line) { return is_jit_decorator(line, has_plain_jit); })) {
        add("triton");
      } else if (launched.contains(name) || (!launched.empty() && any_line(takes_references)) ||
                 (any_line(launches_pallas) &&
                  std::any_of(statement.body().begin(), statement.body().end(),
                              [&](auto& line) { return line[0] == "def" && launched.contains(line[1].text); }))) {
        add("pallas");
      }
    }
  };
  search(lines);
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
