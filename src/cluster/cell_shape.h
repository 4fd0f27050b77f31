#pragma once

#include <cstdint>
#include <span>

#include "plan/expert_placement.h"
#include "plan/layout.h"
#include "program/program.h"

namespace lockstep {

// How a cell runs on some number of its nodes, each with as many ranks as ever.
struct CellShape {
  Layout layout;  // For just those nodes, so it leaves none out.
  ExpertPlacement placement;
  int64_t cache_tokens = 0;           // Of each lane; an estimate.
  std::span<const Program> programs;  // By rank, once they have been verified.
};

struct ShapeSearch {
  bool pending = false;              // Ask again later.
  const CellShape* shape = nullptr;  // Null if the model does not fit. It outlives the asker.
};

}  // namespace lockstep
