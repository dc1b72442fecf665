#include "judge/diagnose/ncu.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "base/error.h"
#include "judge/diagnose/profile_table.h"
#include "judge/diagnose/tool_output.h"

namespace kw {
namespace {

/// Their names, by their keys as columns.
const std::map<std::string, std::string>& known_metrics() {
  static const auto metrics = [] {
    std::map<std::string, std::string> names;
    std::istringstream list{std::string(ncu_metrics())};
    for (std::string name; std::getline(list, name, ',');) names[ProfileTable::key_of(name)] = name;
    return names;
  }();
  return metrics;
}

/// Without `--print-units base`, ncu scales times. Diagnosis takes nanoseconds.
double scale_of(const std::string& unit) {
  static const std::map<std::string, double> scales{{"us", 1e3},      {"usecond", 1e3}, {"ms", 1e6},
                                                    {"msecond", 1e6}, {"s", 1e9},       {"second", 1e9}};
  const auto found = scales.find(unit);
  return found == scales.end() ? 1 : found->second;
}

constexpr ProfileTable::Layout kLayout{
    .is_header = [](const ProfileTable& table) { return table.has({"id"}) && table.has({"kernel_name"}); },
    .holds_numbers = [](const std::string& key) { return key == "metric_value" || known_metrics().contains(key); },
    .groups_thousands = true};

void add_counter(KernelProfile& launch, const std::string& metric, std::optional<double> value,
                 const std::string& unit) {
  if (!value) return;
  launch.counters[metric] = *value * scale_of(unit);
  if (metric.ends_with("throughput.avg.pct_of_peak_sustained_elapsed")) {
    launch.roofline_share = std::max(launch.roofline_share.value_or(0), *value / 100);
  }
}

}  // namespace

std::optional<std::vector<KernelProfile>> read_ncu(std::string_view text) {
  const std::optional<ProfileTable> table = ProfileTable::find(text, kLayout);
  if (!table) return std::nullopt;
  std::vector<KernelProfile> launches;
  std::map<std::vector<std::string>, size_t> places;  // a spreadsheet may have sorted the rows
  CsvRow units;
  for (const CsvRow& row : table->rows()) {
    const std::string name = table->text(row, {"kernel_name"});
    if (name.empty()) {
      if (launches.empty()) units = row;  // the raw page has them under its header
      continue;
    }
    const auto [place, is_new] =
        places.try_emplace({table->text(row, {"process_id"}), table->text(row, {"id"}), name}, launches.size());
    if (is_new) launches.push_back({.name = name, .launches = 1});
    KernelProfile& launch = launches[place->second];
    const std::string named = ProfileTable::key_of(table->text(row, {"metric_name"}));
    for (const auto& [key, metric] : known_metrics()) {
      if (key == named) {
        add_counter(launch, metric, table->number(row, {"metric_value"}), table->text(row, {"metric_unit"}));
      } else if (table->has({key})) {
        add_counter(launch, metric, table->number(row, {key}), table->text(units, {key}));
      }
    }
  }
  std::erase_if(launches, [](const KernelProfile& launch) { return launch.counters.empty(); });
  return launches;
}

std::vector<KernelProfile> parse_ncu(const std::string& text) {
  try {
    return read_ncu(text).value_or(std::vector<KernelProfile>{});
  } catch (const UserError&) {
    return {};  // a candidate's log may hold anything
  }
}

}  // namespace kw
