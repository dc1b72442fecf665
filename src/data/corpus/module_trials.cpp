#include "data/corpus/module_trials.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "base/wall_clock.h"
#include "base/words.h"
#include "data/tasks/task_facts.h"
#include "data/tasks/task_text.h"
#include "judge/process/wire.h"

namespace kw {

namespace {

using Guesses = std::vector<std::string>;

constexpr int64_t kMostWeights = 30'000'000;
constexpr size_t kMostConstructions = 16;
constexpr size_t kMostSettings = 24;
constexpr std::string_view kConfig = "_mock_config()";

/// One that has no default.
struct Parameter {
  std::string name;
  std::string annotation;
};
KW_RECEIVED(Parameter, name, annotation)

struct Signatures {
  std::vector<Parameter> constructor;
  std::vector<Parameter> forward;
};
KW_RECEIVED(Signatures, constructor, forward)

struct ReadSignatures {
  Task task;
  KW_REQUEST("signatures", Signatures, task)
};

struct Constructed {
  int64_t weights = 0;
  std::string layer;  ///< the class of the first that has a weight
  int64_t width = 0;
};
KW_RECEIVED(Constructed, weights, layer, width)

struct Construct {
  Task task;
  KW_REQUEST("construct", Constructed, task)
};

bool has_any(const std::string& text, std::initializer_list<const char*> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](auto part) { return strcasestr(text.c_str(), part) != nullptr; });
}

/// Python for values that may suit a parameter, the likeliest first.
Guesses guesses_for(const std::string& name, const std::string& annotation) {
  const auto named = [&](std::initializer_list<const char*> parts) { return has_any(name, parts); };
  const auto typed = [&](std::initializer_list<const char*> parts) { return has_any(annotation, parts); };
  if (typed({"Callable", "type["}) || name.ends_with("_layer") || name == "block") {
    if (named({"norm"})) return {"torch.nn.BatchNorm2d", "torch.nn.LayerNorm", "torch.nn.BatchNorm3d"};
    return {"torch.nn.ReLU", named({"conv"}) ? "torch.nn.Conv2d" : "torch.nn.Identity"};
  }
  if (named({"config", "cfg", "cnf"}) || name == "args" || name == "opt") return {std::string(kConfig)};
  if (typed({"Module"})) return {"torch.nn.ReLU()"};
  if (typed({"Tensor"})) return {"torch.rand(4)", "torch.rand(4, 4)"};
  if (typed({"bool"}) || name.starts_with("use_") || name.starts_with("is_") || name == "bias")
    return {"False", "True"};
  if (typed({"list", "Sequence", "tuple"}) && !typed({"Union[int", "int |"})) {
    return {"[4, 4]", "[1, 1]", "[4, 4, 4]", "[1, 1, 1, 1]"};
  }
  if (named({"eps"})) return {"1e-5"};
  if (named({"drop", "prob"}) || name == "p") return {"0.0"};
  if (typed({"float"})) return {"1.0", "0.5"};
  if (typed({"str"})) return {"\"relu\"", "\"mean\"", "\"row\"", "\"zeros\""};
  if (named({"kernel"})) return {"3", "1"};
  if (named({"stride", "dilation", "pad", "group", "layers", "depth", "blocks"})) return {"1", "2"};
  if (named({"head"})) return {"2", "1"};
  return {"4", "16", "1", "[4, 4]"};
}

/// Positions among each parameter's guesses: first all alike, then each parameter changed alone.
std::vector<std::vector<size_t>> combinations(const std::vector<Guesses>& guesses) {
  std::vector<std::vector<size_t>> all;
  const auto add = [&](const std::vector<size_t>& picks) {
    if (std::count(all.begin(), all.end(), picks) == 0 && all.size() < kMostConstructions) all.push_back(picks);
  };
  for (const size_t round : {0, 1}) {
    std::vector<size_t> picks;
    picks.reserve(guesses.size());
    for (const Guesses& options : guesses) picks.push_back(std::min(round, options.size() - 1));
    add(picks);
  }
  for (size_t option = 1; option < 4; ++option) {
    for (size_t i = 0; i < guesses.size(); ++i) {
      std::vector<size_t> picks(guesses.size());
      picks[i] = std::min(option, guesses[i].size() - 1);
      add(picks);
    }
  }
  return all;
}

/// Python for tensors that may suit a model whose first layer is `layer`, `width` wide.
Guesses tensors_for(const std::string& layer, int64_t width) {
  Guesses shapes{"{0}, 16, 16", "16, {0}", "{0}", "4, 4, {0}", "{0}, 16", "{0}, 4, 16, 16", "{0}, 64, 64", "3, 32, 32"};
  if (layer.ends_with("1d")) shapes = {"{0}, 16", "{0}", "16, {0}", "{0}, 256"};
  if (layer.ends_with("2d")) shapes = {"{0}, 16, 16", "{0}, 64, 64", "16, 16, {0}", "4, 16, 16", "{0}, 224, 224"};
  if (layer.ends_with("3d")) shapes = {"{0}, 4, 16, 16", "{0}, 16, 64, 64"};
  if (layer == "Linear" || layer == "LayerNorm") std::rotate(shapes.begin(), shapes.begin() + 1, shapes.end());
  Guesses tensors;
  if (layer.starts_with("Embedding")) tensors.emplace_back("torch.randint(4, (batch_size, 4))");
  for (const std::string& shape : shapes) {
    tensors.push_back("torch.rand(batch_size, " + fmt::format(fmt::runtime(shape), width > 0 ? width : 4) + ")");
  }
  return tensors;
}

