#include "compiler/targets/pallas/sources.h"

#include <algorithm>

namespace kw {

Sources::Sources(const tile::Program& of) : program(of), statements_(of.values.size()) { survey(of.body); }

void Sources::survey(const std::vector<tile::Statement>& body) {
  for (const tile::Statement& statement : body) {
    statements.push_back(&statement);
    if (statement.result >= 0) statements_[statement.result] = &statement;
    if (const auto* loop = statement.as<tile::Loop>()) survey(loop->body);
    if (statement.as<tile::Load>() != nullptr || statement.as<tile::Store>() != nullptr) accesses.push_back(&statement);
  }
}

Index Sources::expanded(const Index& index, bool divisions) const {
  return index.substitute([&](int value, Extent extent) {
    const auto* affine = as<tile::Affine>(value);
    const bool expands =
        affine != nullptr && (divisions || affine->index.is_constant() || !affine->index.terms()[0].dividend);
    return expands ? expanded(affine->index, divisions) : Index::variable(value, extent);
  });
}

std::vector<tile::Value> Sources::conditions(tile::Value mask) const {
  const auto* apply = as<tile::Apply>(mask);
  if (apply == nullptr || apply->op != Op::And) return {mask};
  std::vector<tile::Value> all = conditions(of(mask)->operands[0]);
  for (const tile::Value condition : conditions(of(mask)->operands[1])) all.push_back(condition);
  return all;
}

std::set<size_t> Sources::stored_buffers() const {
  std::set<size_t> found;
  for (const tile::Statement* access : accesses) {
    if (access->as<tile::Store>() != nullptr) found.insert(buffer_of(*access));
  }
  return found;
}

int buffer_of(const tile::Statement& access) {
  const auto* load = access.as<tile::Load>();
  return load != nullptr ? load->buffer : access.as<tile::Store>()->buffer;
}

const Index& offset_of(const tile::Statement& access) {
  const auto* load = access.as<tile::Load>();
  return load != nullptr ? load->offset : access.as<tile::Store>()->offset;
}

std::optional<tile::Value> mask_of(const tile::Statement& access) {
  const size_t position = access.as<tile::Store>() != nullptr ? 1 : 0;
  return position < access.operands.size() ? std::optional(access.operands[position]) : std::nullopt;
}

FixedShape access_shape(const tile::Program& program, const tile::Statement& access) {
  FixedShape joint;
  for (const tile::Value value : reads(access)) {
    const FixedShape& shape = program.values[value].shape;
    joint.resize(std::max(joint.size(), shape.size()), 1);
    for (size_t axis = 0; axis < shape.size(); ++axis) joint[axis] = std::max(joint[axis], shape[axis]);
  }
  return joint;
}

int long_axis(const FixedShape& shape) {
  return static_cast<int>(std::max_element(shape.begin(), shape.end()) - shape.begin());
}

}  // namespace kw
