#include "data/synth/sketch.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/lines.h"
#include "base/text.h"

namespace kw {

namespace {

struct Constant {
  std::string_view name;
  int64_t small;
  std::vector<int64_t> real;
};

/// In the order in which a task lists them.
const std::vector<Constant>& constants() {
  static const std::vector<Constant> all{{"batch_size", 2, {2}},
                                         {"seq_len", 11, {77, 128, 197, 256, 384, 500, 512, 577, 1024}},
                                         {"memory_len", 7, {77, 256, 333, 512}},
                                         {"hidden_size", 32, {256, 384, 512, 768, 1024, 1280, 2048}},
                                         {"num_features", 36, {256, 768, 1000, 1024, 1536, 3000, 4096}},
                                         {"out_features", 24, {128, 256, 512, 640, 1024, 3072}},
                                         {"ffn_size", 40, {1024, 1376, 2048, 3072, 4096}},
                                         {"num_heads", 4, {4, 8, 16}},
                                         {"window", 5, {32, 64, 100}},
                                         {"lora_rank", 3, {8, 16, 64}},
                                         {"num_experts", 9, {8, 16, 60, 64}},
                                         {"vocab_size", 50, {1000, 4096, 8191, 32000}},
                                         {"channels", 8, {16, 24, 32, 48, 64, 96, 128, 256}},
                                         {"out_channels", 12, {16, 32, 64, 96, 128}},
                                         {"length", 26, {500, 1024, 2048, 3000, 4096}},
                                         {"depth", 6, {8, 12, 16}},
                                         {"height", 10, {14, 28, 32, 38, 56, 64, 75, 112}},
                                         {"width", 14, {14, 28, 32, 50, 56, 64, 75, 112}}};
  return all;
}

const Constant* constant_named(std::string_view name) {
  const auto found = std::find_if(constants().begin(), constants().end(), [&](auto& it) { return it.name == name; });
  return found == constants().end() ? nullptr : &*found;
}

std::vector<std::string> in_order(const std::set<std::string>& names) {
  std::vector<std::string> ordered;
  for (const Constant& constant : constants()) {
    if (names.contains(std::string(constant.name))) ordered.emplace_back(constant.name);
  }
  return ordered;
}

/// The line, with any float tensor or layer with weights that it makes in `dtype`. PyTorch cannot trace `Module.to` on
/// fake tensors.
std::string with_dtype(std::string line) {
  const auto has = [&](const char* word) { return line.find(word) != std::string::npos; };
  const std::array kMakers{"torch.rand(", "torch.randn(", "torch.ones(", "Linear(", "Bilinear(",
                           "nn.Conv",     "Norm",         "Embedding(",  "PReLU("};
  if (std::any_of(kMakers.begin(), kMakers.end(), has) && !has(" > ") && !has("LocalResponse")) {
    line.insert(line.find(')'), ", dtype=dtype");
  }
  return line;
}

std::string short_name(const Phrase& phrase) {
  std::string name = phrase.name().substr(phrase.name().rfind('.') + 1);
  std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name;
}

}  // namespace

Dice::Dice(uint64_t seed, uint64_t number) {
  std::seed_seq words{seed & UINT32_MAX, seed >> 32, number};
  engine_.seed(words);
}

std::span<const Axes> usual_axes() {
  static const std::vector<Axes> all{{"batch_size", "num_features"},
                                     {"batch_size", "seq_len", "hidden_size"},
                                     {"batch_size", "channels", "length"},
                                     {"batch_size", "channels", "height", "width"},
                                     {"batch_size", "channels", "depth", "height", "width"}};
  return all;
}

/// Fills in the braces of one phrase or pattern for the axes of `x`, adding the inputs and weights that they stand for.
class Sketch::Filler {
 public:
  enum class Place { forward, constructor, inputs };

  Filler(Sketch& sketch, Dice& dice)
      : sketch_(sketch), dice_(dice), axes_(sketch.axes), dim_(dice.between(1, std::ssize(axes_) - 1)) {
    sketch.new_axes_.clear();
  }

  /// False once a brace has needed an axis that `x` lacks, or whose extent is not known.
  bool fits() const { return fits_; }

  std::string fill(std::string_view code, Place place) {
    std::string text;
    for (size_t open = 0; (open = code.find('{')) != std::string_view::npos;) {
      const size_t close = code.find('}');
      text += code.substr(0, open);
      text += value_of(code.substr(open + 1, close - open - 1), place);
      code.remove_prefix(close + 1);
    }
    return text.append(code);
  }

