#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kw {

/// The memory from a tensor's first byte to its last.
struct ByteSpan {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool is_written = false;
};

/// Whether no span that is written meets any other.
inline bool are_apart(std::vector<ByteSpan> spans) {
  std::erase_if(spans, [](const ByteSpan& it) { return it.begin == it.end; });
  std::ranges::sort(spans, {}, &ByteSpan::begin);
  uintptr_t any_end = 0;
  uintptr_t written_end = 0;
  for (const ByteSpan& it : spans) {
    if (it.begin < (it.is_written ? any_end : written_end)) return false;
    any_end = std::max(any_end, it.end);
    if (it.is_written) written_end = it.end;
  }
  return true;
}

}  // namespace kw
