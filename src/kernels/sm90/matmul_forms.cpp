#include "kernels/sm90/matmul_forms.h"

#include <fmt/core.h>

#include "kernels/sm90/machine.h"

namespace kw::sm90 {

namespace {

constexpr int64_t kBarrierBytes = 256;
constexpr int64_t kRows = 128;
// Of half precision, fitted to an H200.
/// What L2 gives a core while all are busy, and while few are.
constexpr double kBusyBytesPerCycle = 57;
constexpr double kLoneBytesPerCycle = 100;
constexpr double kShortestStepCycles = 240;
/// A cluster is slow to start, and its shared loads save a little power.
constexpr double kClusterCycles = 1400;
constexpr double kSharedLoadShare = 0.985;

/// How the work is shared out: see matmul.cuh.
struct Sharing {
  int columns = 128;
  int cluster = 1;
  int slices = 1;
  bool alternates = false;
  bool takes_turns = false;
};

bool promotes(const MatmulShape& shape) { return shape.element == "float" || shape.element == "Float8"; }

/// A cluster lies within one group of about 16 cores, and not every group is whole.
int64_t resident_clusters(int size, int cores) {
  return size <= 2 ? cores / size
                   : std::min((size <= 4 ? cores * 10 / 11 : cores * 5 / 6) / size, cores / 16 * (16 / size));
}

class Costing {
 public:
  Costing(const MatmulShape& shape, const Sharing& how, int cores)
      : shape_(shape),
        how_(how),
        cores_(cores),
        splits_(shape.element == "float"),
        a_bytes_((splits_ ? 2 : 1) * kRows * 128),
        b_bytes_(int64_t{splits_ || shape.has_twins ? 2 : 1} * how.columns * 128),
        stages_(std::min<int64_t>((kSharedBytes - kBarrierBytes) / (a_bytes_ + b_bytes_), 8)),
        tiles_(shape.batches * parts(shape.rows, kRows * how.cluster) * parts(shape.columns, how.columns)),
        resident_(resident_clusters(how.cluster * how.slices, cores)),
        steps_(parts(parts(shape.depth, shape.element == "Float8" ? 128 : 64), how.slices)) {}

  /// Slices pay only for a few long sums, and taking every other tile only where a block has several.
  bool is_worthwhile() const {
    if (resident_ == 0) return false;
    if (how_.slices > 1) return tiles_ <= resident_ && steps_ >= 4;
    return !how_.alternates || tiles_ > resident_;
  }

  MatmulForm form() const {
    const char* method = splits_ ? "kSplit" : (promotes(shape_) ? "kPromoted" : "kPlain");
    const int cluster = how_.cluster * how_.slices;
    return {{"matmul.cuh",
             {fmt::format("static constexpr Method kMethod = Method::{};", method),
              form_number("kColumns", how_.columns), form_number("kStages", stages_),
              form_number("kLoadedRows", loaded_rows()), form_number("kCluster", how_.cluster),
              form_number("kSlices", how_.slices), form_flag("kAlternates", how_.alternates),
              form_flag("kTakesTurns", how_.takes_turns), form_flag("kTwins", shape_.has_twins),
              form_flag("kTransposedA", shape_.is_a_transposed), form_flag("kTransposedB", shape_.is_b_transposed),
              form_product("multiply", splits_ ? "Half" : shape_.element, how_.columns,
                           {splits_, shape_.is_a_transposed, shape_.is_b_transposed})},
             3 * kWarpgroup,
             stages_ * (a_bytes_ + b_bytes_) + kBarrierBytes,
             cluster},
            fmt::format("tile=128x{} {}={}{}{}", how_.columns, how_.slices > 1 ? "slices" : "cluster", cluster,
                        how_.takes_turns ? " turns" : "", how_.alternates ? " pingpong" : ""),
            (shape_.may_grow ? resident_ : std::min(tiles_, resident_)) * cluster,
            std::min(tiles_, resident_) * cluster,
            shape_.is_a_transposed ? 64 : loaded_rows(),
            (shape_.is_b_transposed ? 64 : how_.columns) / how_.cluster,
            (promotes(shape_) ? promoting_cycles() : plain_cycles()) / kHertz};
  }

 private:
  /// How full the last wave is matters less for a kernel that will meet other sizes.
  double waves() const {
    const auto whole = static_cast<double>(parts(tiles_, resident_));
    const double exact = std::max(static_cast<double>(tiles_) / static_cast<double>(resident_), 1.0);
    return shape_.may_grow && !promotes(shape_) ? (3 * whole + exact) / 4 : whole;
  }

  int loaded_rows() const {
    const bool is_short = !promotes(shape_) && !shape_.may_grow && !shape_.is_a_transposed && shape_.rows < kRows;
    return static_cast<int>(is_short ? parts(shape_.rows, 8) * 8 : kRows);
  }

