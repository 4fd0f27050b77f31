#include "backend/cuda/moe/experts.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "backend/cuda/gemm/blackwell/native.h"
#include "backend/cuda/gemm/four_bit/mixing.h"
#include "backend/cuda/gemm/four_bit/round_input.h"
#include "backend/cuda/gemm/small/small.h"
#include "backend/cuda/scratch.h"

namespace lockstep::cuda {
namespace {

// The streaming kernel reads an expert's weights once for each tile, so beyond one tile of rows it
// only pays while few experts get a second.
constexpr int kMostStreamingRows = 16;
constexpr int kMostPersistentRows = 64;  // The same for run_fp8_few_rows().
constexpr int kMostStreamingRowsEach = kStreamingTileRows / 2;
constexpr int64_t kMostUpcomingBytes = 16 << 20;  // What L2 keeps while other weights stream by.
// A product that gathers its rows is a tenth slower where arithmetic bounds it. That costs more
// than a gathered copy, unless the experts are narrow.
constexpr int kMostGatheredRows = 512;
constexpr int kMostGatheredCols = 512;

struct Sizes {
  int hidden;
  int top_k;
  int places;  // The most choices that can name an expert of this rank.
};

Sizes sizes_of(const Program& program, const op::Experts& op, int64_t rows) {
  const auto top_k = static_cast<int>(program[op.experts].cols);
  return {static_cast<int>(program[op.in].cols), top_k,
          static_cast<int>(rows * std::min(top_k, op.count))};
}

// Each expert's first tile takes one choice at least, and each further tile a full one.
int most_tiles(int places, int experts, int tile_rows) {
  const int touched = std::min(places, experts);
  return touched + (places - touched) / tile_rows;
}

// What one MLP, or all the routed ones, leave behind. Until it is written, `out` holds the
// quantised input.
struct MlpArrays {
  uint16_t* hidden;
  std::byte* quantised_hidden;
  uint16_t* out;
};

struct Arrays {
  Tile* tiles;
  int32_t* source_rows;
  int32_t* places;
  int32_t* claimed;
  int32_t* used_tiles;
  MlpArrays routed;
  MlpArrays shared;
};

Arrays lay_out(ScratchLayout& layout, const Program& program, const op::Experts& op, int64_t rows) {
  const Sizes sizes = sizes_of(program, op, rows);
  const auto take_mlp = [&](BufferId down, int64_t height) -> MlpArrays {
    if (!down.valid()) return {};
    return {layout.take<uint16_t>(height * program[down].cols),
            layout.take<std::byte>(std::max(quantised_bytes(program, down, height),
                                            four_bit::rounded_bytes(program[down], height))),
            layout.take<uint16_t>(height * sizes.hidden)};
  };
  layout.take<float>(kMaxPartLogits);
  return {layout.take<Tile>(most_tiles(sizes.places, op.count, kStreamingTileRows)),
          layout.take<int32_t>(sizes.places),
          layout.take<int32_t>(rows * sizes.top_k),
          layout.take<int32_t>(4),
          layout.take<int32_t>(1),
          take_mlp(op.routed.down, sizes.places),
          take_mlp(op.shared.down, rows)};
}

struct MlpProducts {
  Product gate_up;
  Product down;
};

MlpProducts products_of(const Context& context, BufferId in, const op::MlpWeights& weights,
                        const MlpArrays& arrays) {
  if (!weights.down.valid()) return {};
  Product gate_up = product_of(context, context.data<void>(in), weights.gate_up, arrays.hidden,
                               context.cols(weights.down), arrays.out);
  gate_up.limit = weights.limit;
  return {gate_up, product_of(context, arrays.hidden, weights.down, arrays.out, context.cols(in),
                              arrays.quantised_hidden)};
}

// Among how many experts, those of other ranks included, a token chooses.
int64_t all_experts(const Context& context, const op::Experts& op) {
  const Program& program = context.program;
  const auto earlier = std::span(program.ops).first(context.stamp.op) | std::views::reverse;
  const auto route = std::ranges::find_if(
      earlier, [](const Op& other) { return std::holds_alternative<op::Route>(other.body); });
  return route == earlier.end() ? op.count
                                : program[std::get<op::Route>(route->body).weight].capacity;
}

// The rows that an expert gets on average. Those of a prompt may have come through a counted
// exchange, and then each has a choice for this rank.
int usual_rows(const Context& context, const op::Experts& op) {
  const int rows = context.rows(op.in);
  const int64_t by_chance = ceil_div(rows * context.cols(op.experts), all_experts(context, op));
  const bool decodes = context.batch.shape_class == ShapeClass::kDecode;
  return static_cast<int>(std::max(by_chance, decodes ? 0 : ceil_div(rows, op.count)));
}

// Both products use the same tiles.
int choose_tile_rows(const Context& context, const op::Experts& op, const MlpProducts& routed,
                     int places) {
  const Product& gate_up = routed.gate_up;
  if (gate_up.format != routed.down.format) return kStreamingTileRows;
  const int tall = tall_tile_rows(context, gate_up.format);
  if (context.program.deterministic) return tall;
  const int rows = context.rows(op.in);
  const int usual = usual_rows(context, op);
  if (takes_native_fp4(context, gate_up, usual) && takes_native_fp4(context, routed.down, usual))
    return kNativeFp4TileRows;
  if (is_four_bit(gate_up.format)) {
    const int64_t weights = int64_t{places} * 2 * gate_up.n * gate_up.k;
    if (weights <= few_weights(context) * 5 / 4) return kStreamingTileRows;
    return four_bit_tile_rows(
        context, std::min(rows, std::max(usual * 3 / 2, kFourBitRowUnit)));  // Few should need two.
  }
  const bool persistent = gate_up.format == Format::kFp8 && context.generation == kHopper &&
                          gate_up.k % kScaleCols == 0 && gate_up.n % kScaleCols == 0;
  const bool few = rows <= kStreamingTileRows ||
                   (rows <= (persistent ? kMostPersistentRows : kMostStreamingRows) &&
                    usual <= kMostStreamingRowsEach);
  return few ? kStreamingTileRows : tall;
}

bool is_fp8(const GroupedGemm& gemm) {
  return gemm.format() == Format::kFp8 &&
         (gemm.dense_rows == 0 || gemm.dense.format == Format::kFp8);
}

bool share_a_launch(const Product& dense, const Product& routed, int tile_rows) {
  if (tile_rows == kNativeFp4TileRows || dense.format != routed.format) return false;
  return !is_four_bit(dense.format) ||
         (dense.k == routed.k && dense.groups.run_shift == routed.groups.run_shift);
}

}  // namespace

int64_t ExpertsRun::scratch_bytes(const Program& program, const op::Experts& op) {
  ScratchLayout layout;
  lay_out(layout, program, op, std::min<int64_t>(program[op.in].capacity, op.round_rows));
  return layout.bytes();
}

ExpertsRun::ExpertsRun(const Context& context, const op::Experts& op, int32_t* touched) {
  const int rows = context.rows(op.in);
  const Sizes sizes = sizes_of(context.program, op, rows);
  ScratchLayout layout(context.scratch);
  const Arrays arrays = lay_out(layout, context.program, op, rows);
  const MlpProducts routed = products_of(context, op.in, op.routed, arrays.routed);
  const MlpProducts shared = products_of(context, op.in, op.shared, arrays.shared);
  const int tile_rows = choose_tile_rows(context, op, routed, sizes.places);

  grouping_ = {.choices = context.data<int32_t>(op.experts),
               .rows = rows,
               .top_k = sizes.top_k,
               .first_expert = op.first_expert,
               .experts = op.count,
               .tile_rows = tile_rows,
               .tile_unit = tile_row_unit(context, routed.down.format),
               .max_tiles = most_tiles(sizes.places, op.count, tile_rows),
               .tiles = arrays.tiles,
               .used_tiles = arrays.used_tiles,
               .source_rows = arrays.source_rows,
               .places = arrays.places,
               .claimed = arrays.claimed,
               .touched = touched};
  down_ = {.dense = shared.down,
           .dense_rows = op.shared.down.valid() ? rows : 0,
           .routed = routed.down,
           .experts = op.count,
           .tiles = arrays.tiles,
           .max_tiles = grouping_.max_tiles,
           .used_tiles = arrays.used_tiles,
           .claimed = arrays.claimed + 2,
           .places = arrays.places,
           .tokens = rows,
           .top_k = sizes.top_k,
           .max_places = sizes.places,
           .mean_rows = static_cast<int>(int64_t{rows} * sizes.top_k / all_experts(context, op))};
  gate_up_ = down_;
  gate_up_.epilogue = Epilogue::kGated;
  gate_up_.dense = shared.gate_up;
  gate_up_.routed = routed.gate_up;
  if (rows > kMostGatheredRows && routed.gate_up.n > kMostGatheredCols)
    gate_up_.routed.rounded = nullptr;
  gate_up_.source_rows = arrays.source_rows;
  gate_up_.claimed = arrays.claimed;
  if (op.shared.down.valid()) {
    gate_up_.upcoming = shared.down.weights;
    gate_up_.upcoming_bytes = std::min(kMostUpcomingBytes, context.program[op.shared.down].bytes());
  }
  rounds_beside_grouping_ = four_bit::rounds_beside_grouping(context, gate_up_, tile_rows);
  const bool wider = shared.down.format == Format::kBf16 || is_regular_fp8(shared.down.format);
  mixes_ = streams() && four_bit::can_mix(context, down_) &&
           (!is_separate(down_) || (wider && is_separate(gate_up_)));
  mixture_ = {.out = op.out,
              .shared = arrays.shared.out,
              .routed = arrays.routed.out,
              .places = arrays.places,
              .weights = context.data<float>(op.weights),
              .top_k = sizes.top_k,
              .only_chosen_rows = op.only_chosen_rows && !op.shared.down.valid()};
}

bool ExpertsRun::is_separate(const GroupedGemm& gemm) const {
  return gemm.dense_rows > 0 && !share_a_launch(gemm.dense, gemm.routed, grouping_.tile_rows);
}

bool ExpertsRun::multiply_logits(const Context& context, const GroupedGemm& logits) {
  if (gate_up_.dense_rows == 0 || gate_up_.dense.in != logits.dense.in) return false;
  if (is_separate(gate_up_)) {
    const std::array both = {gate_up_.dense_part(), logits};
    if (!small::suits(context, both)) return false;
    small::run(context, both);
    gate_up_.dense_rows = 0;
    down_beside_ = !mixes_ && small::has_kernel(down_.dense_part());
    return true;
  }
  if (!streams() || !is_four_bit(gate_up_.format()) || !small::suits(context, {&logits, 1}))
    return false;
  small::run(context.with(Overlap::kHoldsNext), {&logits, 1});
  gate_up_.dense_input_ready = true;
  return true;
}

Overlap ExpertsRun::grouping_overlap() const {
  const bool holds = rounds_beside_grouping_ || (down_beside_ && !streams());
  return holds ? Overlap::kHoldsNext : Overlap::kUsual;
}

void ExpertsRun::multiply(const Context& context, DenseGemm& dense) const {
  GroupedGemm down = down_;
  const auto run_down_beside = [&] {
    const GroupedGemm shared = down_.dense_part();
    small::run(context.with(Overlap::kBeside), {&shared, 1});
    down.dense_rows = 0;
  };
  // A persistent product would leave it no room, so there it runs beside the grouping instead.
  if (down_beside_ && !streams()) run_down_beside();
  if (context.generation == kHopper && grouping_.tile_rows == kHopperFp8TileRows &&
      is_fp8(gate_up_) && is_fp8(down)) {
    return run_hopper_fp8_mlp(context, gate_up_, down);
  }
  run_grouped(context, without_separate(context, dense, gate_up_), grouping_.tile_rows);
  if (mixes_) return four_bit::multiply_and_mix(context, down, mixture_);
  if (down_beside_ && streams()) run_down_beside();
  run_grouped(context, without_separate(context, dense, down), grouping_.tile_rows);
}

GroupedGemm ExpertsRun::without_separate(const Context& context, DenseGemm& dense,
                                         GroupedGemm gemm) const {
  if (is_separate(gemm)) {
    dense.run(context, gemm.dense, std::exchange(gemm.dense_rows, 0), gemm.epilogue);
    gemm.follows_gated = true;
  }
  return gemm;
}

}  // namespace lockstep::cuda
