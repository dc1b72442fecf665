#include "data/record.h"

#include <fmt/core.h>

#include <cctype>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "data/json_view.h"
#include "judge/reply/reply.h"

namespace kw {

using Json = nlohmann::ordered_json;

bool Record::earned_pass() const {
  return status == "pass" && number_at(verdict, "own_launches") > 0 && number_at(verdict, "coverage") != 0;
}

std::optional<double> Record::coverage() const {
  const std::optional<double> measured = number_at(verdict, "coverage");
  return !measured && earned_pass() && value_at(verdict, "library_calls").empty() ? 1 : measured;
}

bool Record::is_private() const {
  return judge_edition == 1 && task.source.text.find("from kernelwright.stand_in import") != std::string::npos;
}

bool Record::is_by_a_rule() const {
  return author == "compiler" || author == "repair" || author == "template" || is_injected() ||
         author.starts_with("dataset: ");
}

std::string Record::accelerator() const {
  const std::string npu = text_at(environment, "npu");
  return npu.empty() ? text_at(environment, "gpu") : npu;
}

Record read_record(Archive& archive, int64_t number) {
  const std::optional<Attempt> attempt = archive.find(number);
  if (!attempt) throw UserError(fmt::format("the archive has no attempt {}", number));
  const Json settings = Json::parse(attempt->task_settings);
  Record record{.number = number,
                .task = {{attempt->task_name, attempt->task_source}, text_at(settings, "entry_point")},
                .reply = attempt->candidate,
                .author = attempt->author,
                .parent = attempt->parent,
                .verdict = Json::parse(attempt->verdict),
                .environment = Json::parse(attempt->environment),
                .rollout = attempt->rollout,
                .feedback = attempt->feedback,
                .judge_edition = attempt->judge_edition};
  for (const auto& pair : value_at(settings, "overrides").items()) record.task.overrides[pair.key()] = pair.value();
  record.task.precision = precision_named(settings.value("precision", "fp32"));
  record.task.is_eval = settings.value("eval", false);
  record.task.is_training = settings.value("train", false);
  record.code = code_in_reply(record.reply, candidate_class(record.task)).value_or("");
  record.status = text_at(record.verdict, "status");
  return record;
}

std::string feedback_in(const Json& verdict) {
  std::string text = fmt::format("{}: {}\n", text_at(verdict, "status"), text_at(verdict, "message"));
  for (const Json& found : value_at(verdict, "diagnosis")) {
    text += fmt::format("{}: {}\n", text_at(found, "kind"), text_at(found, "evidence"));
  }
  return text + text_at(verdict, "log");
}

std::string advice_in(const Json& verdict) {
  return join(value_at(verdict, "diagnosis"), " ",
              [](const Json& found) { return text_at(found, "cause") + " " + text_at(found, "fix"); });
}

const Json& diagnosis_in(const Json& verdict, std::string_view kind) {
  static const Json kNone;
  for (const Json& found : value_at(verdict, "diagnosis")) {
    if (text_at(found, "kind") == kind) return found;
  }
  return kNone;
}

const Chip* gpu_named_in(const std::string& words) {
  for (const Chip& chip : chips()) {
    const char* found = chip.is_gpu() ? strcasestr(words.c_str(), std::string(chip.name).c_str()) : nullptr;
    if (found != nullptr && std::isdigit(static_cast<unsigned char>(found[chip.name.size()])) == 0) return &chip;
  }
  return nullptr;
}

std::string short_name_of(const Task& task) {
  const std::string name = task.source.name.substr(task.source.name.rfind('/') + 1);
  return name.ends_with(".py") ? name.substr(0, name.size() - 3) : name;
}

}  // namespace kw
