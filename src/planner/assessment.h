#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cluster/cell_shape.h"
#include "config/invocation.h"
#include "model/model.h"
#include "program/memory.h"

namespace lockstep {

struct RankEstimate {
  Range experts;  // Those that it holds, whole or sliced.
  MemoryAccount memory;
  int64_t cache_bytes = 0;
  int64_t cache_bytes_per_token = 0;
  int64_t cache_bytes_per_window = 0;  // See PoolSizes.
  int64_t decode_exchange_bytes = 0;   // In a step with every slot decoding.
  int64_t prefill_exchange_bytes = 0;  // In a step with a full prompt chunk in every lane.

  int64_t total_bytes() const { return memory.total() + cache_bytes; }
};

// What a launch command would do, worked out from config.json alone.
struct LaunchEstimate {
  const Invocation* invocation = nullptr;
  std::vector<Argument> arguments;  // The invocation's, with their status in this layout.
  std::string device_name;
  int64_t device_bytes = 0;
  std::optional<Layout> layout;  // None if the flags allow none.
  std::vector<std::string> path_notes;
  std::vector<Program> programs;  // By rank.
  std::vector<RankEstimate> ranks;
  std::optional<bool> verified;
  PoolSizes pools;                 // Of each lane.
  int64_t cache_tokens = 0;        // Likewise.
  std::vector<CellShape> smaller;  // What it serves on with after losing nodes, the largest first.
  std::string obstacle_to_shrinking;

  std::vector<std::string> problems;      // Empty if it would start.
  std::vector<std::string> alternatives;  // The flags of the nearest layouts that would.
};

LaunchEstimate assess(const Invocation& invocation, const Model& model);

}  // namespace lockstep
