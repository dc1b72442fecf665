#include "data/synthesis.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <numeric>
#include <random>
#include <set>

#include "base/error.h"
#include "base/parallel.h"
#include "base/text.h"
#include "data/vocabulary.h"

namespace kw {

namespace {

constexpr int kMostOperators = 8;
constexpr int kTriesForAnOperator = 12;
constexpr int kHeavyOdds = 3;
/// Chains are grown at this batch size. No other extent starts out equal to it.
constexpr int64_t kBatch = 2;
constexpr int64_t kMostElements = 8192;
constexpr size_t kChainsAtOnce = 50;

using Extents = std::vector<int64_t>;

/// The standard's distributions differ between libraries; its engines do not.
class Dice {
 public:
  Dice(uint64_t seed, uint64_t chain) {
    std::seed_seq words{seed & UINT32_MAX, seed >> 32, chain};
    engine_.seed(words);
  }

  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(engine_() % (most - least + 1)); }
  template <class T>
  T among(const std::vector<T>& options) {
    return options[engine_() % options.size()];
  }

 private:
  std::mt19937_64 engine_;
};

struct Chain {
  std::vector<const Phrase*> phrases;
  std::vector<std::pair<std::string, std::string>> inputs;  ///< each name, and the Python that draws it
  std::vector<std::pair<std::string, std::string>> members;
  std::vector<std::string> steps;
  TaskRun last;  ///< of the chain so far
};

std::string sizes_text(const Extents& shape) {
  return "batch_size" + join(std::span(shape).subspan(1), "", [](int64_t size) { return fmt::format(", {}", size); });
}

std::string declare(std::vector<std::pair<std::string, std::string>>& names, const std::string& stem,
                    std::string code) {
  std::string name = stem;
  for (int number = 2; std::any_of(names.begin(), names.end(), [&](auto& it) { return it.first == name; }); ++number) {
    name = fmt::format("{}_{}", stem, number);
  }
  return names.emplace_back(name, std::move(code)).first;
}

/// Fills in one phrase's braces for the chain's present shape, adding the inputs and weights that they stand for.
class Filler {
 public:
  Filler(Chain& chain, Dice& dice)
      : chain_(chain), dice_(dice), shape_(chain.last.shape), dim_(dice.between(1, std::ssize(shape_) - 1)) {}

  std::string fill(std::string_view code) {
    std::string text;
    for (size_t open = 0; (open = code.find('{')) != std::string_view::npos;) {
      const size_t close = code.find('}');
      text += code.substr(0, open);
      text += value_of(code.substr(open + 1, close - open - 1));
      code.remove_prefix(close + 1);
    }
    return text.append(code);
  }

 private:
  std::string value_of(std::string_view key) {
    if (const std::optional<int64_t> number = number_for(key)) return std::to_string(*number);
    if (key == "a") return dice_.among<const char*>({"0.5", "0.75", "1.25", "1.5", "2.0"});
    if (key == "fraction") return dice_.among<const char*>({"0.1", "0.2", "0.25", "0.4"});
    if (key == "keep") return dice_.among<const char*>({"True", "False"});
    if (key == "reduction") return dice_.among<const char*>({"\"none\"", "\"mean\"", "\"sum\""});
    if (key == "other") return value_of(dice_.among<const char*>({"y", "vector"}));
    return tensor_for(key);
  }

  std::optional<int64_t> number_for(std::string_view key) {
    if (key == "dim") return dim_;
    if (key == "half") return std::max<int64_t>(1, shape_[dim_] / 2);
    if (key == "c") return shape_[1];
    if (key == "d") return shape_.back();
    if (key == "k") return dice_.between(2, 3);
    if (key == "stride") return dice_.between(1, 2);
    if (key == "width") return dice_.among<int64_t>({4, 6, 8, 12, 16});
    if (key == "groups") return std::gcd(shape_[1], dice_.among<int64_t>({2, 3, 4}));
    return std::nullopt;
  }

