#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

namespace kw {

/// The shapes of the public datasets.
enum class DatasetFormat { kernelbook, chat, verl, archive, repair, corpus, preference };

std::string_view name_of(DatasetFormat format);
/// Throws a UserError that lists the known names.
DatasetFormat format_named(std::string_view name);

/// By the row's columns.
std::optional<DatasetFormat> format_of(const nlohmann::ordered_json& row);

/// The columns in order, with their types as in column_types.h. Only `verl` has another edition for Ascend.
nlohmann::ordered_json columns_of(DatasetFormat format, bool for_ascend = false);

}  // namespace kw
