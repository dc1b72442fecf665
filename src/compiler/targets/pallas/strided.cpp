#include "compiler/targets/pallas/strided.h"

#include <algorithm>

namespace kw {

namespace {

/// Adds the variables of one coordinate, if they count through evenly spaced positions inside `extent`.
bool add_cut(Strided& access, const Index& at, int64_t extent) {
  std::vector<Index::Term> terms = at.terms();
  std::sort(terms.begin(), terms.end(), [](const auto& a, const auto& b) { return fixed(a.factor) > fixed(b.factor); });
  Strided::Cut cut{at.constant()};
  for (const Index::Term& term : terms) {
    const bool is_new = std::count(access.variables.begin(), access.variables.end(), term.variable) == 0;
    if (term.dividend || fixed(term.factor) < 0 || !is_new ||
        (cut.count > 1 && cut.step != fixed(term.factor) * fixed(term.size)))
      return false;
    cut.count *= fixed(term.size);
    cut.step = fixed(term.factor);
    access.variables.push_back(term.variable);
    access.extents.push_back(fixed(term.size));
  }
  access.cuts.push_back(cut);
  return Bound{at, extent}.always_holds();
}

}  // namespace

std::optional<Strided> as_strided(const Coordinates& at, const FixedShape& shape) {
  Strided whole;
  if (add_cut(whole, flatten(at, extents_of(shape)), element_count(shape)) &&
      whole.cuts[0].count == element_count(shape)) {
    whole.cuts.clear();
    return whole;
  }
  Strided part;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!add_cut(part, at[axis], shape[axis])) return std::nullopt;
  }
  return part;
}

}  // namespace kw