  std::string tensor_for(std::string_view key) {
    const std::string all = sizes_text(shape_);
    const int64_t last = shape_.back();
    const auto input = [&](const std::string& name, const std::string& code) {
      return declare(chain_.inputs, name, code);
    };
    const auto weight = [&](const Extents& sizes, std::string_view scale) {
      const std::string code = fmt::format("nn.Parameter(torch.randn({}){})", join_numbers(sizes), scale);
      return "self." + declare(chain_.members, "weight", code);
    };
    if (key == "y") return input("y", fmt::format("torch.randn({})", all));
    if (key == "positive") return input("scale", fmt::format("torch.rand({}) + 0.5", all));
    if (key == "probabilities") return input("target", fmt::format("torch.rand({})", all));
    if (key == "mask") return input("mask", fmt::format("torch.rand({}) > 0.5", all));
    if (key == "positions") return input("index", fmt::format("torch.randint({}, ({}))", last, all));
    if (key == "picks") return input("index", fmt::format("torch.randint({}, (5,))", shape_[dim_]));
    if (key == "matrices") return input("right", fmt::format("torch.randn(batch_size, {0}, {0})", last));
    if (key == "vector") return weight({last}, "");
    if (key == "square") return weight({last, last}, " / 4");
    if (key == "matrix") return weight({last, dice_.among<int64_t>({8, 16, 20})}, " / 4");
    Extents sizes = shape_;
    if (key == "labels") {
      sizes.erase(sizes.begin() + 1);
      return input("labels", fmt::format("torch.randint({}, ({}{}))", shape_[1], sizes_text(sizes),
                                         sizes.size() == 1 ? "," : ""));
    }
    ensure(key == "filters", "every brace of the vocabulary has a meaning");
    std::fill(sizes.begin(), sizes.end(), 3);
    sizes[0] = shape_[1];
    sizes[1] = 1;
    return weight(sizes, " / 3");
  }

  Chain& chain_;
  Dice& dice_;
  Extents shape_;
  int64_t dim_;
};

std::string short_name(const Phrase& phrase) {
  std::string name = phrase.name().substr(phrase.name().rfind('.') + 1);
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

Chain extended(Chain chain, const Phrase& phrase, Dice& dice) {
  Filler filler(chain, dice);
  const size_t bar = phrase.code.find('|');
  std::string code = filler.fill(phrase.code.substr(0, bar));
  if (phrase.code.starts_with("nn.")) {
    code = "self." + declare(chain.members, short_name(phrase), code);
    code += bar == std::string_view::npos ? "(x)" : filler.fill(phrase.code.substr(bar + 1));
  }
  chain.steps.push_back(code);
  chain.phrases.push_back(&phrase);
  return chain;
}

Task task_of(const Chain& chain, uint64_t seed, int64_t batch_size) {
  const std::string names = join(chain.inputs, ", ", [](const auto& input) { return input.first; });
  std::string text = fmt::format(
      "\"\"\"Synthesised by a rule of Kernelwright's, from seed {}.\"\"\"\n\nimport torch\nimport torch.nn as nn\n"
      "import torch.nn.functional as F\n\nbatch_size = {}\n\n\nclass Model(nn.Module):\n    def __init__(self):\n"
      "        super().__init__()\n",
      seed, batch_size);
  for (const auto& [name, code] : chain.members) text += fmt::format("        self.{} = {}\n", name, code);
  text += fmt::format("\n    def forward(self, {}):\n", names);
  for (const std::string& step : chain.steps) text += fmt::format("        x = {}\n", step);
  text += "        return x\n\n\ndef get_inputs():\n";
  for (const auto& [name, code] : chain.inputs) text += fmt::format("    {} = {}\n", name, code);
  text += fmt::format("    return [{}]\n\n\ndef get_init_inputs():\n    return []\n", names);
  return {{"synthesised.py", text}};
}

bool suits(const Phrase& phrase, const Chain& chain) {
  const TaskRun& run = chain.last;
  const bool is_unused = std::count(chain.phrases.begin(), chain.phrases.end(), &phrase) == 0;
  if (!is_unused || phrase.ranks.find(std::to_string(run.shape.size())) == std::string_view::npos) return false;
  // With margins, since other draws reach further than those that were seen.
  const std::array fits{true, run.least > 0.01,
                        run.least > 0.01 && run.most<0.99, run.least> - 0.95 && run.most<0.95, run.least> 1.05,
                        run.least > -8 && run.most < 8};
  return fits.at(static_cast<size_t>(phrase.range));
}

const Phrase* pick(Dice& dice, const std::function<bool(const Phrase&)>& is_open) {
  static const std::vector<const Phrase*> kLots = [] {
    std::vector<const Phrase*> lots;
    for (const Phrase& phrase : vocabulary()) {
      lots.insert(lots.end(), weight_of(phrase.name()) == OperatorWeight::heavy ? kHeavyOdds : 1, &phrase);
    }
    return lots;
  }();
  std::vector<const Phrase*> open;
  std::copy_if(kLots.begin(), kLots.end(), std::back_inserter(open), [&](const Phrase* it) { return is_open(*it); });
  return dice.among(open);
}

/// An input that suits `first`, and no operator yet.
Chain start_for(const Phrase& first, Dice& dice) {
  const int rank = first.ranks[dice.between(0, std::ssize(first.ranks) - 1)] - '0';
  const std::array<Extents, 4> usual{{{24, 33, 48, 64, 100}, {12, 16, 21, 32}, {6, 8, 9, 10}, {4, 5, 6}}};
  Extents shape{kBatch};
  if (rank > 2) shape.push_back(dice.among<int64_t>({3, 4, 6, 8}));
  while (std::ssize(shape) < rank) shape.push_back(dice.among(usual.at(rank - 2)));
  constexpr std::array kDraws{
      "torch.randn({})",          "torch.rand({}) + 0.5", "torch.rand({}) * 0.8 + 0.1", "torch.rand({}) * 1.8 - 0.9",
      "torch.rand({}) * 3 + 1.5", "torch.randn({})"};
  const std::string draw = fmt::format(fmt::runtime(kDraws.at(static_cast<size_t>(first.range))), sizes_text(shape));
  return {.inputs = {{"x", draw}}, .last = {shape}};
}

bool can_go_on(const Extents& shape) { return shape.size() >= 2 && shape.size() <= 5 && shape[0] == kBatch; }

struct Grown {
  Task task;
  std::vector<const Phrase*> phrases;
  std::string outline;  ///< empty if nothing came of it
  std::string fault;    ///< the last one met
};

Grown grow(const DataContext& context, const SynthesisOptions& options, uint64_t number) {
  Dice dice(options.seed, number);
  Worker observer = start_observer(context.server());
  const auto length = static_cast<size_t>(dice.between(1, kMostOperators));
  const Phrase* first = pick(dice, [](const Phrase& /*any*/) { return true; });
  Chain chain = start_for(*first, dice);
  for (int misses = 0; chain.steps.size() < length;) {
    const Phrase* phrase = chain.steps.empty() ? first : pick(dice, [&](auto& it) { return suits(it, chain); });
    Chain longer = extended(chain, *phrase, dice);
    longer.last = screen_task(observer, task_of(longer, options.seed, kBatch), true, context.timeout_s);
    // Passing over it would make the tasks depend on the machine's load.
    if (!observer.alive()) throw UserError("a chain could not be run: " + longer.last.fault);
    const Extents& shape = longer.last.shape;
    if (longer.last.fault.empty() && (longer.steps.size() == length || can_go_on(shape)) &&
        std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) <= kMostElements) {
      chain = std::move(longer);
      misses = 0;
    } else if (++misses == kTriesForAnOperator) {
      return {.fault = longer.last.fault};
    }
  }
  const TaskFacts facts = trace_task(observer, task_of(chain, options.seed, kBatch), context.timeout_s);
  if (!facts.failure.empty() || facts.flops == 0) return {.fault = facts.failure};
  const Task task = task_of(chain, options.seed, options.batch_size);
  const std::string fault =
      options.batch_size == kBatch ? "" : screen_task(observer, task, false, context.timeout_s).fault;
  if (!observer.alive()) throw UserError("a chain could not be run at this batch size: " + fault);
  return {task, chain.phrases, fault.empty() ? facts.outline : "", fault};
}

}  // namespace

