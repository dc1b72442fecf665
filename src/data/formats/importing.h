#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "data/formats/parquet.h"
#include "store/archive.h"

namespace kw {

using ReportRow = std::function<void(int64_t number, const std::string& fault)>;

/// Checks every row, keeps a copy of the file in the state folder, and lists it in the archive. The kernels in source
/// files also go into the corpus. Throws a UserError if no row is good.
ImportedFile import_dataset(Archive& archive, const Parquet& parquet, const std::string& path, const ReportRow& bad);

std::string copy_of(const ImportedFile& file);

}  // namespace kw
