#include "base/source_text.h"

#include <fmt/core.h>

#include "base/error.h"

namespace kw {

namespace {

SourceDecoder python_decoder = nullptr;

}  // namespace

void decode_sources_with(SourceDecoder decoder) { python_decoder = decoder; }

std::string decode_source(const std::string& bytes, const std::string& path) {
  try {
    return python_decoder != nullptr ? python_decoder(bytes) : bytes;
  } catch (const UserError& error) {
    throw UserError(fmt::format("{}:{}", path, error.what()));
  }
}

}  // namespace kw
