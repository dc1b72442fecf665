#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace kw {

/// A name for `text` that is the same on every machine: the first 32 hexadecimal digits of its SHA-256.
std::string digest(std::string_view text);

/// The digest of the file's bytes, which are read as a stream.
std::string digest_of_file(const std::string& path);

/// The number that a digest's first 16 digits spell.
uint64_t number_of_digest(const std::string& digits);

/// The digest of version 0.1.0 (FNV-1a, 16 digits). Only for names that users hold without their texts, and that can
/// therefore not be migrated: the keys of `tuning.jsonl`, of `verify`'s findings and of `bench`'s results, and what
/// decides a dataset's ids and splits.
std::string first_digest(std::string_view text);

}  // namespace kw