 private:
  std::string value_of(std::string_view key, Place place) {
    if (key == "a") return dice_.among<const char*>({"0.5", "0.75", "1.25", "1.5", "2.0"});
    if (key == "fraction") return dice_.among<const char*>({"0.1", "0.2", "0.25", "0.4"});
    if (key == "keep") return dice_.among<const char*>({"True", "False"});
    if (key == "reduction") return dice_.among<const char*>({"\"none\"", "\"mean\"", "\"sum\""});
    if (key == "other") return value_of(dice_.among<const char*>({"y", "vector"}), place);
    if (key == "dim") return std::to_string(dim_);
    if (key == "k") return std::to_string(dice_.between(2, 3));
    if (key == "stride") return std::to_string(dice_.between(1, 2));
    if (const std::optional<std::string> size = size_for(key, place)) return *size;
    return tensor_for(key);
  }

  std::optional<std::string> size_for(std::string_view key, Place place) {
    if (key == "groups" || key == "c") fits_ &= axes_[1].ends_with("channels");
    if (key == "t") fits_ &= axes_[1] == "seq_len";
    if (key == "f") fits_ &= axes_.back() == "hidden_size" || axes_.back().ends_with("features");
    if (key == "groups") return std::to_string(dice_.among<int>({2, 4}));
    if (key == "c" || key == "t") return extent(1, place);
    if (key == "d" || key == "f") return extent(-1, place);
    if (key == "along") return extent(dim_, place);
    if (key == "half") return extent(dim_, place) + " // 2";
    if (key == "all") return listed(axes_);
    if (key == "leading") return listed({axes_.begin(), axes_.end() - 1});
    if (key == "classless") {
      Axes others = axes_;
      others.erase(others.begin() + 1);
      return listed(others);
    }
    if (constant_named(key) == nullptr) return std::nullopt;
    return constant(sketch_.new_axes_.emplace_back(key), place);
  }

  std::string constant(const std::string& name, Place place) {
    fits_ &= !name.empty();
    sketch_.constants_.insert(name);
    if (place != Place::inputs) sketch_.arguments_.insert(name);
    if (place == Place::forward) sketch_.attributes_.insert(name);
    return place == Place::forward ? "self." + name : name;
  }

  std::string extent(int64_t axis, Place place) {
    return place == Place::forward ? fmt::format("x.shape[{}]", axis)
                                   : constant(axis < 0 ? axes_.back() : axes_[axis], place);
  }

  std::string listed(const Axes& names) {
    return join(names, ", ", [&](const std::string& name) { return constant(name, Place::inputs); });
  }

  std::string tensor_for(std::string_view key) {
    static const std::map<std::string_view, std::pair<const char*, const char*>> kInputs{
        {"y", {"y", "torch.randn({all})"}},
        {"positive", {"scale", "torch.rand({all}) + 0.5"}},
        {"probabilities", {"target", "torch.rand({all})"}},
        {"mask", {"mask", "torch.rand({all}) > 0.5"}},
        {"positions", {"index", "torch.randint({d}, ({all}))"}},
        {"picks", {"index", "torch.randint({along}, ({half},))"}},
        {"matrices", {"right", "torch.randn(batch_size, {f}, {f}) / {f} ** 0.5"}}};
    static const std::map<std::string_view, const char*> kWeights{
        {"vector", "torch.randn({d})"},
        {"square", "torch.randn({f}, {f}) / {f} ** 0.5"},
        {"matrix", "torch.randn({f}, {out_features}) / {f} ** 0.5"}};
    const auto input = [&](const char* stem, const std::string& code) {
      std::string name = sketch_.declare(stem);
      sketch_.inputs_.push_back(fmt::format("{} = {}", name, fill(code, Place::inputs)));
      return name;
    };
    if (const auto found = kInputs.find(key); found != kInputs.end()) {
      return input(found->second.first, found->second.second);
    }
    if (key == "labels") {
      return input("labels",
                   axes_.size() == 2 ? "torch.randint({d}, (batch_size,))" : "torch.randint({c}, ({classless}))");
    }
    ensure(key == "filters" || kWeights.contains(key), "every brace of the vocabulary has a meaning");
    const std::string code =
        key == "filters"
            ? "torch.randn({c}, 1, " + join(std::vector<std::string>(axes_.size() - 2, "3"), ", ") + ") / 3"
            : kWeights.at(key);
    const std::string name = "self." + sketch_.declare("weight");
    sketch_.members_.push_back(fmt::format("{} = nn.Parameter({})", name, fill(code, Place::constructor)));
    return name;
  }

