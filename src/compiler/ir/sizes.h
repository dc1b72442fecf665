#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace kw {

/// A size that is known only when the emitted file runs. It is at least one.
struct RunTimeSize {
  std::string name;        ///< a Python identifier
  std::string expression;  ///< Python that yields it inside `forward`, from the inputs or from earlier sizes
  int64_t example = 1;
};

/// While one exists, this thread's extents may hold run-time sizes.
///
/// Each size is stood in for by a prime that divides no fixed number of the graph. A product of sizes and constants is
/// then an ordinary int64_t, whose multiples, exact quotients and equalities are those of the real thing, and which can
/// be spelled again by factoring it. Sums and comparisons of stand-ins mean nothing: those go through Index.
class SizeScope {
 public:
  /// Takes the primes from `least` upwards that divide none of `fixed`.
  SizeScope(const std::vector<RunTimeSize>& sizes, std::set<int64_t> fixed, int64_t least);
  ~SizeScope();
  SizeScope(const SizeScope&) = delete;
  SizeScope& operator=(const SizeScope&) = delete;

  /// The innermost one, or null.
  static SizeScope* current() { return current_; }

  /// A size, or a count of tiles that follows from one.
  struct Symbol {
    int64_t stand_in = 0;
    std::string text;
    int64_t typical = 1;
  };

  /// The given sizes first.
  const std::vector<Symbol>& symbols() const { return symbols_; }
  size_t size_count() const { return size_count_; }
  const std::set<int64_t>& fixed() const { return fixed_; }
  /// The stand-in of the symbol with this text, which is added if it is new.
  int64_t stand_in_for(const std::string& text, int64_t typical);

 private:
  static inline thread_local SizeScope* current_ = nullptr;
  SizeScope* outer_;
  std::set<int64_t> fixed_;
  int64_t next_;
  size_t size_count_;
  std::vector<Symbol> symbols_;
};

/// Under a SizeScope, the extent of a variable whose range is no product of sizes. It is prime.
inline constexpr int64_t kUnbounded = 1'000'003;

/// The product of the stand-ins in `number`: 1 if it is fixed.
int64_t run_time_part(int64_t number);
inline bool is_run_time(int64_t number) { return run_time_part(number) != 1; }
/// Its value where every size is one.
inline int64_t fixed_part(int64_t number) { return number / run_time_part(number); }
/// About its value at the example's sizes, for cost models.
int64_t typical(int64_t number);

/// The tiles that it takes to cover `extent`.
int64_t tiles_in(int64_t extent, int64_t tile);

/// As Python: "128", "batch * 128".
std::string spelled(int64_t number);
/// In parentheses if it is a product.
std::string spelled_whole(int64_t number);
/// The names of the sizes that occur in `text`, in their order.
std::vector<std::string> sizes_in(std::string_view text);

}  // namespace kw
