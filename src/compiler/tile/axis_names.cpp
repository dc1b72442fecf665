#include "compiler/tile/axis_names.h"

#include <algorithm>

#include "compiler/space/sides.h"

namespace kw {

namespace {

std::string name_of_position(size_t position, size_t rank, bool is_image, bool has_channels_last) {
  if (is_image && has_channels_last && position > 0) position = position == rank - 1 ? 1 : position + 1;
  const size_t from_last = rank - 1 - position;
  if (!is_image) return from_last == 0 ? "col" : (from_last == 1 ? "row" : "batch");
  if (position < 2) return position == 0 ? "n" : "c";
  return from_last == 0 ? "w" : (from_last == 1 ? "h" : "d");
}

/// Whether a window slides along the second axis, or there are values for each position of the last alone.
bool ends_in_channels(const Space& space, const Coordinates& at) {
  if (at.size() < 3 || at.back().is_constant()) return false;
  const auto slides = [&](const Index& index) {
    const std::vector<int> axes = index.variables();
    return axes.size() > 1 && space.axes[axes.front()].reducers != space.axes[axes.back()].reducers;
  };
  return (slides(at[1]) && !slides(at.back())) ||
         std::any_of(space.instances.begin(), space.instances.end(),
                     [&](const Instance& it) { return it.uses == at.back().variables(); });
}

}  // namespace

std::vector<std::string> axis_names(const Graph& graph, const Space& space) {
  // The contraction's result gives the names, or else the input or output that the most axes run over.
  const Coordinates* at = &space.root_at;
  for (const Instance& instance : space.instances) {
    if (instance.is_load && variables_of(instance.at).size() > variables_of(*at).size()) at = &instance.at;
  }
  bool is_image = at->size() >= 4;
  bool is_last = ends_in_channels(space, *at);
  std::vector<std::string> names(space.axes.size(), "k");
  for (const int id : computed<Contract>(graph, space)) {
    at = &space[id].at;
    is_image = is_windowed(graph[space[id].node].as<Contract>()->lhs, at->size());
    is_last = is_image && is_convolution(graph[space[id].node], static_cast<int>(at->size()) - 1);
    const std::vector<int>& summed = space[id].own_axes;
    for (size_t i = 0; i + 1 < summed.size(); ++i) names[summed[i]] = "tap";
  }
  for (size_t position = 0; position < at->size(); ++position) {
    std::vector<Index::Term> terms = (*at)[position].terms();
    std::stable_sort(terms.begin(), terms.end(),
                     [](const auto& a, const auto& b) { return typical(a.factor) > typical(b.factor); });
    std::string name = name_of_position(position, at->size(), is_image, is_last);
    for (const Index::Term& term : terms) {
      if (term.variable < 0) continue;
      names[term.variable] = name;
      name = "d" + name_of_position(position, at->size(), is_image, is_last);
    }
  }
  return names;
}

}  // namespace kw
