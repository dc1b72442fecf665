#include "judge/reply/reply.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "base/words.h"
#include "judge/reply/literal_mask.h"
#include "judge/reply/python_names.h"

namespace kw {
namespace {

using Lines = std::vector<std::string_view>;
constexpr size_t nowhere = std::string_view::npos;

struct ThinkingTags {
  std::string_view open;
  std::string_view close;
};

constexpr std::array<ThinkingTags, 10> thinking_tags{{{"<think>", "</think>"},
                                                      {"<thinking>", "</thinking>"},
                                                      {"<thought>", "</thought>"},
                                                      {"<reasoning>", "</reasoning>"},
                                                      {"<scratchpad>", "</scratchpad>"},
                                                      {"<seed:think>", "</seed:think>"},
                                                      {"[THINK]", "[/THINK]"},
                                                      {"◁think▷", "◁/think▷"},
                                                      {"<|begin_of_thought|>", "<|end_of_thought|>"},
                                                      {"<|channel|>analysis", "<|channel|>final<|message|>"}}};

Lines lines_of(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  Lines lines;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\r\n"), text.size());
    lines.push_back(text.substr(0, end));
    text.remove_prefix(std::min(text.size(), end + (text.substr(end).starts_with("\r\n") ? 2 : 1)));
  }
  return lines;
}

std::string text_of(const Lines& lines) {
  std::string text;
  for (const std::string_view line : lines) text.append(line) += '\n';
  return text;
}

size_t indent_of(std::string_view line) { return std::min(line.find_first_not_of(" \t"), line.size()); }

std::string_view stripped(std::string_view line) {
  line.remove_prefix(indent_of(line));
  return line.substr(0, line.find_last_not_of(" \t") + 1);
}

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

std::string_view first_word(std::string_view line) {
  return line.substr(0, std::find_if_not(line.begin(), line.end(), is_in_word) - line.begin());
}

/// Whether a program could begin with the line, and a sentence could not.
bool begins_code(std::string_view line) {
  const std::string_view word = first_word(line);
  const std::string_view rest = stripped(line.substr(word.size()));
  const std::string_view after_name = stripped(rest.substr(first_word(rest).size()));
  if (word == "import") return after_name.empty() || after_name.starts_with("as ") || std::ispunct(after_name[0]) != 0;
  if (word == "from") return rest.find(" import ") != nowhere;
  if (word == "def" || word == "class") return after_name.starts_with('(') || after_name.starts_with(':');
  if (word == "if" || word == "with") return rest.ends_with(':');
  return word.empty() ? line.starts_with('@') : rest.starts_with('=') || line == "try:";
}

/// Whether the line, which is outside any string, is a sentence, a tag or Markdown.
bool is_prose(std::string_view line) {
  if (line.empty() || begins_code(line)) return false;
  if (std::string_view("<`~*-|>").find(line[0]) != nowhere) return true;
  const std::string_view word = first_word(line);
  if (word.empty() || (std::isupper(word[0]) == 0 && std::isdigit(word[0]) == 0)) return false;
  const std::string_view rest = line.substr(word.size());
  const bool is_code =
      rest.starts_with('(') || rest.starts_with('[') || (rest.starts_with('.') && !first_word(rest.substr(1)).empty());
  return !is_code && rest.find('=') == nowhere;
}

/// Whether there is something outside Python's strings and comments that only a reply would have.
bool has_markup(const Lines& lines) {
  LiteralMask mask;
  for (const std::string_view line : lines) {
    const std::string bare = mask.apply(line);
    const auto has = [&](std::string_view part) { return bare.find(part) != nowhere; };
    const auto has_tag = [&](const ThinkingTags& tags) { return has(tags.open) || has(tags.close); };
    if (has("`") || has("~~~") || std::any_of(thinking_tags.begin(), thinking_tags.end(), has_tag)) return true;
  }
  return mask.saw_stray_quote() || !mask.open_quotes().empty();
}

/// Code without fences, less the prose around it. In a file, what is not Python stays, to be reported.
std::optional<std::string> unfenced_code(const Lines& lines, bool is_reply) {
  LiteralMask mask;
  size_t begin = 0;
  bool has_code = false;
  for (size_t i = 0; i < lines.size(); ++i) {
    const bool in_string = !mask.open_quotes().empty();
    mask.apply(lines[i]);
    if (in_string) continue;
    has_code |= begins_code(lines[i]);
    if (!is_prose(lines[i])) continue;
    if (!has_code) {
      begin = i + 1;
      mask = {};
    } else if (is_reply || begin > 0) {
      return text_of({lines.begin() + begin, lines.begin() + i});
    }
  }
  return has_code ? std::optional(text_of({lines.begin() + begin, lines.end()})) : std::nullopt;
}

struct Fence {
  std::string language;
  std::string_view code;  ///< that follows on the fence's own line
  bool is_quoted = false;
};

/// A fence that begins its line, or ends it with at most a language's name.
std::optional<Fence> opening_fence(std::string_view line) {
  const size_t margin = std::min(line.find_first_not_of(" \t>"), line.size());
  const bool leads = line.substr(margin).starts_with("```") || line.substr(margin).starts_with("~~~");
  const size_t at = leads ? margin : line.find("```");
  if (at == nowhere) return std::nullopt;
  const std::string_view info = stripped(line.substr(std::min(line.find_first_not_of(line[at], at), line.size())));
  const std::string_view language = first_word(info.substr(std::min(info.find_first_not_of("{."), info.size())));
  const std::string_view rest = stripped(info.substr(std::min(info.find(' '), info.size())));
  const bool has_code = begins_code(rest) && is_among(first_word(rest), {"import", "from", "class", "def"});
  if (info.find("```") != nowhere || !(leads || rest.empty() || has_code)) return std::nullopt;
  Fence fence{std::string(language), has_code ? rest : "", line.substr(0, margin).find('>') != nowhere};
  for (char& c : fence.language) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return fence;
}

bool is_python(const Fence& fence) {
  return fence.language.starts_with("py") || is_among(fence.language, {"", "triton", "ipython", "torch", "jax"});
}

struct Block {
  Fence fence;
  Lines lines;