  /// For one step of a tile.
  double multiplying() const {
    const double products = splits_ ? 12 : (shape_.has_twins ? 8 : 4);
    return 2 * products * std::max(how_.columns / 2.0, 16 + how_.columns / 4.0) + (splits_ ? 200 : 60);
  }

  double promoting_cycles() const {
    const int64_t loaded_bytes = a_bytes_ + b_bytes_ / how_.cluster;
    const double step = std::max(multiplying(), static_cast<double>(loaded_bytes) / kCacheBytesPerCycle);
    return waves() * (static_cast<double>(steps_) * step + 12 * how_.columns + 500);
  }

  double plain_cycles() const {
    const auto busy = static_cast<double>(std::min(tiles_, resident_) * how_.cluster * how_.slices);
    const int64_t loaded_bytes = int64_t{loaded_rows()} * 128 + b_bytes_ / how_.cluster;
    const double rate = std::min(kLoneBytesPerCycle, kBusyBytesPerCycle * cores_ / busy);
    const double step = std::max({multiplying(), static_cast<double>(loaded_bytes) / rate, kShortestStepCycles});
    const double summing = static_cast<double>(steps_) * step * (how_.cluster > 1 ? kSharedLoadShare : 1);
    // Ping-pong hides an epilogue's waits, but its arithmetic still slows the other warpgroup's products.
    const double ragged = how_.columns > 64 && how_.columns % 32 != 0 ? 8 : 0;  // its rows end inside lines of L2
    const double computing = how_.columns * (0.9 * shape_.instructions + ragged);
    const double waiting = 9.0 * how_.columns + 500;
    const double merging = how_.slices > 1 ? 2500 + how_.slices * (200 + 4 * how_.columns) : 0;
    const double tiles = how_.alternates ? waves() * (summing + computing + 3 * how_.columns) + waiting
                                         : waves() * (summing + computing + waiting + merging);
    const double working = tiles + (how_.cluster > 1 ? kClusterCycles : 0);
    const auto rows = static_cast<double>(shape_.rows);
    const auto columns = static_cast<double>(shape_.columns);
    const double elements =
        (rows + columns * (shape_.has_twins ? 2 : 1)) * static_cast<double>(shape_.depth) + rows * columns;
    const double streaming = 2 * static_cast<double>(shape_.batches) * elements / (kMemoryBytesPerCycle * cores_);
    return std::max(working, streaming) + std::min(working, streaming) / 10;
  }

  const MatmulShape& shape_;
  Sharing how_;
  int cores_;
  bool splits_;
  int64_t a_bytes_;  ///< of a stage
  int64_t b_bytes_;
  int64_t stages_;
  int64_t tiles_;  ///< each for a cluster
  int64_t resident_;
  int64_t steps_;
};

std::vector<Sharing> sharings(const MatmulShape& shape, int columns) {
  const int sums = columns * (shape.has_twins ? 2 : 1);
  std::vector<Sharing> all;
  for (const int cluster : {1, 2}) {
    if (cluster > 1 && shape.rows <= kRows) continue;
    // Taking turns helps a little where the tensor cores are the limit, and hinders where memory is.
    const bool turns_first = promotes(shape) && shape.rows > kRows;
    all.push_back({columns, cluster, 1, false, turns_first});
    if (promotes(shape)) all.push_back({columns, cluster, 1, false, !turns_first});
    if (!promotes(shape) && sums <= 192 && shape.span <= 32) all.push_back({columns, cluster, 1, true});
  }
  for (const int slices : {2, 3, 4, 5, 8}) {
    if (!promotes(shape)) all.push_back({columns, 1, slices});
  }
  return all;
}

}  // namespace

int widest_tile(const MatmulShape& shape) { return promotes(shape) || shape.has_twins ? 128 : 256; }

std::vector<MatmulForm> matmul_forms(const MatmulShape& shape, int cores) {
  const int widest = widest_tile(shape);
  const int64_t grain = std::max<int64_t>(shape.span, shape.is_b_transposed ? 64 : 16);
  const std::vector<int> widths = promotes(shape)
                                      ? std::vector{128, 112, 96, 64, 32, 16}
                                      : std::vector{256, 224, 192, 160, 144, 128, 112, 96, 80, 64, 48, 32, 16};
  std::vector<MatmulForm> forms;
  for (const int columns : widths) {
    if (columns > widest || columns % grain != 0 || (columns > grain && columns >= 2 * shape.columns)) continue;
    for (const Sharing& how : sharings(shape, columns)) {
      if (const Costing costing(shape, how, cores); costing.is_worthwhile()) forms.push_back(costing.form());
    }
  }
  return fastest_first(std::move(forms));
}

}  // namespace kw::sm90
