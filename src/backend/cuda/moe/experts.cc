#include "backend/cuda/moe/experts.h"

#include <algorithm>

#include "backend/cuda/scratch.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostStreamingRows = 16;
constexpr int64_t kMostUpcomingBytes = 16 << 20;  // What L2 keeps while other weights stream by.

struct Sizes {
  int hidden;
  int width;
  int shared_width;
  int top_k;
  int places;  // The most choices that can name an expert of this rank.
};

Sizes sizes_of(const Program& program, const op::Experts& op, int64_t rows) {
  const auto cols = [&](BufferId id) {
    return id.valid() ? static_cast<int>(program[id].cols) : 0;
  };
  const int top_k = cols(op.experts);
  return {cols(op.in), cols(op.routed.down), cols(op.shared.down), top_k,
          static_cast<int>(rows * std::min(top_k, op.count))};
}

// Each expert's first tile takes one choice at least, and each further tile a full one.
int most_tiles(int places, int experts, int tile_rows) {
  const int touched = std::min(places, experts);
  return touched + (places - touched) / tile_rows;
}

struct Arrays {
  Tile* tiles;
  int32_t* source_rows;
  int32_t* places;
  int32_t* claimed;
  uint16_t* routed_hidden;
  uint16_t* routed_out;
  uint16_t* shared_hidden;
  uint16_t* shared_out;
};

Arrays lay_out(ScratchLayout& layout, const Sizes& sizes, int experts, int64_t rows) {
  const int64_t places = sizes.places;
  layout.take<float>(kMaxFusedRouteRows * kMaxExperts);
  return {layout.take<Tile>(most_tiles(sizes.places, experts, kStreamingTileRows)),
          layout.take<int32_t>(places),
          layout.take<int32_t>(rows * sizes.top_k),
          layout.take<int32_t>(2),
          layout.take<uint16_t>(places * sizes.width),
          layout.take<uint16_t>(places * sizes.hidden),
          layout.take<uint16_t>(rows * sizes.shared_width),
          layout.take<uint16_t>(sizes.shared_width > 0 ? rows * sizes.hidden : 0)};
}

}  // namespace

int64_t ExpertsRun::scratch_bytes(const Program& program, const op::Experts& op) {
  const int64_t rows = program[op.in].capacity;
  ScratchLayout layout;
  lay_out(layout, sizes_of(program, op, rows), op.count, rows);
  return layout.bytes();
}

ExpertsRun::ExpertsRun(const Context& context, const op::Experts& op, int32_t* touched) {
  const int rows = context.rows(op.in);
  const Sizes sizes = sizes_of(context.program, op, rows);
  ScratchLayout layout(context.scratch);
  const Arrays arrays = lay_out(layout, sizes, op.count, rows);
  const bool streaming = rows <= kMostStreamingRows || context.generation != kHopper;
  const int tile_rows = streaming ? kStreamingTileRows : kHopperTileRows;
  const bool shared = sizes.shared_width > 0;
  const auto address = [&](BufferId id) { return context.data<const void>(id); };

  grouping_ = {.choices = context.data<int32_t>(op.experts),
               .rows = rows,
               .top_k = sizes.top_k,
               .first_expert = op.first_expert,
               .experts = op.count,
               .tile_rows = tile_rows,
               .max_tiles = most_tiles(sizes.places, op.count, tile_rows),
               .tiles = arrays.tiles,
               .source_rows = arrays.source_rows,
               .places = arrays.places,
               .claimed = arrays.claimed,
               .touched = touched};
  gate_up_ = {.epilogue = Epilogue::kGated,
              .dense = {address(op.in), address(op.shared.gate_up), arrays.shared_hidden,
                        sizes.shared_width, sizes.hidden},
              .dense_rows = shared ? rows : 0,
              .routed = {address(op.in), address(op.routed.gate_up), arrays.routed_hidden,
                         sizes.width, sizes.hidden},
              .experts = op.count,
              .tiles = arrays.tiles,
              .max_tiles = grouping_.max_tiles,
              .source_rows = arrays.source_rows,
              .claimed = arrays.claimed,
              .upcoming = address(op.shared.down),
              .upcoming_bytes = static_cast<int>(std::min(
                  kMostUpcomingBytes, size_of(DType::kBF16) * sizes.hidden * sizes.shared_width))};
  down_ = {.dense = {arrays.shared_hidden, address(op.shared.down), arrays.shared_out, sizes.hidden,
                     sizes.shared_width},
           .dense_rows = gate_up_.dense_rows,
           .routed = {arrays.routed_hidden, address(op.routed.down), arrays.routed_out,
                      sizes.hidden, sizes.width},
           .experts = op.count,
           .tiles = arrays.tiles,
           .max_tiles = grouping_.max_tiles,
           .claimed = arrays.claimed + 1};
  mixture_ = {.out = op.out,
              .shared = shared ? arrays.shared_out : nullptr,
              .routed = arrays.routed_out,
              .places = arrays.places,
              .weights = context.data<float>(op.weights),
              .top_k = sizes.top_k};
}

void ExpertsRun::multiply(const Context& context) const {
  if (gate_up_.dense_rows == 0 && gate_up_.max_tiles == 0) return;
  const auto run = grouping_.tile_rows == kStreamingTileRows ? run_streaming : run_hopper;
  run(context, gate_up_);
  run(context, down_);
}

}  // namespace lockstep::cuda
