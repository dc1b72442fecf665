#include "judge/reply/literal_mask.h"

namespace kw {

std::string LiteralMask::apply(std::string_view line) {
  std::string bare(line.size(), ' ');
  for (size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    if (quotes_.empty()) {
      if (c == '#') break;
      if (c != '"' && c != '\'') {
        bare[at] = c;
        continue;
      }
      quotes_.assign(line.substr(at, 3) == std::string(3, c) ? 3 : 1, c);
      at += quotes_.size() - 1;
    } else if (c == '\\') {
      ++at;
    } else if (line.substr(at).starts_with(quotes_)) {
      at += quotes_.size() - 1;
      quotes_.clear();
    }
  }
  if (quotes_.size() == 1 && !line.ends_with('\\')) {
    saw_stray_quote_ = true;
    quotes_.clear();
  }
  return bare;
}

}  // namespace kw
