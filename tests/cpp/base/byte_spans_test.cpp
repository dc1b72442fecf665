#include "base/byte_spans.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

namespace kw {
namespace {

RC_GTEST_PROP(ByteSpans, AreApartUnlessAWrittenOneSharesAByte, ()) {
  std::vector<ByteSpan> spans(*rc::gen::inRange<size_t>(0, 6));
  for (ByteSpan& it : spans) {
    it.begin = *rc::gen::inRange<uintptr_t>(0, 40);
    it.end = it.begin + *rc::gen::inRange<uintptr_t>(0, 12);
    it.is_written = *rc::gen::arbitrary<bool>();
  }
  bool meet = false;
  for (const ByteSpan& a : spans) {
    for (const ByteSpan& b : spans)
      meet |= &a != &b && a.is_written && std::max(a.begin, b.begin) < std::min(a.end, b.end);
  }
  RC_ASSERT(are_apart(spans) == !meet);
}

}  // namespace
}  // namespace kw