std::vector<SynthesisedTask> synthesise(const DataContext& context, const SynthesisOptions& options) {
  const auto count = static_cast<size_t>(options.count);
  std::vector<SynthesisedTask> tasks;
  std::set<std::string> outlines{""};
  size_t barren = 0;
  for (uint64_t tried = 0; tasks.size() < count;) {
    std::vector<Grown> batch(std::min(kChainsAtOnce, count - tasks.size()));
    parallel_for(batch.size(), context.jobs, [&](size_t i) { batch[i] = grow(context, options, tried + i); });
    tried += batch.size();
    for (Grown& grown : batch) {
      if (!outlines.insert(grown.outline).second) {
        if (++barren == kChainsAtOnce) throw UserError("no chain passes the screening: " + grown.fault);
        continue;
      }
      barren = 0;
      std::vector<std::string> operators;
      for (const Phrase* phrase : grown.phrases) operators.push_back(phrase->name());
      const auto shown = std::span(grown.phrases).first(std::min<size_t>(3, operators.size()));
      grown.task.source.name =
          fmt::format("{}_{}.py", tasks.size() + 1, join(shown, "_", [](auto* it) { return short_name(*it); }));
      context.archive.add_task({grown.task.source.name, grown.task.source.text, "", {.is_synthetic = true}});
      tasks.push_back({grown.task, difficulty_of(operators)});
    }
    context.progress(fmt::format("{} of {} tasks, from {} chains", tasks.size(), count, tried));
  }
  return tasks;
}

}  // namespace kw
