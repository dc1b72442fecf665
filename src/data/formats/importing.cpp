#include "data/formats/importing.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "base/digest.h"
#include "base/error.h"
#include "base/files.h"
#include "base/staged_file.h"
#include "data/corpus/kernel_finder.h"
#include "data/formats/claim.h"
#include "data/json_view.h"
#include "store/corpus.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

void keep_copy(const ImportedFile& file) {
  const OpenFile original(file.path, O_RDONLY, fmt::format("copy {} to {}", file.path, copy_of(file)));
  StagedFile copy(copy_of(file));
  struct stat status {};
  // A private file's copy is private too.
  if (fstat(original.descriptor(), &status) == 0) fchmod(copy.file().descriptor(), (status.st_mode & 0666) | 0600);
  while (const ssize_t count = sendfile(copy.file().descriptor(), original.descriptor(), nullptr, size_t{1} << 30)) {
    if (count < 0) original.fail();
  }
  copy.commit();
}

/// By the bytes, since the first release gave its copies other names.
bool is_copy_of(const ImportedFile& file, const ImportedFile& other) {
  std::error_code missing;
  return fs::file_size(copy_of(other), missing) == fs::file_size(file.path) &&
         digest_of_file(copy_of(other)) == file.digest;
}

/// Replaces any import of the same path, whose copy goes unless another file has the same bytes.
void enter(Archive& archive, ImportedFile& file) {
  const OpenFile turn(state_folder() + "/archive.sqlite.imports.lock", O_RDWR | O_CREAT, "lock the imports");
  turn.lock(/*waits=*/true);
  const std::vector<ImportedFile> before = archive.imports();
  const auto same = std::find_if(before.begin(), before.end(), [&](auto& other) { return is_copy_of(file, other); });
  if (same != before.end()) file.digest = same->digest;
  keep_copy(file);
  archive.add_import(file);
  std::set<std::string> in_use;
  for (const ImportedFile& other : archive.imports()) in_use.insert(other.digest);
  for (const ImportedFile& other : before) {
    if (!in_use.contains(other.digest)) unlink(copy_of(other).c_str());
  }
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
  enter(archive, file);
  if (file.format == name_of(DatasetFormat::corpus)) index_kernels(parquet, file);
  return file;
}

std::string copy_of(const ImportedFile& file) { return fmt::format("{}/imports/{}", state_folder(), file.digest); }

}  // namespace kw
