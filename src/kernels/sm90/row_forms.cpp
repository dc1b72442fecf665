#include "kernels/sm90/row_forms.h"

#include <fmt/core.h>

#include <bit>

#include "kernels/sm90/machine.h"

namespace kw::sm90 {

std::vector<RowForm> row_forms(const std::string& reduction, int64_t rows, int64_t columns, int lanes, int cores,
                               bool may_grow) {
  std::vector<RowForm> forms;
  const auto add = [&](int most_packs, int most_threads, int64_t rounds) {
    const int64_t packs_in_row = columns / lanes;
    const auto wanted = static_cast<int64_t>(std::bit_ceil<uint64_t>(parts(packs_in_row, most_packs)));
    const auto cluster = static_cast<int>(std::clamp<int64_t>(wanted / most_threads, 1, 8));
    const int64_t at_least = std::min<int64_t>(static_cast<int64_t>(std::bit_ceil<uint64_t>(packs_in_row)), 8);
    const auto row_threads = static_cast<int>(std::clamp<int64_t>(wanted / cluster, at_least, 512));
    const int64_t packs = parts(packs_in_row, int64_t{row_threads} * cluster);
    const int threads = row_threads > 32 ? row_threads : 128;
    const int per_core = 1024 / threads;
    const int64_t most_clusters = parts(rounds * cores * per_core, cluster);
    const int64_t clusters = std::min(parts(rows, threads / row_threads), most_clusters);
    RowForm form{{"rows.cuh",
                  {"static constexpr Reduction kReduction = Reduction::" + reduction + ";",
                   form_number("kLanes", lanes), form_number("kPacks", std::min<int64_t>(packs, most_packs)),
                   form_number("kRowThreads", row_threads), form_number("kThreads", threads),
                   form_number("kCluster", cluster), form_flag("kStreams", may_grow || packs > most_packs)},
                  threads,
                  row_threads > 32 ? threads * cluster + 16 : 0,
                  cluster,
                  per_core},
                 fmt::format("threads={}x{} packs={} blocks={}", cluster, row_threads, packs, clusters * cluster),
                 clusters * cluster,
                 threads / row_threads,
                 most_clusters * cluster};
    if (std::none_of(forms.begin(), forms.end(), [&](const RowForm& it) { return it.name == form.name; }))
      forms.push_back(std::move(form));
  };
  // A cluster is slow to start, so it takes several rows. A lone block is fastest with one.
  const int64_t length = columns / lanes;
  if (length <= 2048) add(2, 512, length <= 1024 ? 1024 : 16);
  add(4, length <= 2048 ? 512 : 256, length <= 2048 ? 1024 : 16);
  add(4, 512, 16);
  return forms;
}

}  // namespace kw::sm90
