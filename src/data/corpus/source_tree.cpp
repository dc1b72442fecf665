#include "data/corpus/source_tree.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <set>

#include "base/text.h"
#include "syntax/python_forms.h"
#include "syntax/text_edits.h"

namespace kw {

namespace {

namespace fs = std::filesystem;

constexpr size_t kMostNames = 300;
constexpr size_t kMostUses = 2;
constexpr int kMostHops = 16;

struct Import {
  std::string module;  ///< with any leading dots
  std::string member;  ///< empty for the module itself
  std::string text;    ///< a statement that does only this
};

struct SourceFile {
  SourceFile(std::string its_path, const std::string& text) : path(std::move(its_path)), tree(text) {
    for (size_t place = 0; place < statements.size(); ++place) {
      if (!statements[place]["condition"].text().starts_with("__name__")) read_bindings(place);
    }
  }

  std::string path;
  PythonTree tree;
  std::vector<PythonNode> statements = tree.statements();
  std::map<std::string_view, std::set<size_t>> definitions;  ///< the statements that bind each name
  std::map<std::string, Import, std::less<>> imports;
  std::vector<std::string> starred;

 private:
  void read_bindings(size_t place) {
    PythonNode scope;  // the function or class that is being passed over
    for (const PythonNode node : statements[place].all()) {
      if (scope.contains(node)) continue;
      if (definition_in(node)) definitions[definition_in(scope = node)["name"].text()].insert(place);
      for (const std::string_view name : assigned_names(node)) definitions[name].insert(place);
      for (const PythonImport& one : is_import(node) ? imports_in(node) : std::vector<PythonImport>{}) read_import(one);
    }
  }

  void read_import(const PythonImport& one) {
    const std::string renaming = one.alias.empty() ? "" : " as " + one.alias;
    if (one.member == "*") {
      starred.push_back(one.module);
    } else if (one.member.empty()) {
      imports.emplace(one.name(),
                      Import{one.alias.empty() ? one.name() : one.module, "", "import " + one.module + renaming});
    } else {
      imports.emplace(one.name(), Import{one.module, one.member,
                                         fmt::format("from {} import {}{}", one.module, one.member, renaming)});
    }
  }
};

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
    return files_.try_emplace(path, path, texts_.at(path)).first->second;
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

  /// Of an identifier, with as many attributes as select from the tree's modules. `name` grows to take those in.
  std::optional<Meaning> meaning_at(const SourceFile& from, PythonNode& name) {
    std::optional<Meaning> found = meaning(from, name.text());
    while (found && found->is_module() && name.field() == "object") {
      name = name.parent();
      found = member(*found->file, std::string(last_word(name)), 0);
    }
    return found;
  }

  bool is_torch_module(const SourceFile& from, PythonNode statement, int hops = 0) {
    for (const PythonNode listed : definition_in(statement)["superclasses"].children()) {
      PythonNode name = listed.tokens().front();
      const std::optional<Meaning> base = hops < kMostHops ? meaning_at(from, name) : std::nullopt;
      if (!base || base->is_module()) continue;
      if (base->file != nullptr) {
        const size_t place = *base->file->definitions.at(base->name).begin();
        if (is_torch_module(*base->file, base->file->statements[place], hops + 1)) return true;
      } else if (base->import.find(" torch") != std::string::npos) {
        if (base->import.find("nn") != std::string::npos || last_word(name.parent()) == "nn") return true;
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

  std::string text_of(const SourceFile& file, std::string_view name, const SourceFile* use = nullptr) {
    include({&file, std::string(name)});
    for (const char* part : {"batch_size", "get_inputs", "get_init_inputs"}) {
      if (use != nullptr && use->definitions.contains(part)) include({use, part});
    }
    if (names_.size() > kMostNames) return "";
    imports_.insert("import torch");
    std::string text = postpones_annotations_ ? "from __future__ import annotations\n\n" : "";
    text += join(imports_, "\n") + "\n";
    std::set<const SourceFile*> written;
    write(file, written, text);
    if (use != nullptr) write(*use, written, text);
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

  std::string rewritten(const SourceFile& file, PythonNode statement) {
    TextEdits edits;
    for (PythonNode name : statement.all("identifier")) {
      const PythonNode parent = name.parent();
      const bool is_method = parent.is("function_definition") && parent.enclosing("block");
      if (is_label(name) || is_method || parent.is("dotted_name")) continue;
      const std::optional<Meaning> found = tree_.meaning_at(file, name);
      // An annotation can name half of a package, and is not needed if it is never evaluated.
      if (found && found->file != nullptr && name.enclosing("type")) {
        postpones_annotations_ = true;
        continue;
      }
      if (!found || found->is_module()) continue;
      if (found->file != nullptr) needs_[&file].emplace(found->file->path, found->file);
      edits.push_back({name.begin() - statement.begin(), name.end() - statement.begin(), include(*found)});
    }
    return edited(statement.text(), edits) + "\n";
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

std::vector<ExtractedModule> extract_modules(const std::map<std::string, std::string>& files,
                                             const std::vector<ModuleUse>& uses, const FileFilter& is_wanted) {
  std::multimap<std::string, const ModuleUse*> by_module;
  for (const ModuleUse& use : uses) by_module.emplace(use.path + ":" + use.name, &use);
  Tree tree(files);
  std::vector<ExtractedModule> modules;
  for (const auto& [path, content] : files) {
    if (content.find("class ") == std::string::npos || (is_wanted && !is_wanted(path))) continue;
    const SourceFile& file = tree.file(path);
    for (const PythonNode statement : file.statements) {
      if (!tree.is_torch_module(file, statement)) continue;
      const std::string_view name = definition_in(statement)["name"].text();
      modules.push_back({path, std::string(name), definition_in(statement).line(), std::string(statement.lines()),
                         Slice(tree).text_of(file, name)});
      std::vector<std::string>& as_used = modules.back().as_used;
      for (auto [entry, end] = by_module.equal_range(fmt::format("{}:{}", path, name));
           entry != end && as_used.size() < kMostUses; ++entry) {
        const SourceFile use(fs::path(entry->second->folder) / "(use).py", entry->second->text);
        if (std::string text = Slice(tree).text_of(file, name, &use); !text.empty()) as_used.push_back(std::move(text));
      }
    }
  }
  return modules;
}

}  // namespace kw
