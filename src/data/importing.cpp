#include "data/importing.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "data/claim.h"
#include "data/json_view.h"
#include "data/kernel_finder.h"
#include "store/corpus.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

std::string digest_of_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(size_t{1} << 20, '\0');
  std::string all;
  while (file.read(block.data(), std::ssize(block)).gcount() > 0) {
    all += std::to_string(std::hash<std::string_view>{}({block.data(), static_cast<size_t>(file.gcount())}));
  }
  return digest(all);
}

void keep_copy(const ImportedFile& file) {
  const std::string partial = fmt::format("{}.{}.partial", copy_of(file), getpid());
  make_parent_folder(partial);
  std::error_code error;
  fs::copy_file(file.path, partial, fs::copy_options::overwrite_existing, error);
  if (!error) fs::rename(partial, copy_of(file), error);
  if (!error) return;
  unlink(partial.c_str());
  throw UserError(fmt::format("cannot copy {} to {}: {}", file.path, copy_of(file), error.message()));
}

void index_kernels(const Parquet& parquet, const ImportedFile& file) {
  Corpus(corpus_path()).replace(file.path, /*is_dataset=*/true, [&](const Corpus::AddFile& add) {
    const auto take = [&](int64_t /*number*/, DatasetFormat /*format*/, const Json& row, const Claim& claim) {
      CorpusFile source{text_at(row, "file_path"), text_at(row, "content")};
      source.excerpts = kernels_in(source.path, source.content);
      if (!source.excerpts.empty()) add(claim.origin, source);
    };
    read_claims(parquet, file.path, {take, [](int64_t /*number*/, const std::string& /*fault*/) {}});
  });
}

}  // namespace

ImportedFile import_dataset(Archive& archive, const Parquet& parquet, const std::string& path, const ReportRow& bad) {
  ImportedFile file;
  const auto count = [&](int64_t /*number*/, DatasetFormat format, const Json& /*row*/, const Claim& /*claim*/) {
    file.format = name_of(format);
    ++file.rows;
  };
  file.types = json_line(read_claims(parquet, path, {count, bad}));
  if (file.rows == 0) throw UserError(path + " has no good row");
  file.path = fs::canonical(path);
  file.digest = digest_of_file(path);
  keep_copy(file);
  const std::vector<ImportedFile> before = archive.imports();
  archive.add_import(file);
  for (const ImportedFile& replaced : before) {
    if (replaced.path == file.path && replaced.digest != file.digest) unlink(copy_of(replaced).c_str());
  }
  if (file.format == name_of(DatasetFormat::corpus)) index_kernels(parquet, file);
  return file;
}

std::string copy_of(const ImportedFile& file) { return fmt::format("{}/imports/{}", state_folder(), file.digest); }

}  // namespace kw
