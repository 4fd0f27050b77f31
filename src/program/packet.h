#pragma once

#include <cstdint>

#include "program/program.h"

namespace lockstep {

// A token on its way between nodes: its values, in FP8 their scales, its choices and their weights.
// The offsets count bytes.
struct Packet {
  static constexpr int kColsPerScale = 128;
  static constexpr int kAlignment = 16;

  int hidden = 0;
  int top_k = 0;
  int value_bytes = 0;  // Of one value: 1 in FP8.

  static Packet of(const Program& program, const op::RoutedRows& rows, bool fp8) {
    const Buffer& values = program[rows.values];
    return {static_cast<int>(values.cols), static_cast<int>(program[rows.experts].cols),
            fp8 ? 1 : static_cast<int>(size_of(values.dtype))};
  }

  constexpr bool fp8() const { return value_bytes == 1; }
  constexpr int scales() const { return hidden * value_bytes; }
  constexpr int choices() const { return scales() + (fp8() ? hidden / kColsPerScale * 4 : 0); }
  constexpr int weights() const { return choices() + top_k * 4; }
  constexpr int64_t bytes() const { return round_up(weights() + top_k * 4, kAlignment); }
  constexpr int64_t words() const { return bytes() / 4; }
};

// The experts of node `node`, of those that op::WritePackets names.
constexpr Range experts_of_node(int64_t experts, int64_t nodes, int64_t node_ranks, int64_t node) {
  return {split(experts, nodes * node_ranks, node * node_ranks).begin,
          split(experts, nodes * node_ranks, (node + 1) * node_ranks - 1).end};
}

}  // namespace lockstep