  Sketch& sketch_;
  Dice& dice_;
  Axes axes_;
  int64_t dim_;
  bool fits_ = true;
};

Sketch::Sketch(Axes first, OperandRange range) : axes(std::move(first)), constants_(axes.begin(), axes.end()) {
  constexpr std::array kDraws{
      "torch.randn({})",          "torch.rand({}) + 0.5", "torch.rand({}) * 0.8 + 0.1", "torch.rand({}) * 1.8 - 0.9",
      "torch.rand({}) * 3 + 1.5", "torch.randn({})",      "torch.randn({}) * 3"};
  inputs_.push_back("x = " + fmt::format(fmt::runtime(kDraws.at(static_cast<size_t>(range))), join(axes, ", ")));
}

std::string Sketch::declare(const std::string& stem) {
  std::string name = stem;
  for (int number = 2; !names_.insert(name).second; ++number) name = fmt::format("{}_{}", stem, number);
  return name;
}

bool Sketch::add(const Phrase& phrase, Dice& dice) {
  using enum Filler::Place;
  if (phrase.ranks.find(std::to_string(axes.size())) == std::string_view::npos) return false;
  if (!names_.insert(phrase.name()).second) return false;
  Filler filler(*this, dice);
  words.push_back(short_name(phrase));
  if (phrase.code.starts_with("nn.")) {
    const size_t bar = phrase.code.find('|');
    const std::string layer = "self." + declare(words.back());
    members_.push_back(layer + " = " + filler.fill(phrase.code.substr(0, bar), constructor));
    steps.push_back("x = " + layer +
                    (bar == std::string_view::npos ? "(x)" : filler.fill(phrase.code.substr(bar + 1), forward)));
  } else {
    steps.push_back("x = " + filler.fill(phrase.code, forward));
  }
  return filler.fits();
}

bool Sketch::add(const Pattern& pattern, Dice& dice) {
  using enum Filler::Place;
  if (pattern.ranks.find(std::to_string(axes.size())) == std::string_view::npos) return false;
  if (!names_.insert("pattern " + std::string(pattern.name)).second) return false;
  Filler filler(*this, dice);
  words.emplace_back(pattern.name);
  const auto append = [&](std::vector<std::string>& lines, std::string_view code, Filler::Place place) {
    for (std::string& line : lines_of(filler.fill(code, place))) lines.push_back(std::move(line));
  };
  append(members_, pattern.members, constructor);
  append(inputs_, pattern.inputs, inputs);
  append(steps, pattern.steps, forward);
  return filler.fits();
}

void Sketch::learn_shape(const std::vector<int64_t>& shape) {
  Axes learnt(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    Axes candidates = i == 0 ? Axes{"batch_size"} : Axes(axes.begin() + 1, axes.end());
    for (const std::string& name : new_axes_) {
      if (i > 0 && name.starts_with("out_")) candidates.push_back(name);
    }
    for (const std::string& name : candidates) {
      if (!name.empty() && constant_named(name)->small == shape[i]) learnt[i] = name;
    }
  }
  axes = learnt;
}

Sizes Sketch::small_sizes() const {
  Sizes sizes;
  for (const std::string& name : constants_) sizes[name] = constant_named(name)->small;
  return sizes;
}

Sizes Sketch::real_sizes(Dice& dice) const {
  Sizes sizes;
  for (const std::string& name : constants_) sizes[name] = dice.among(constant_named(name)->real);
  if (sizes.contains("height") && !dice.one_in(3)) sizes["width"] = sizes["height"];
  return sizes;
}

Task Sketch::task(const Sizes& sizes, uint64_t seed) const {
  const auto indented = [](const std::vector<std::string>& lines, std::string_view indent) {
    return join(lines, "", [&](const std::string& line) { return fmt::format("{}{}\n", indent, line); });
  };
  std::vector<std::string> settings;
  for (const std::string& name : in_order(constants_)) settings.push_back(fmt::format("{} = {}", name, sizes.at(name)));
  std::vector<std::string> members = members_;
  for (const std::string& name : in_order(attributes_)) members.push_back(fmt::format("self.{0} = {0}", name));
  std::vector<std::string> inputs = inputs_;
  if (!half_type.empty()) {
    settings.push_back("dtype = torch." + half_type);
    for (std::string& member : members) member = with_dtype(member);
    for (std::string& input : inputs) input = with_dtype(input);
  }
  const std::string arguments = join(in_order(arguments_), ", ");
  const std::string constructor =
      members.empty() ? ""
                      : fmt::format("    def __init__(self{}{}):\n        super().__init__()\n{}\n",
                                    arguments.empty() ? "" : ", ", arguments, indented(members, "        "));
  const std::string names = join(inputs, ", ", [](const std::string& line) { return line.substr(0, line.find(' ')); });
  return {{"synthesised.py",
           fmt::format("\"\"\"Synthesised by a rule of Kernelwright's, from seed {0}.\"\"\"\n\n"
                       "import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n\n{1}\n\n"
                       "class Model(nn.Module):\n{2}    def forward(self, {3}):\n{4}        return x{5}\n\n\n"
                       "def get_inputs():\n{6}    return [{3}]\n\n\ndef get_init_inputs():\n    return [{7}]\n",
                       seed, indented(settings, ""), constructor, names, indented(steps, "        "),
                       join(outputs, "", [](const std::string& name) { return ", " + name; }), indented(inputs, "    "),
                       arguments)}};
}

}  // namespace kw
