#pragma once

#include <string>

namespace kw {

/// Throws a UserError with the cause.
using SourceDecoder = std::string (*)(const std::string& bytes);

/// Only Python knows its encodings, so the bindings give the decoder. Without one, source is taken to be UTF-8.
void decode_sources_with(SourceDecoder decoder);

/// A Python file's bytes as UTF-8, read in the encoding that it declares. The declaration is changed to match.
std::string decode_source(const std::string& bytes, const std::string& path);

}  // namespace kw
