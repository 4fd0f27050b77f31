#pragma once

#include <cstdint>

#include "backend/cuda/context.h"
#include "backend/cuda/gemm/grouped.h"
#include "program/cuda_limits.h"

namespace lockstep::cuda {

// The rows for which one block can choose, and one cluster.
inline constexpr int kMaxBlockRouteRows = 16;
inline constexpr int kMaxFusedRouteRows = 64;

// Whether one kernel can both choose experts for so many rows and group the choices. Without
// clusters, one block must do it all.
constexpr bool routes_in_one_kernel(const Context& context, int rows) {
  return rows <= (context.generation >= kHopper ? kMaxFusedRouteRows : kMaxBlockRouteRows);
}

// A router's weights are too few rows to fill the GPU, so for few tokens its columns are cut into
// parts. Together their logits are at most so many.
inline constexpr int kMaxLogitParts = 4;
inline constexpr int kMaxPartLogits = 3 << 14;
static_assert(kMaxPartLogits >= kMaxFusedRouteRows * kMaxExperts);

// How many parts the op's logits have. They lie at the start of the scratch memory, as float32
// [parts, rows, experts].
int logit_parts(const Context& context, const op::Route& op);

// Sorts the choices that name an expert of this rank by expert, and cuts them into tiles. A
// choice's place among those of its expert varies from run to run, but no result depends on it.
struct ExpertGrouping {
  const int32_t* choices = nullptr;  // [rows, top_k]
  int rows = 0;
  int top_k = 0;
  int first_expert = 0;
  int experts = 0;
  int tile_rows = 0;   // The most that a tile may have.
  int tile_unit = 16;  // All of an expert's tiles but the last have a multiple of this.
  int max_tiles = 0;

  // Outputs.
  Tile* tiles = nullptr;
  int32_t* used_tiles = nullptr;
  int32_t* source_rows = nullptr;  // For each place, the row that made the choice.
  int32_t* places = nullptr;       // For each choice, its place or -1.
  int32_t* claimed = nullptr;      // Four zeros, for two GroupedGemms.
  int32_t* touched = nullptr;      // How many experts got a row.
};

// If `grouping` has rows, they are the op's, and are grouped too. Both take Overlap::kHoldsNext.
void choose_experts(const Context& context, const op::Route& op, int parts,
                    const ExpertGrouping& grouping);
void group_choices(const Context& context, const ExpertGrouping& grouping);

}  // namespace lockstep::cuda