std::string argument_for(const Parameter& parameter, const std::string& tensor) {
  const std::string& annotation = parameter.annotation;
  if (annotation.empty()) return tensor;
  if (!has_any(annotation, {"Tensor"})) return has_any(annotation, {"int", "bool", "float"}) ? "1" : tensor;
  if (has_any(annotation, {"dict["})) return fmt::format("{{\"a\": {0}, \"b\": {0}}}", tensor);
  return has_any(annotation, {"list[", "tuple["}) ? fmt::format("[{0}, {0}]", tensor) : tensor;
}

class Trials {
 public:
  Trials(ForkServer& server, const ExtractedModule& module, const std::string& credit, double budget_s)
      : module_(module), credit_(credit), budget_s_(budget_s), observer_(start_observer(server)) {}

  TriedModule run() {
    for (const std::string& text : module_.as_used) {
      const Task used = task_of(text);
      const std::optional<Constructed> built = attempt(Construct{used});
      if (built && built->weights <= kMostWeights && screen_task(observer_, used, std::nullopt, left_s()).fault.empty())
        return {.task = used, .is_as_used = true};
    }
    const std::optional<Signatures> signatures = attempt(ReadSignatures{task()});
    if (!signatures) return {.fault = fault_};
    std::vector<Guesses> guesses;
    for (const Parameter& parameter : signatures->constructor)
      guesses.push_back(guesses_for(parameter.name, parameter.annotation));
    for (const std::vector<size_t>& picks : combinations(guesses)) {
      arguments_.clear();
      for (size_t i = 0; i < picks.size(); ++i)
        arguments_.emplace_back(signatures->constructor[i].name, guesses[i][picks[i]]);
      const std::optional<Constructed> built = construct();
      if (!built) continue;
      if (built->weights > kMostWeights) return {.fault = "it has more than 30 million weights"};
      if (find_inputs(signatures->forward, *built)) return {task()};
    }
    return {.fault = fault_};
  }

 private:
  double left_s() const { return observer_.alive() ? budget_s_ - clock_.seconds() : 0; }

  template <class Request>
  std::optional<typename Request::Reply> attempt(const Request& request) {
    missing_attribute_.clear();
    try {
      if (left_s() > 0) return ask(observer_, request, left_s());
    } catch (const WorkerFailure& failure) {
      fault_ = failure.what();
      if (failure.cause == WorkerFailure::Cause::missing_attribute) missing_attribute_ = failure.text;
    }
    return std::nullopt;
  }

  /// A configuration object gains each setting that the constructor is seen to miss.
  std::optional<Constructed> construct() {
    while (true) {
      std::optional<Constructed> built = attempt(Construct{task()});
      const std::string& name = missing_attribute_;
      const bool is_name = !name.empty() && std::all_of(name.begin(), name.end(), is_in_word);
      if (!is_name || settings_.size() == kMostSettings || !settings_.emplace(name, guesses_for(name, "")[0]).second)
        return built;
    }
  }

  bool find_inputs(const std::vector<Parameter>& parameters, const Constructed& built) {
    for (const std::string& tensor : tensors_for(built.layer, built.width)) {
      if (left_s() <= 0) break;
      inputs_ = join(parameters, ", ", [&](const Parameter& parameter) { return argument_for(parameter, tensor); });
      if (parameters.empty()) inputs_ = tensor;
      fault_ = screen_task(observer_, task(), std::nullopt, left_s()).fault;
      if (fault_.empty()) return true;
    }
    return false;
  }

  Task task_of(const std::string& text) const {
    Task made{{module_.name + ".py", fmt::format("# {}\n\n{}", credit_, text)}};
    // Without an entry point, a task is about its last class.
    if (entry_point_in(made) != module_.name && entry_point_in(made) != "Model") {
      made.source.text += fmt::format("\n\nclass Model({}):\n    pass\n", module_.name);
      made.entry_point = "Model";
    } else {
      made.entry_point = module_.name;
    }
    return made;
  }

  /// With the guesses so far.
  Task task() const {
    const std::string config = fmt::format(
        "_mock_config({})", join(settings_, ", ", [](const auto& it) { return it.first + "=" + it.second; }));
    const std::string arguments = join(arguments_, ", ", [&](const auto& it) {
      return fmt::format("\"{}\": {}", it.first, it.second == kConfig ? config : it.second);
    });
    Task made = task_of(module_.text);
    const bool has_config = arguments.find("_mock_config") != std::string::npos;
    made.source.text += fmt::format(
        "\n\nbatch_size = 4\n\n\ndef get_inputs():\n    return [{}]\n\n\n"
        "def get_init_inputs():\n{}    return [[], {{{}}}]\n",
        inputs_, has_config ? "    from _paritybench_helpers import _mock_config\n\n" : "", arguments);
    return made;
  }

  const ExtractedModule& module_;
  const std::string& credit_;
  double budget_s_;
  Worker observer_;
  WallClock clock_;
  std::vector<std::pair<std::string, std::string>> arguments_;
  std::map<std::string, std::string> settings_;
  std::string inputs_;
  std::string missing_attribute_;
  std::string fault_ = "the time ran out";
};

}  // namespace

TriedModule try_module(ForkServer& server, const ExtractedModule& module, const std::string& credit, double budget_s) {
  if (module.text.empty()) return {.fault = "it needs too much of its repository"};
  try {
    return Trials(server, module, credit, budget_s).run();
  } catch (const MalformedReply& error) {
    return {.fault = fmt::format("its worker's reply makes no sense: {:.200}", error.what())};
  }
}

}  // namespace kw
