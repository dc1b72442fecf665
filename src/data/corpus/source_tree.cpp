#include "data/corpus/source_tree.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>

#include "base/text.h"
#include "data/tasks/python_text.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr size_t kMostNames = 300;
constexpr int kMostHops = 16;

struct Import {
  std::string module;  ///< with any leading dots
  std::string member;  ///< empty for the module itself
  std::string text;    ///< a statement that does only this
};

struct SourceFile {
  std::string path;
  std::vector<PythonLine> lines;
  std::vector<PythonStatement> statements;
  std::map<std::string_view, std::set<size_t>> definitions;  ///< the statements that bind each name
  std::map<std::string, Import, std::less<>> imports;
  std::vector<std::string> starred;
};

void read_import(const PythonLine& line, SourceFile& file) {
  size_t at = 1;
  std::string from;
  for (; line[0] == "from" && at < line.tokens.size() && line[at] != "import"; ++at) from += line[at].text;
  for (at += from.empty() ? 0 : 1; at < line.tokens.size();) {
    if (line[at] == "*") file.starred.push_back(from);
    if (!line[at].is_name) {
      ++at;
      continue;
    }
    const std::string name = dotted_name(line, at);
    const std::string alias(line[at] == "as" ? line[at + 1].text : "");
    at += alias.empty() ? 0 : 2;
    const std::string bound = alias.empty() ? name.substr(0, name.find('.')) : alias;
    const std::string clause = fmt::format("import {}{}", name, alias.empty() ? "" : " as " + alias);
    file.imports.emplace(bound, from.empty() ? Import{alias.empty() ? bound : name, "", clause}
                                             : Import{from, name, fmt::format("from {} {}", from, clause)});
  }
}

void read_bindings(SourceFile& file) {
  for (size_t i = 0; i < file.statements.size(); ++i) {
    if (file.statements[i].head()[1] == "__name__") continue;
    int scope = INT32_MAX;  // the indent of the function or class that is being passed over
    for (const PythonLine& line : file.statements[i].lines) {
      if (line.indent > scope) continue;
      scope = line[0] == "def" || line[0] == "class" ? line.indent : INT32_MAX;
      if (scope == line.indent) file.definitions[line[1].text].insert(i);
      if (line[0] == "import" || line[0] == "from") read_import(line, file);
      for (const std::string_view name : assigned_names(line)) file.definitions[name].insert(i);
    }
  }
}

/// What a name stands for: a definition in `file`, `file` itself if `name` is empty, or with no file an `import`.
struct Meaning {
  const SourceFile* file = nullptr;
  std::string name;
  std::string import;

  bool is_module() const { return file != nullptr && name.empty(); }
};

class Tree {
 public:
  explicit Tree(const std::map<std::string, std::string>& texts) : texts_(texts) {}

  const SourceFile& file(const std::string& path) {
    const auto [entry, is_new] = files_.try_emplace(path);
    SourceFile& parsed = entry->second;
    if (!is_new) return parsed;
    parsed.path = path;
    parsed.lines = python_lines(texts_.at(path));
    parsed.statements = statements_in(parsed.lines);
    read_bindings(parsed);
    return parsed;
  }

  std::optional<Meaning> meaning(const SourceFile& from, std::string_view name, int hops = 0) {
    if (from.definitions.contains(name)) return Meaning{&from, std::string(name)};
    if (hops > kMostHops) return std::nullopt;
    if (const auto found = from.imports.find(name); found != from.imports.end()) {
      const Import& import = found->second;
      const SourceFile* source = find_module(from, import.module);
      if (source == nullptr) return Meaning{nullptr, std::string(name), import.text};
      return import.member.empty() ? Meaning{source} : member(*source, import.member, hops + 1);
    }
    for (const std::string& module : from.starred) {
      const SourceFile* source = find_module(from, module);
      // Stars are followed only a little way: they often form cycles.
      if (auto found = source == nullptr ? std::nullopt : meaning(*source, name, hops + kMostHops / 3)) return found;
    }
    return std::nullopt;
  }

  /// Of the name at `position`, with as many attributes as select from the tree's modules. Moves to the last of these.
  std::optional<Meaning> meaning_at(const SourceFile& from, const PythonLine& line, size_t& position) {
    std::optional<Meaning> found = meaning(from, line[position].text);
    for (; found && found->is_module() && line[position + 1] == "."; position += 2) {
      found = member(*found->file, std::string(line[position + 2].text), 0);
    }
    return found;
  }

  bool is_torch_module(const SourceFile& from, const PythonStatement& statement, int hops = 0) {
    const PythonLine& head = statement.head();
    for (size_t at = 3; head[0] == "class" && at < head.tokens.size() && hops < kMostHops; ++at) {
      if (!head[at].is_name || (head[at - 1] != "(" && head[at - 1] != ",")) continue;
      const std::optional<Meaning> base = meaning_at(from, head, at);
      if (!base || base->is_module()) continue;
      if (base->file != nullptr) {
        const size_t place = *base->file->definitions.at(base->name).begin();
        if (is_torch_module(*base->file, base->file->statements[place], hops + 1)) return true;
      } else if (base->import.find(" torch") != std::string::npos) {
        if (base->import.find("nn") != std::string::npos || head[at + 2] == "nn") return true;
      }
    }
    return false;
  }

