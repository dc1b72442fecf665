#include "kernels/sm90/recurrence_forms.h"

#include <fmt/core.h>

#include "kernels/sm90/machine.h"

namespace kw::sm90 {

std::vector<RecurrenceForm> recurrence_forms(const RecurrenceShape& shape, int cores) {
  constexpr double kExchangeCycles = 700;
  const int64_t packs = parts(shape.units, 32);
  const int64_t weights = shape.gates * packs * 4;
  std::vector<RecurrenceForm> forms;
  for (const int cluster : {2, 4, 8}) {
    const int64_t warps = parts(shape.units, int64_t{4} * cluster);
    // A cluster must lie within one group of cores, and not every group has room for two of the largest.
    const int64_t at_once = std::max(cores / cluster * 7 / 8, 1);
    for (const int64_t rows : {1, 2, 4}) {
      const int64_t registers = weights + rows * (shape.gates + 6) + 48;
      if (warps > 32 || registers > std::min<int64_t>(512 / parts(warps, 4) / 8 * 8, 255) || rows >= 2 * shape.batch)
        continue;
      const int64_t clusters = shape.directions * parts(shape.batch, rows);
      const auto row_cycles = static_cast<double>(parts(warps, 4) * (weights + packs + 16 * shape.gates + 50));
      const double cycles = std::max(row_cycles + kExchangeCycles, static_cast<double>(rows) * (row_cycles + 200));
      forms.push_back({{"recurrence.cuh",
                        {"static constexpr Cell kCell = Cell::" + shape.cell + ";", form_number("kUnits", shape.units),
                         form_number("kDirections", shape.directions), form_number("kRows", rows),
                         form_number("kCluster", cluster), form_number("kWarps", warps)},
                        static_cast<int>(32 * warps),
                        32 * rows * std::max(cluster * warps, 8 * packs) + 16 * rows,
                        cluster},
                       fmt::format("rows={} cluster={}", rows, cluster),
                       rows,
                       static_cast<double>(parts(clusters, at_once) * shape.steps) * cycles / kHertz});
    }
  }
  return fastest_first(std::move(forms));
}

}  // namespace kw::sm90
