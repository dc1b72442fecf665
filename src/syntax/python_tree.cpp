#include "syntax/python_tree.h"

#include <tree_sitter/api.h>

#include <algorithm>

extern "C" const TSLanguage* tree_sitter_python();

namespace kw {

/// The nodes lie flat, each before its children, so that no depth of nesting costs stack or time.
struct PythonNode::Storage {
  struct Entry {
    std::string_view kind;
    std::string_view field;
    uint32_t begin = 0;
    uint32_t end = 0;
    uint32_t line = 0;
    uint32_t parent = 0;
    uint32_t after = 0;  ///< the first entry that is not inside it
    bool is_named = false;
  };

  std::string source;
  std::vector<Entry> entries;

  void add_all(TSNode root);
};

namespace {

/// The grammar looks ahead over runs of comments, and reads them again at each one. So that no text takes quadratic
/// time, the parser is told that the text has ended once it has read this many times its length.
constexpr size_t kMostPasses = 200;
constexpr size_t kChunkBytes = 256;

struct Reading {
  std::string_view source;
  size_t chunks_left = 0;
};

const char* read_chunk(void* payload, uint32_t offset, TSPoint /*position*/, uint32_t* length) {
  Reading& reading = *static_cast<Reading*>(payload);
  const std::string_view chunk = reading.source.substr(std::min<size_t>(offset, reading.source.size()), kChunkBytes);
  *length = reading.chunks_left == 0 ? 0 : static_cast<uint32_t>(chunk.size());
  reading.chunks_left -= reading.chunks_left == 0 ? 0 : 1;
  return chunk.data();
}

}  // namespace

void PythonNode::Storage::add_all(TSNode root) {
  TSTreeCursor cursor = ts_tree_cursor_new(root);
  std::vector<uint32_t> open;
  do {
    const TSNode node = ts_tree_cursor_current_node(&cursor);
    const std::string_view kind = ts_node_type(node);
    if (kind != "comment" && kind != "line_continuation" && !ts_node_is_missing(node)) {
      const char* field = ts_tree_cursor_current_field_name(&cursor);
      const auto index = static_cast<uint32_t>(entries.size());
      entries.push_back({kind, field == nullptr ? "" : field, ts_node_start_byte(node), ts_node_end_byte(node),
                         ts_node_start_point(node).row + 1, open.empty() ? 0 : open.back(), index + 1,
                         ts_node_is_named(node)});
      if (kind != "string_content" && ts_tree_cursor_goto_first_child(&cursor)) {
        open.push_back(index);
        continue;
      }
    }
    while (!open.empty() && !ts_tree_cursor_goto_next_sibling(&cursor)) {
      ts_tree_cursor_goto_parent(&cursor);
      Entry& closed = entries[open.back()];
      closed.after = static_cast<uint32_t>(entries.size());
      closed.end = entries.back().end;  // without the comments that follow a block
      open.pop_back();
    }
  } while (!open.empty());
  ts_tree_cursor_delete(&cursor);
}

PythonTree::PythonTree(std::string source) {
  const auto storage = std::make_shared<PythonNode::Storage>();
  storage->source = std::move(source);
  const std::unique_ptr<TSParser, decltype(&ts_parser_delete)> parser(ts_parser_new(), ts_parser_delete);
  ts_parser_set_language(parser.get(), tree_sitter_python());
  Reading reading{storage->source, kMostPasses * (storage->source.size() / kChunkBytes + 64)};
  const std::unique_ptr<TSTree, decltype(&ts_tree_delete)> tree(
      ts_parser_parse(parser.get(), nullptr, {&reading, read_chunk, TSInputEncodingUTF8}), ts_tree_delete);
  storage->add_all(ts_tree_root_node(tree.get()));
  storage_ = storage;
}

std::string_view PythonNode::kind() const { return *this ? storage_->entries[index_].kind : ""; }
std::string_view PythonNode::field() const { return *this ? storage_->entries[index_].field : ""; }
size_t PythonNode::begin() const { return *this ? storage_->entries[index_].begin : 0; }
int PythonNode::line() const { return *this ? static_cast<int>(storage_->entries[index_].line) : 0; }

std::string_view PythonNode::text() const {
  return *this ? std::string_view(storage_->source).substr(begin(), storage_->entries[index_].end - begin()) : "";
}

size_t PythonNode::lines_begin() const { return begin() == 0 ? 0 : storage_->source.rfind('\n', begin() - 1) + 1; }

std::string_view PythonNode::lines() const {
  if (!*this) return "";
  const std::string_view source = storage_->source;
  return source.substr(lines_begin(), std::min(source.find('\n', end()), source.size()) + 1 - lines_begin());
}

PythonNode PythonNode::parent() const {
  return index_ == 0 ? PythonNode() : PythonNode(storage_, storage_->entries[index_].parent);
}

PythonNode PythonNode::enclosing(std::string_view name) const {
  PythonNode outer = parent();
  while (outer && !outer.is(name)) outer = outer.parent();
  return outer;
}

bool PythonNode::contains(PythonNode other) const {
  return *this && other.storage_ == storage_ && other.index_ >= index_ &&
         other.index_ < storage_->entries[index_].after;
}

PythonNode PythonNode::operator[](std::string_view name) const {
  for (uint32_t at = index_ + 1; *this && at < storage_->entries[index_].after; at = storage_->entries[at].after) {
    if (storage_->entries[at].field == name) return {storage_, at};
  }
  return {};
}

std::vector<PythonNode> PythonNode::children() const {
  std::vector<PythonNode> found;
  for (uint32_t at = index_ + 1; *this && at < storage_->entries[index_].after; at = storage_->entries[at].after) {
    if (storage_->entries[at].is_named) found.push_back({storage_, at});
  }
  return found;
}

PythonNode PythonNode::child(size_t position) const {
  for (uint32_t at = index_ + 1; *this && at < storage_->entries[index_].after; at = storage_->entries[at].after) {
    if (storage_->entries[at].is_named && position-- == 0) return {storage_, at};
  }
  return {};
}

std::vector<PythonNode> PythonNode::all() const {
  std::vector<PythonNode> found;
  for (uint32_t at = index_; *this && at < storage_->entries[index_].after; ++at) found.push_back({storage_, at});
  return found;
}

std::vector<PythonNode> PythonNode::all(std::string_view name) const {
  std::vector<PythonNode> found = all();
  std::erase_if(found, [&](PythonNode node) { return !node.is(name); });
  return found;
}

std::vector<PythonNode> PythonNode::tokens() const {
  std::vector<PythonNode> found = all();
  std::erase_if(found, [&](PythonNode node) { return storage_->entries[node.index_].after > node.index_ + 1; });
  return found;
}

}  // namespace kw
