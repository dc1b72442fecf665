#include "compiler/ir/sizes.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/words.h"
#include "compiler/ir/index.h"

namespace kw {

namespace {

using Symbol = SizeScope::Symbol;

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return true;
}

/// Each symbol as often as it divides `number`.
std::vector<const Symbol*> symbols_in(int64_t number) {
  std::vector<const Symbol*> found;
  if (SizeScope::current() == nullptr || number == 0) return found;
  for (const Symbol& symbol : SizeScope::current()->symbols()) {
    for (; number % symbol.stand_in == 0; number /= symbol.stand_in) found.push_back(&symbol);
  }
  return found;
}

bool has_word(std::string_view text, std::string_view word) {
  const auto is_letter = [&](size_t at) { return at < text.size() && is_in_word(text[at]); };
  for (size_t at = text.find(word); at != std::string_view::npos; at = text.find(word, at + 1)) {
    if (!is_letter(at - 1) && !is_letter(at + word.size())) return true;
  }
  return false;
}

}  // namespace

SizeScope::SizeScope(const std::vector<RunTimeSize>& sizes, std::set<int64_t> fixed, int64_t least)
    : outer_(std::exchange(current_, this)), fixed_(std::move(fixed)), next_(least), size_count_(sizes.size()) {
  // At one, an axis would vanish from the cost models.
  for (const RunTimeSize& size : sizes) stand_in_for(size.name, std::max<int64_t>(size.example, 2));
}

SizeScope::~SizeScope() { current_ = outer_; }

int64_t SizeScope::stand_in_for(const std::string& text, int64_t typical) {
  for (const Symbol& symbol : symbols_) {
    if (symbol.text == text) return symbol.stand_in;
  }
  const auto is_multiple = [&](int64_t number) { return number != 0 && number % next_ == 0; };
  while (!is_prime(next_) || std::any_of(fixed_.begin(), fixed_.end(), is_multiple)) ++next_;
  symbols_.push_back({next_, text, typical});
  return next_++;
}

int64_t run_time_part(int64_t number) {
  if (SizeScope::current() == nullptr || number == 0) return 1;
  int64_t part = 1;
  for (const Symbol* symbol : symbols_in(number)) part *= symbol->stand_in;
  for (; number % kUnbounded == 0; number /= kUnbounded) part *= kUnbounded;
  return part;
}

int64_t typical(int64_t number) {
  for (const Symbol* symbol : symbols_in(number)) number = number / symbol->stand_in * symbol->typical;
  return number;
}

int64_t tiles_in(int64_t extent, int64_t tile) {
  if (extent % tile == 0 || (!is_run_time(extent) && !is_run_time(tile))) return ceil_div(extent, tile);
  const std::string rounding = is_run_time(tile) ? spelled(tile) + " - 1" : std::to_string(tile - 1);
  const std::string text = fmt::format("(({} + {}) // {})", spelled(extent), rounding, spelled_whole(tile));
  return SizeScope::current()->stand_in_for(text, ceil_div(typical(extent), typical(tile)));
}

std::string spelled(int64_t number) {
  if (!is_run_time(number)) return std::to_string(number);
  ensure(number % kUnbounded != 0, "an unbounded extent is never written");
  std::vector<std::string> factors;
  for (const Symbol* symbol : symbols_in(number)) factors.push_back(symbol->text);
  std::sort(factors.begin(), factors.end());
  const std::string sizes = join(factors, " * ");
  return fixed_part(number) == 1 ? sizes : fmt::format("{} * {}", sizes, fixed_part(number));
}

std::string spelled_whole(int64_t number) {
  const size_t factors = symbols_in(number).size() + (fixed_part(number) == 1 ? 0 : 1);
  return factors > 1 ? "(" + spelled(number) + ")" : spelled(number);
}

std::vector<std::string> sizes_in(std::string_view text) {
  std::vector<std::string> names;
  const SizeScope* scope = SizeScope::current();
  for (size_t i = 0; scope != nullptr && i < scope->size_count(); ++i) {
    if (has_word(text, scope->symbols()[i].text)) names.push_back(scope->symbols()[i].text);
  }
  return names;
}

}  // namespace kw
