#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

// Python's syntax, read by tree-sitter without running anything. Any text has a tree: what is no Python lies in nodes
// of the kind "ERROR". Kinds and fields have the names of tree-sitter-python's grammar. Comments have no nodes.
namespace kw {

/// A view into a PythonTree. The empty node has no kind, text or relatives, so questions may be chained.
class PythonNode {
 public:
  PythonNode() = default;

  explicit operator bool() const { return storage_ != nullptr; }
  bool operator==(const PythonNode&) const = default;

  std::string_view kind() const;
  bool is(std::string_view name) const { return kind() == name; }
  /// What its parent calls it; empty if nothing.
  std::string_view field() const;

  std::string_view text() const;
  size_t begin() const;  ///< in the source's bytes
  size_t end() const { return begin() + text().size(); }
  int line() const;  ///< from 1
  /// The whole lines that it lies on, with the last one's newline.
  std::string_view lines() const;
  size_t lines_begin() const;

  PythonNode parent() const;
  /// The nearest node of this kind around it.
  PythonNode enclosing(std::string_view name) const;
  bool contains(PythonNode other) const;
  /// Its first child in that field.
  PythonNode operator[](std::string_view name) const;
  /// Without keywords and marks.
  std::vector<PythonNode> children() const;
  /// Empty if there are not so many.
  PythonNode child(size_t position) const;

  /// Itself and all inside it, keywords and marks too, each before its children.
  std::vector<PythonNode> all() const;
  std::vector<PythonNode> all(std::string_view name) const;
  /// Those of them that have no children.
  std::vector<PythonNode> tokens() const;

 private:
  friend class PythonTree;
  struct Storage;

  PythonNode(const Storage* storage, uint32_t index) : storage_(storage), index_(index) {}

  const Storage* storage_ = nullptr;
  uint32_t index_ = 0;
};

/// Holds a copy of the source. Its nodes stay good while it or a copy of it lives.
class PythonTree {
 public:
  explicit PythonTree(std::string source);

  PythonNode root() const { return {storage_.get(), 0}; }
  std::vector<PythonNode> statements() const { return root().children(); }

 private:
  std::shared_ptr<const PythonNode::Storage> storage_;
};

}  // namespace kw
