#include "data/formats/claim.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"
#include "data/formats/column_types.h"
#include "data/formats/table.h"
#include "data/json_view.h"
#include "judge/reply/reply.h"

namespace kw {

namespace {

using Json = nlohmann::ordered_json;

constexpr size_t npos = std::string::npos;
constexpr size_t kLongestName = 80;
constexpr size_t kMostSourceBytes = size_t{8} << 20;
constexpr std::string_view kJudgedWith = "\n# Judged with:";
/// Without one that has a format, so many rows are enough to refuse a file.
constexpr size_t kMostRowsWithoutFormat = 1000;

std::string required_text(const Json& row, std::string_view path) {
  const Json& value = value_at(row, path);
  if (!value.is_string()) throw UserError(fmt::format("{} is {}", path, value.is_null() ? "missing" : "not text"));
  std::string text = value;
  if (text.size() > kMostSourceBytes) throw UserError(fmt::format("{} has more than 8 MiB", path));
  return text;
}

std::string optional_text(const Json& row, std::string_view path) {
  return value_at(row, path).is_null() ? "" : required_text(row, path);
}

/// The first of these that the row has, as a file's name.
std::string name_in(const Json& row, std::initializer_list<std::string_view> paths) {
  for (const std::string_view path : paths) {
    std::string name = text_at(row, path).substr(0, kLongestName);
    std::replace_if(
        name.begin(), name.end(), [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
    if (!name.empty()) return name;
  }
  return "task";
}

std::optional<int> level_in(const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
  const size_t digit = text.find_first_of("0123456789");
  return digit == npos ? std::nullopt : std::optional(text[digit] - '0');
}

bool is_runnable(const std::string& text) { return text.find("def get_inputs") != npos; }

Claim kernelbook_claim(const Json& row) {
  Claim claim{.task = {{name_in(row, {"entry_point", "module_name"}), required_text(row, "python_code")},
                       optional_text(row, "entry_point")},
              .origin = {text_at(row, "repo_name"), text_at(row, "repo_link"), text_at(row, "sha")},
              .right = optional_text(row, "triton_code")};
  for (const Json& licence : value_at(row, "licenses")) {
    if (licence.is_string()) claim.origin.licences.push_back(licence);
  }
  if (value_at(row, "stars").is_number_integer()) claim.origin.stars = row["stars"].get<int64_t>();
  claim.origin.is_synthetic = flag_at(row, "synthetic").value_or(false);
  return claim;
}

/// The module in a user's message: its last block with `get_inputs`, since a prompt's examples come first.
std::string task_in(const std::string& message) {
  const size_t mark = message.rfind("def get_inputs");
  if (mark == npos) return "";
  const size_t opening = message.rfind("```", mark);
  size_t start = opening == npos ? 0 : message.find('\n', opening) + 1;
  const size_t end = message.find("```", mark);
  if (opening == npos || end == npos) {
    // No fence: the code starts at its first import.
    const std::string lines = "\n" + message;
    start = std::min({lines.find("\nimport ", start), lines.find("\nfrom ", start), mark});
  }
  start = std::min(message.find_first_not_of(" \t\r\n", start), mark);
  const std::string code = message.substr(start, end - std::min(start, end));
  return code.substr(0, code.find_last_not_of(" \t\r\n") + 1) + "\n";
}

/// `X` of the last `class XNew`.
std::string entry_point_of(const std::string& candidate) {
  std::string found;
  for (size_t at = 0; (at = candidate.find("class ", at)) != npos; ++at) {
    const std::string name = candidate.substr(at + 6, candidate.find_first_of("(: \n", at + 6) - at - 6);
    if (name.ends_with("New")) found = name.substr(0, name.size() - 3);
  }
  return found;
}

Claim chat_claim(const Json& row) {
  const Json& messages = value_at(row, "messages");
  if (!messages.is_array() || messages.empty()) throw UserError("messages is not a list of messages");
  Claim claim;
  for (size_t i = 0; i < messages.size(); ++i) {
    const std::string role = required_text(row, fmt::format("messages.{}.role", i));
    const std::string content = required_text(row, fmt::format("messages.{}.content", i));
    if (role == "user" && claim.task.source.text.empty()) claim.task.source.text = task_in(content);
    if (role == "assistant") claim.right = content;
  }
  claim.task.entry_point = entry_point_of(claim.right);
  claim.task.source.name = name_in({{"name", claim.task.entry_point}}, {"name"});
  claim.right = code_in_reply(claim.right, candidate_class(claim.task)).value_or(claim.right);
  return claim;
}

/// Each part is a text or a list of messages. The rejected answer may be right, and only slower.
Claim preference_claim(const Json& row) {
  const auto said = [&](const char* column, const char* role) {
    const Json& part = value_at(row, column);
    return part.is_array() ? part : Json::array({{{"role", role}, {"content", required_text(row, column)}}});
  };
  const auto ending_in = [&](const char* column) {
    Json messages = value_at(row, "prompt").is_null() ? Json::array() : said("prompt", "user");
    for (const Json& message : said(column, "assistant")) messages.push_back(message);
    return chat_claim({{"messages", messages}});
  };
  Claim claim = ending_in("chosen");
  claim.unlabelled = ending_in("rejected").right;
  return claim;
}

Claim verl_claim(const Json& row) {
  if (!value_at(row, "prompt").is_array()) throw UserError("prompt is not a list of messages");
  const Json& band = value_at(row, "extra_info.difficulty_level");
  return {.task = {{name_in(row, {"extra_info.uuid", "extra_info.name", "extra_info.module_name"}),
                    required_text(row, "reward_model.ground_truth")},
                   optional_text(row, "extra_info.entry_point")},
          .origin = {.repository = text_at(row, "extra_info.repo_name"),
                     .is_synthetic = text_at(row, "extra_info.type") == "synthetic"},
          .level = level_in(band.is_null() ? value_at(row, "extra_info.level") : band)};
}

/// A list, or an object's values, that a column holds as JSON text. It is parsed, so that only data gets into a task.
Json list_in(const Json& row, std::string_view column) {
  constexpr size_t kLongest = 4096;
  const std::string text = text_at(row, column);
  const Json parsed = text.size() > kLongest ? Json() : Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return parsed.is_structured() ? Json(Json::array_t(parsed.begin(), parsed.end())) : Json::array();
}

/// PallasBench's tasks have their inputs' shapes and dtypes in columns of their own.
Task archive_task(const Json& row) {
  Task task{{name_in(row, {"Op_Name"}), optional_text(row, "JAX_Code_Module")}};
  if (task.source.text.empty()) task.source.text = optional_text(row, "JAX_Code_Functional");
  std::string& text = task.source.text;
  task.entry_point = entry_point_of(text_at(row, "Pallas_Code"));
  if (is_runnable(text) || text.find("\ninput_shapes") != npos) return task;
  const Json shapes = list_in(row, "Input_Shapes");
  if (text.empty() || shapes.empty()) return {{task.source.name, ""}};
  const std::string name = text_at(row, "Op_Name");
  if (text.find(fmt::format("def {}(", name)) != npos) task.entry_point = name;
  text += fmt::format("\n\ninput_shapes = {}\n", shapes.dump());
  if (const Json dtypes = list_in(row, "Input_Dtypes"); !dtypes.empty()) {
    text += fmt::format("input_dtypes = {}\n", dtypes.dump());
  }
  return task;
}

Claim archive_claim(const Json& row) {
  required_text(row, "Op_Name");
  if (!value_at(row, "Correct").is_null() && !flag_at(row, "Correct")) throw UserError("Correct is not true or false");
  Claim claim{.task = archive_task(row),
              .origin = {.link = text_at(row, "GitHub_URL")},
              .level = level_in(value_at(row, "Level_ID")),
              .hardware = text_at(row, "Target_Hardware"),
              .speedup = number_at(row, "Pallas_Speedup_Native")};
  const std::optional<bool> correct = text_at(row, "Status") == "skip" ? std::nullopt : flag_at(row, "Correct");
  (!correct ? claim.unlabelled : *correct ? claim.right : claim.wrong) = optional_text(row, "Pallas_Code");
  for (const int threshold : {1, 2, 5}) {
    const std::string column = fmt::format("fast_{}", threshold);
    if (!flag_at(row, column).value_or(false) || (correct == true && claim.speedup >= threshold)) continue;
    claim.miscount = column + " is true, but by its own columns the kernel is not correct and that fast";
  }
  return claim;
}

Claim repair_claim(const Json& row) {
  const std::string reference = optional_text(row, "naive_cpu_code_reference");
  Claim claim{.task = {{name_in(row, {"record_uuid"}), is_runnable(reference) ? reference : ""}},
              .right = required_text(row, "fixed_triton_code"),
              .wrong = required_text(row, "failed_triton_attempt"),
              .failure_class = text_at(row, "compiler_exception_class"),
              .hardware = text_at(row, "target_hardware_platform")};
  claim.task.entry_point = entry_point_of(claim.right);
  if (claim.right == claim.wrong) claim.miscount = "the fix is the same text as the failure";
  return claim;
}

Claim corpus_claim(const Json& row) {
  required_text(row, "file_path");
  if (!value_at(row, "content").is_string()) throw UserError("content is not text");
  const auto& content = row["content"].get_ref<const std::string&>();
  Claim claim{.task = {{name_in(row, {"file_path"}), ""}}, .origin = {text_at(row, "repo")}};
  const std::pair<const char*, size_t> counts[] = {{"num_lines", std::count(content.begin(), content.end(), '\n') + 1},
                                                   {"size_bytes", content.size()}};
  for (const auto& [column, count] : counts) {
    if (number_at(row, column).value_or(count) == static_cast<double>(count)) continue;
    claim.miscount = fmt::format("{} is {}, but the content has {}", column, row[column].dump(), count);
  }
  return claim;
}

void read_settings(Task& task) {
  const size_t at = task.source.text.rfind(kJudgedWith);
  if (at == npos) return;
  const std::string flags = task.source.text.substr(at);
  task.is_eval = flags.find(" --eval") != npos;
  task.is_training = flags.find(" --train") != npos;
  constexpr std::string_view kPrecision = "--precision ";
  if (const size_t flag = flags.find(kPrecision); flag != npos) {
    task.precision = precision_named(flags.substr(flag + kPrecision.size(), 4));
  }
}

}  // namespace

Claim claim_of(DatasetFormat format, const Json& row) {
  constexpr std::array kReaders{kernelbook_claim, chat_claim,   verl_claim,      archive_claim,
                                repair_claim,     corpus_claim, preference_claim};
  Claim claim = kReaders.at(static_cast<size_t>(format))(row);
  read_settings(claim.task);
  return claim;
}

std::string judged_with(const Task& task) {
  std::string flags = task.is_eval ? " --eval" : "";
  if (task.is_training) flags += " --train";
  if (task.precision != TaskPrecision::fp32) flags += fmt::format(" --precision {}", name_of(task.precision));
  const std::string line = fmt::format("{}{}\n", kJudgedWith, flags);
  return flags.empty() || task.source.text.ends_with(line) ? "" : line;
}

Task task_with_flags(const Task& row, Task flags) {
  flags.source = row.source;
  flags.is_eval |= row.is_eval;
  flags.is_training |= row.is_training;
  if (flags.entry_point.empty()) flags.entry_point = row.entry_point;
  if (flags.precision == TaskPrecision::fp32) flags.precision = row.precision;
  return flags;
}

Json read_claims(const Parquet& parquet, const std::string& path, const ClaimReader& reader) {
  const bool states_types = is_parquet(path);
  std::optional<DatasetFormat> format;
  std::vector<std::pair<int64_t, std::string>> faults;  // held back until the file is known to be a dataset
  ColumnType types;
  const auto refuse = [&] {
    return UserError(
        fmt::format("{} is in none of the formats kernelbook, chat, verl, archive, repair, corpus and preference: {}",
                    path, faults.empty() ? "it has no rows" : faults[0].second));
  };
  const Json stated = read_table(parquet, path, [&](int64_t number, const Json& row) {
    if (!format && row.is_object()) {
      format = format_of(row);
      for (const auto& [earlier, fault] : format ? faults : decltype(faults){}) reader.bad(earlier, fault);
    }
    if (!format) {
      const auto key = [](const auto& item) { return item.key(); };
      faults.emplace_back(number, row.is_string()
                                      ? row.get<std::string>() + "; each line must be one object"
                                      : fmt::format("the columns are {:.300}", join(row.items(), ", ", key)));
      if ((states_types && row.is_object()) || faults.size() == kMostRowsWithoutFormat) throw refuse();
      return;
    }
    if (row.is_string()) return reader.bad(number, row);
    Claim claim;
    try {
      claim = claim_of(*format, row);
    } catch (const UserError& fault) {
      return reader.bad(number, fault.what());
    }
    if (!states_types) types.widen_by_value(row);
    reader.good(number, *format, row, std::move(claim));
  });
  if (!format) throw refuse();
  if (states_types) return stated;
  types.prefer(columns_of(*format, /*for_ascend=*/true));
  return types.written();
}

}  // namespace kw