 private:
  std::optional<Meaning> member(const SourceFile& module, const std::string& name, int hops) {
    if (auto found = meaning(module, name, hops)) return found;
    const SourceFile* inner = module.path.ends_with("__init__.py") ? find_module(module, "." + name) : nullptr;
    return inner == nullptr ? std::nullopt : std::optional(Meaning{inner});
  }

  const SourceFile* module_in(const fs::path& folder, std::string name) {
    std::replace(name.begin(), name.end(), '.', '/');
    for (const std::string path : {folder / name / "__init__.py", folder / (name + ".py")}) {
      if (texts_.contains(path)) return &file(path);
    }
    return nullptr;
  }

  const SourceFile* find_module(const SourceFile& from, const std::string& name) {
    const size_t dots = std::min(name.find_first_not_of('.'), name.size());
    fs::path folder = from.path;
    for (size_t i = 0; i < dots; ++i) folder = folder.parent_path();
    if (dots > 0) return module_in(folder, name.substr(dots));
    while (folder.has_relative_path() && name.substr(0, name.find('.')) != "torch") {
      folder = folder.parent_path();
      const bool is_package = texts_.contains(folder / "__init__.py");
      if (const SourceFile* found = is_package ? nullptr : module_in(folder, name)) return found;
    }
    return nullptr;
  }

  const std::map<std::string, std::string>& texts_;
  std::map<std::string, SourceFile> files_;
};

/// Gathers one definition and all that it names. Locals that share a global's name gather a little too much.
class Slice {
 public:
  explicit Slice(Tree& tree) : tree_(tree) {}

  std::string text_of(const SourceFile& file, std::string_view name) {
    include({&file, std::string(name)});
    if (names_.size() > kMostNames) return "";
    imports_.insert("import torch");
    std::string text = postpones_annotations_ ? "from __future__ import annotations\n\n" : "";
    text += join(imports_, "\n") + "\n";
    std::set<const SourceFile*> written;
    write(file, written, text);
    return text;
  }

 private:
  /// Gives the name that it has in the slice.
  std::string include(const Meaning& meaning) {
    const auto [entry, is_new] = names_.try_emplace(
        meaning.file == nullptr ? meaning.import : meaning.file->path + ":" + meaning.name, meaning.name);
    std::string& name = entry->second;
    if (!is_new || names_.size() > kMostNames) return name;
    if (meaning.file == nullptr) {
      // One library thing is imported in many ways, so imports keep their names.
      taken_.insert(name);
      imports_.insert(meaning.import);
      return name;
    }
    for (int number = 2; !taken_.insert(name).second; ++number) name = fmt::format("{}_{}", meaning.name, number);
    postpones_annotations_ |= meaning.file->imports.contains("annotations");
    for (const size_t place : meaning.file->definitions.at(meaning.name)) {
      const auto [statement, is_first] = statements_[meaning.file].try_emplace(place);
      if (is_first) statement->second = rewritten(*meaning.file, meaning.file->statements[place]);
    }
    return name;
  }

  std::string rewritten(const SourceFile& file, const PythonStatement& statement) {
    std::string text;
    const char* copied = statement.text().begin();
    for (const PythonLine& line : statement.lines) {
      for (size_t at = 0; at < line.tokens.size(); ++at) {
        const bool is_keyword =
            (line[at - 1] == "(" || line[at - 1] == ",") && line[at + 1] == "=" && line[at + 2] != "=";
        const bool is_method = line[at - 1] == "def" && line.indent > 0;
        if (!line[at].is_name || line[at - 1] == "." || is_keyword || is_method) continue;
        const char* start = line[at].text.begin();
        const std::optional<Meaning> found = tree_.meaning_at(file, line, at);
        if (!found || found->is_module() || at >= line.tokens.size()) continue;
        if (found->file != nullptr) needs_[&file].emplace(found->file->path, found->file);
        text.append(copied, start).append(include(*found));
        copied = line[at].text.end();
      }
    }
    text.append(copied, statement.text().end());
    return text.ends_with('\n') ? text : text + "\n";
  }

  /// Each file's statements stay in their order, after the files that they need.
  void write(const SourceFile& file, std::set<const SourceFile*>& written, std::string& text) {
    if (!written.insert(&file).second) return;
    for (const auto& [path, needed] : needs_[&file]) write(*needed, written, text);
    for (const auto& [place, statement] : statements_[&file]) text += "\n\n" + statement;
  }

  Tree& tree_;
  std::map<std::string, std::string> names_;
  std::set<std::string> taken_;
  std::set<std::string> imports_;
  std::map<const SourceFile*, std::map<size_t, std::string>> statements_;
  std::map<const SourceFile*, std::map<std::string, const SourceFile*>> needs_;
  bool postpones_annotations_ = false;
};

}  // namespace

std::vector<ExtractedModule> extract_modules(const std::map<std::string, std::string>& files) {
  Tree tree(files);
  std::vector<ExtractedModule> modules;
  for (const auto& [path, content] : files) {
    if (content.find("class ") == std::string::npos) continue;
    const SourceFile& file = tree.file(path);
    for (const PythonStatement& statement : file.statements) {
      if (!tree.is_torch_module(file, statement)) continue;
      const std::string_view name = statement.defines("class");
      modules.push_back({path, std::string(name), statement.head().number, std::string(statement.text()),
                         Slice(tree).text_of(file, name)});
    }
  }
  return modules;
}

}  // namespace kw