  /// Its first line that is not blank or a comment.
  std::string_view head() const {
    const auto first = std::find_if(lines.begin(), lines.end(), [](std::string_view line) {
      return !stripped(line).empty() && !stripped(line).starts_with('#');
    });
    return first == lines.end() ? "" : *first;
  }

  /// Less the indentation of its head.
  std::string text() const {
    const size_t indent = indent_of(head());
    Lines shifted = lines;
    for (std::string_view& line : shifted) line.remove_prefix(std::min(indent, indent_of(line)));
    return text_of(shifted);
  }
};

/// Joins to a class that has no `forward` yet the block that goes on with its methods.
std::vector<Block> with_classes_whole(const std::vector<Block>& blocks) {
  const auto begins = [](std::string_view start) {
    return [=](std::string_view line) { return stripped(line).starts_with(start); };
  };
  std::vector<Block> whole;
  bool lacks_forward = false;
  for (const Block& block : blocks) {
    const bool is_method = begins("def ")(block.head()) || begins("@")(block.head());
    if (lacks_forward && is_method && indent_of(block.head()) > indent_of(whole.back().head())) {
      whole.back().lines.insert(whole.back().lines.end(), block.lines.begin(), block.lines.end());
    } else {
      whole.push_back(block);
      lacks_forward = false;
    }
    for (const std::string_view line : block.lines)
      lacks_forward = begins("class ")(line) || (lacks_forward && !begins("def forward(")(line));
  }
  return whole;
}

/// Code that is marked only by its indentation, if it defines the class.
std::optional<std::string> indented_code(const Lines& lines, std::string_view class_name) {
  const auto first =
      std::find_if(lines.begin(), lines.end(), [](std::string_view line) { return begins_code(stripped(line)); });
  const std::string text = Block{.lines = {first, lines.end()}}.text();
  const std::optional<std::string> code = unfenced_code(lines_of(text), /*is_reply=*/true);
  return code && global_names(*code).defined.contains(std::string(class_name)) ? code : std::nullopt;
}

/// Sorts lines into fenced blocks.
class BlockReader {
 public:
  explicit BlockReader(std::string_view whole)
      : last_quotes_{whole.data() + (whole.rfind("'''") + 1), whole.data() + (whole.rfind(R"(""")") + 1)} {}

  bool is_inside() const { return is_inside_; }
  /// The line as far as it is neither a string nor a comment of the open block's.
  std::string bare(std::string_view line) const { return LiteralMask(mask_).apply(line); }
  const std::vector<Block>& blocks() const { return blocks_; }

  /// `line` lies in the whole text.
  void read(std::string_view line) {
    if (!is_inside_) return open(line);
    Block& block = blocks_.back();
    if (block.fence.is_quoted)
      line.remove_prefix(std::min(line.size(), stripped(line).starts_with('>') ? indent_of(line) + 1 : 0));
    // A string that never ends is a fault of this block's, and must not swallow the next.
    const std::string_view quotes = mask_.open_quotes();
    if (!quotes.empty() && last_quotes_.at(quotes[0] == '"' ? 1 : 0) <= line.data()) mask_ = {};
    const bool in_string = !mask_.open_quotes().empty();
    const std::string bare = is_python(block.fence) ? mask_.apply(line) : std::string(line);
    const bool has_tildes = !in_string && stripped(line).starts_with("~~~") && line.find('^') == nowhere;
    const size_t at = has_tildes ? indent_of(line) : bare.find("```");
    if (at == nowhere) return block.lines.push_back(line);
    if (at > indent_of(line)) block.lines.push_back(line.substr(0, at));
    is_inside_ = false;
    // The model left this block open, or wrapped its whole answer in it.
    const std::optional<Fence> next = opening_fence(line.substr(at));
    if (next && (next->language.starts_with("py") || is_among(next->language, {"cpp", "cuda", "triton"})))
      open(line.substr(at));
  }

 private:
  void open(std::string_view line) {
    const std::optional<Fence> fence = opening_fence(line);
    if (!fence) return;
    blocks_.push_back({*fence, fence->code.empty() ? Lines{} : Lines{fence->code}});
    is_inside_ = true;
    mask_ = {};
  }

  std::array<const char*, 2> last_quotes_;  ///< just past the start of the text's last ''' and """
  std::vector<Block> blocks_;
  LiteralMask mask_;
  bool is_inside_ = false;
};

struct Tag {
  size_t at = 0;
  const ThinkingTags* tags = nullptr;
  bool opens = false;
};

/// The first tag that is not merely spoken of, as one in quotes is.
std::optional<Tag> first_tag(std::string_view line) {
  for (size_t at = 0; (at = line.find_first_of("<[\xE2", at)) != nowhere; ++at) {
    for (const ThinkingTags& tags : thinking_tags) {
      const bool opens = line.substr(at).starts_with(tags.open);
      if (!opens && !line.substr(at).starts_with(tags.close)) continue;
      const std::string_view after = line.substr(at + (opens ? tags.open : tags.close).size());
      const bool is_quoted = at > 0 && std::string_view("`'\"").find(line[at - 1]) != nowhere &&
                             after.starts_with(line[at - 1]) && !after.starts_with("```");
      if (!is_quoted) return Tag{at, &tags, opens};
    }
  }
  return std::nullopt;
}

struct Piece {
  std::string text;
  GlobalNames names;
};

/// The piece that the program is built around. An excerpt counts only if there is nothing whole.
size_t main_piece(const std::vector<Piece>& pieces, const std::string& class_name) {
  const auto rank = [&](size_t i) {
    const GlobalNames& names = pieces[i].names;
    return std::tuple(names.defined.contains(class_name), !names.definitions.empty(), !names.has_ellipsis, i);
  };
  size_t best = 0;
  for (size_t i = 1; i < pieces.size(); ++i) best = rank(i) > rank(best) ? i : best;
  return best;
}

/// A name comes from the latest piece before the main one that defines it, or else from the first after it.
std::string program_of(const std::vector<Piece>& pieces, size_t main) {
  const auto rank = [&](size_t i) { return std::tuple(!pieces[i].names.has_ellipsis, i < main, i < main ? i : ~i); };
  std::map<std::string, size_t> homes;
  for (size_t i = 0; i < pieces.size(); ++i) {
    for (const std::string& name : pieces[i].names.defined) {
      size_t& home = homes.try_emplace(name, i).first->second;
      if (i == main || (home != main && rank(i) > rank(home))) home = i;
    }
  }
  std::set<size_t> needed{main};
  for (std::vector<size_t> unread{main}; !unread.empty();) {
    const GlobalNames& names = pieces[unread.back()].names;
    unread.pop_back();
    for (const std::string& name : names.used) {
      // A piece's own imports and constants stand, but a later piece may have mended one of its functions.
      if (names.defined.contains(name) && !names.definitions.contains(name)) continue;
      const auto home = homes.find(name);
      if (home != homes.end() && needed.insert(home->second).second) unread.push_back(home->second);
    }
  }
  std::string program;
  for (const size_t i : needed) program += (program.empty() ? "" : "\n") + pieces[i].text;
  return program;
}

}  // namespace

std::string answer_in(std::string_view reply) {
  std::string answer;
  const BlockReader at_start(reply);
  BlockReader reader = at_start;
  std::string_view awaited;  // the tag that ends the thinking in progress
  bool has_thought = false;
  for (std::string_view line : lines_of(reply)) {
    const std::string bare = reader.is_inside() ? reader.bare(line) : std::string(line);
    const auto rest_of_bare = [&] { return std::string_view(bare).substr(bare.size() - line.size()); };
    while (true) {
      if (!awaited.empty()) {
        const size_t at = line.find(awaited);
        if (at == nowhere) break;
        line.remove_prefix(at + std::exchange(awaited, "").size());
      }
      const std::optional<Tag> tag = first_tag(rest_of_bare());
      if (!tag) {
        reader.read(line);
        answer.append(line) += '\n';
        break;
      }
      if (tag->opens || has_thought) {
        answer.append(line.substr(0, tag->at));
      } else {
        answer.clear();
      }
      reader = at_start;
      has_thought |= tag->opens;
      awaited = tag->opens ? tag->tags->close : "";
      line.remove_prefix(tag->at + (tag->opens ? tag->tags->open : tag->tags->close).size());
    }
  }
  return answer;
}

std::optional<std::string> code_in_reply(std::string_view reply, std::string_view class_name) {
  if (const Lines lines = lines_of(reply); !has_markup(lines)) {
    if (std::optional<std::string> source = unfenced_code(lines, /*is_reply=*/false)) return source;
  }
  const std::string answer = answer_in(reply);
  BlockReader reader(answer);
  Lines outside;
  for (const std::string_view line : lines_of(answer)) {
    if (!reader.is_inside()) outside.push_back(line);
    reader.read(line);
  }
  std::vector<Piece> pieces;
  if (const std::optional<std::string> text = unfenced_code(outside, /*is_reply=*/true)) {
    // Beside fenced blocks, it is most likely a formula.
    const Piece piece{*text, global_names(*text)};
    if (reader.blocks().empty() || piece.names.defined.contains(std::string(class_name))) pieces.push_back(piece);
  }
  for (const Block& block : with_classes_whole(reader.blocks())) {
    const std::string text = block.text();
    const Lines lines = lines_of(text);
    const bool has_code = block.fence.language.empty() ? std::any_of(lines.begin(), lines.end(), begins_code)
                                                       : text.find_first_not_of(" \t\n") != nowhere;
    GlobalNames names = global_names(text);
    // Models also label a Python file by the language of the kernels in its strings.
    const bool is_mislabelled = names.definitions.contains(std::string(class_name)) && names.defined.size() > 1;
    if ((is_python(block.fence) && has_code) || is_mislabelled) pieces.push_back({text, std::move(names)});
  }
  if (pieces.empty()) return indented_code(outside, class_name);
  return program_of(pieces, main_piece(pieces, std::string(class_name)));
}

}  // namespace kw
