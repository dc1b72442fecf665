#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kw {

/// The values that an operator takes. One that jumps takes only the `unrounded` input: among millions of computed
/// values some would lie at a jump, and a right kernel would fail or pass by luck.
enum class OperandRange { any, positive, probability, within_one, above_one, moderate, unrounded };

/// One operator that a synthesised task may use.
struct Phrase {
  /// Python with one call in it. One that starts with `nn.` is a layer's constructor, and then after `|` may say how
  /// the layer is called. sketch.cpp fills in the braces.
  std::string_view code;
  std::string_view ranks = "2345";  ///< of the operands that it suits
  OperandRange range = OperandRange::any;

  std::string name() const { return std::string(code.substr(0, code.find('('))); }
};

std::span<const Phrase> vocabulary();

}  // namespace kw
