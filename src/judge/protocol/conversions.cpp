// The parts of the protocol whose JSON does not have the shape of their structs.
#include "judge/protocol/candidate.h"
#include "judge/protocol/reference.h"

namespace kw {
namespace {

using nlohmann::json;

ElementSet region_from(const json& found) {
  ElementSet region{found.at("count"), found.at("first")};
  for (const json& axis : found.at("axes"))
    region.axes.push_back({axis.at("extent"), axis.at("first"), axis.at("last")});
  return region;
}

bool is_returned(const json& found) { return found.at("role") == "output"; }

}  // namespace

void from_json(const json& found, Measurement& output) {
  const json& difference = found.at("difference");
  output = {found.at("name"),
            found.at("elements"),
            found.at("epsilon"),
            found.at("scale"),
            found.at("candidate"),
            found.at("reference"),
            {difference.at("size"), difference.at("outside"), difference.at("unlike_nonfinite")},
            found.at("stray")};
  output.is_returned = is_returned(found);
  if (found.contains("change")) output.update = {found["change"], found.at("is_untouched"), found.at("is_activation")};
}

void from_json(const json& found, WrongPattern& pattern) {
  const auto fit = [&](const char* key) {
    return WrongPattern::Fit{found.at(key).at("value"), found.at(key).at("leftover")};
  };
  pattern = {region_from(found.at("wrong")),
             region_from(found.at("poisoned")),
             region_from(found.at("zero")),
             found.at("nonfinite"),
             {},
             found.at("transposed"),
             found.at("permuted"),
             found.at("gap"),
             fit("factor"),
             fit("offset")};
  for (const json& example : found.at("examples"))
    pattern.examples.push_back({example.at("index"), example.at("got"), example.at("wanted")});
}

void from_json(const json& found, Mistake& mistake) {
  mistake = {found.at("kind"),
             found.at("leftover"),
             found.value("operands", std::vector<std::string>{}),
             found.value("operator", ""),
             found.value("source", ""),
             found.value("numbers", std::vector<double>{})};
}

void from_json(const json& found, Landmark& landmark) {
  landmark = {found.at("line"), found.at("kernel").get<std::string>().substr(0, 200)};
}

void protocol::from_json(const json& found, Layout& layout) {
  layout.whole = found;
  layout.changes_inputs = !found.at("changed").empty();
  found.at("updated").get_to(layout.updated_state);
}

void protocol::to_json(json& out, const Layout& layout) { out = layout.whole; }

void protocol::from_json(const json& found, Expected& expected) {
  expected = {found.get<TensorForm>(), is_returned(found), found.at("nonfinite")};
}

void protocol::to_json(json& out, Side side) {
  out = side == Side::candidate ? "candidate" : side == Side::reference ? "reference" : "peer";
}

void protocol::to_json(json& out, Answer answer) {
  out = answer == Answer::trial ? "trial" : answer == Answer::timed ? "timed" : "constant";
}

}  // namespace kw
