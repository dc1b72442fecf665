#pragma once

#include "compiler/ir/tile.h"
#include "compiler/targets/pallas/pallas_ops.h"

namespace kw {

/// Prints a tile program as a kernel's body: what Pallas's two back ends for a GPU have in common.
class KernelPrinter {
 public:
  /// Buffer i of the program is `refs[i]`. `identifiers` has the refs' names already.
  KernelPrinter(const tile::Program& program, const std::vector<std::string>& refs, Identifiers identifiers,
                const PallasDialect& dialect);
  KernelPrinter(const KernelPrinter&) = delete;
  KernelPrinter& operator=(const KernelPrinter&) = delete;
  virtual ~KernelPrinter() = default;

  std::string write();

 protected:
  struct Known {
    Expression text;
    std::optional<Scalar> literal;
    int uses = 0;
    int deepest_use = 0;  ///< in loops
  };

  /// The values that a statement is printed from. One that nothing needs is not printed.
  virtual std::vector<tile::Value> needs(const tile::Statement& statement) const = 0;
  /// A value in an operation whose result has the shape `among`.
  virtual Expression operand(tile::Value value, const FixedShape& among) = 0;
  /// Any result but a load's, an index's, an elementwise operation's or a scalar constant.
  virtual Expression expression(const tile::Statement& statement) = 0;
  virtual void write_load(const tile::Statement& statement, const tile::Load& load, const std::string& indent) = 0;
  virtual void write_store(const tile::Statement& statement, const tile::Store& store, const std::string& indent) = 0;
  virtual void write_loop(const tile::Statement& statement, const tile::Loop& loop, const std::string& indent);

  static std::vector<tile::Value> with_variables(std::vector<tile::Value> values, const Coordinates& indices);
  const tile::ValueInfo& info(tile::Value value) const { return program_.values[value]; }
  const Expression& text(tile::Value value) const { return values_[value].text; }
  virtual Expression index_text(const Index& index, const FixedShape& among);
  /// Gives the value a name.
  std::string define(tile::Value value);
  std::string define_carried(const tile::Loop& loop);
  void write(const std::vector<tile::Statement>& body, const std::string& indent);
  /// Writes a loop's body as a function of `given` and of what it carries. Returns what it carries at first.
  std::string write_body(const tile::Loop& loop, const std::string& function, const std::string& given,
                         const std::string& indent);

  const tile::Program& program_;
  const std::vector<std::string>& refs_;
  Identifiers identifiers_;
  const PallasDialect& dialect_;
  std::vector<Known> values_;
  std::string code_;

 private:
  void count_uses(const std::vector<tile::Statement>& body, int depth);
  Expression arithmetic(const tile::Statement& statement);
  std::string carried_text(const tile::Loop& loop, tile::Value tile::Carried::*role) const;

  std::set<tile::Value> counters_;  ///< of loops, and the indices that are made of those alone
};

}  // namespace kw
