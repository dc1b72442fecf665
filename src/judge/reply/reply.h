#pragma once

#include <optional>
#include <string>
#include <string_view>

// Reads a language model's reply. CommonMark is not enough for that: models open a fence after text or at any
// indentation, close it on the code's last line or not at all, and put it straight after a tag, where it would be HTML.
namespace kw {

/// The reply without its thinking. Thinking that is never closed runs to the end. A closing tag with no opening one
/// ends thinking that the prompt began.
std::string answer_in(std::string_view reply);

/// The program that the reply's answer gives: its last block that defines `class_name`, with the blocks that define
/// what that one uses. Python source comes back as it is. Empty if the answer has no code.
std::optional<std::string> code_in_reply(std::string_view reply, std::string_view class_name);

}  // namespace kw
