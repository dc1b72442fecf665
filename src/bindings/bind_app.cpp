#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "app/command_line.h"
#include "app/fields.h"
#include "app/output.h"
#include "app/session.h"
#include "base/error.h"
#include "bindings/bindings.h"
#include "store/json_lines.h"

namespace kw {

namespace {

namespace nb = nanobind;

/// Arguments come as bytes, since a file's name need not be UTF-8.
int main_with_bytes(const std::string& python, const nb::callable& join, const std::vector<nb::bytes>& arguments) {
  std::vector<std::string> words;
  words.reserve(arguments.size());
  for (const nb::bytes& argument : arguments) words.emplace_back(argument.c_str(), argument.size());
  nb::object cluster;
  const auto run = [&](const std::string& request) {
    return in_python([&] { return nb::cast<std::string>(cluster.attr("run")(request)); });
  };
  const auto join_cluster = [&](const std::string& address, bool use_gpu) {
    return in_python([&] {
      cluster = join(address, use_gpu);
      return Cluster{nb::cast<int>(cluster.attr("stations")), nb::cast<std::string>(cluster.attr("machine")), run};
    });
  };
  const nb::gil_scoped_release released;
  return run_command_line({.python = python, .join_cluster = join_cluster, .parquet = parquet_in_python()},
                          std::move(words));
}

template <typename Runner>
std::string run_request(Runner& runner, const std::string& text) {
  const nlohmann::ordered_json json = parse_object(text);
  Request request = request_from(json);
  if (Fields(json).flag("verbose")) request.options.progress = print_progress;
  return to_text(runner.run(request));
}

std::string reward(const std::string& verdict, std::map<std::string, double> given) {
  RewardWeights weights;
  const auto take = [&](const char* name, double& weight) {
    if (const auto entry = given.extract(name)) weight = entry.mapped();
  };
  take("correct_weight", weights.correct);
  take("speed_weight", weights.speed);
  take("coverage_weight", weights.coverage);
  take("speedup_clip", weights.clip);
  ensure(given.empty(), "every weight has a name");
  return json_line(reward_json(nlohmann::ordered_json::parse(verdict), weights));
}

}  // namespace

void bind_app(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("main", &main_with_bytes);
  module.def("read_source", [](const std::string& path) { return read_source(path).text; });
  module.def("reward", &reward);
  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session* self, const std::string& python, bool use_gpu, const std::vector<std::string>& allow_read) {
             new (self)
                 Session({.python = python, .no_gpu = !use_gpu, .allow_read = allow_read}, Session::Reach::one_gpu);
           })
      .def("run", &run_request<Session>, without_gil);
  nb::class_<Station>(module, "Station")
      .def("__init__",
           [](Station* self, const std::string& python, bool use_gpu) {
             const Settings settings{.python = python, .no_gpu = !use_gpu, .jobs = std::nullopt};
             new (self) Station(server_config(settings), "", jobs_per_station(settings));
           })
      .def(
          "machine", [](Station& station) { return json_line(station.machine()); }, without_gil)
      .def("run", &run_request<Station>, without_gil);
}

}  // namespace kw
