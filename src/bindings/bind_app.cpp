#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "app/cli/command_line.h"
#include "app/fields.h"
#include "app/output.h"
#include "app/session/session.h"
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
  const auto run = [&](const std::string& request, int64_t ticket) {
    return in_python([&] { return nb::cast<std::string>(cluster.attr("run")(request, ticket)); });
  };
  const auto cancel = [&](int64_t ticket) { in_python([&] { cluster.attr("cancel")(ticket); }); };
  const auto check = [&] { in_python([&] { cluster.attr("check")(); }); };
  const auto join_cluster = [&](const std::string& address, bool use_gpu) {
    return in_python([&] {
      cluster = join(address, use_gpu);
      return Cluster{nb::cast<int>(cluster.attr("stations")), nb::cast<std::string>(cluster.attr("machine")), run,
                     cancel, check};
    });
  };
  const nb::gil_scoped_release released;
  return run_command_line({.python = python, .join_cluster = join_cluster, .parquet = parquet_in_python()},
                          std::move(words));
}

Request request_in(const std::string& text) {
  nlohmann::ordered_json json = parse_object(text);
  const bool is_verbose = Fields(json).flag("verbose");
  json.erase("verbose");
  Fields(json).allow_only(request_fields());
  Request request = request_from(json);
  if (is_verbose) request.options.progress = print_progress;
  return request;
}

/// What Python sets to cancel a station's work.
struct Cancellation {
  std::stop_source source;
};

std::string run_at(Station& station, const std::string& text, const Cancellation& cancellation) {
  Request request = request_in(text);
  request.options.judge.stop = cancellation.source.get_token();
  return to_text(station.run(request));
}

std::string reward(const std::string& verdict, const std::string& weights) {
  return json_line(reward_json(nlohmann::ordered_json::parse(verdict), weights_from(parse_object(weights), {})));
}

}  // namespace

void bind_app(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("main", &main_with_bytes);
  module.def("read_source", [](const std::string& path) { return read_source(path).text; });
  module.def("reward", &reward);
  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session* self, const std::string& python, bool use_gpu, const std::vector<std::string>& allow_read,
              const std::string& gpu) {
             Settings settings{.python = python, .tunes_anonymously = true, .no_gpu = !use_gpu, .jobs = std::nullopt};
             settings.allow_read = allow_read;
             settings.gpu = gpu;
             new (self) Session(settings, Session::Reach::one_gpu);
           })
      .def("preload", &Session::preload, without_gil)
      .def(
          "run", [](Session& session, const std::string& request) { return to_text(session.run(request_in(request))); },
          without_gil);
  nb::class_<Cancellation>(module, "Cancellation").def(nb::init<>()).def("set", [](Cancellation& self) {
    self.source.request_stop();
  });
  nb::class_<Station>(module, "Station")
      .def("__init__",
           [](Station* self, const std::string& python, bool use_gpu) {
             const Settings settings{.python = python, .no_gpu = !use_gpu, .jobs = std::nullopt};
             new (self) Station(server_config(settings), settings);
           })
      .def(
          "machine", [](Station& station) { return json_line(station.machine()); }, without_gil)
      .def("has_workers", &Station::has_workers, without_gil)
      .def("run", &run_at, without_gil);
}

}  // namespace kw
