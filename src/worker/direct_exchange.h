#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "comm/peer/peer_links.h"
#include "plan/step.h"
#include "program/program.h"

namespace lockstep {

// The device-initiated form of a Program's counted exchanges. Three kernels stand in for all that
// each has from its Pack to its Unpack, but for the shared and the routed experts. The received
// rows are then those of the whole stage, so the host needs no counts.
class DirectExchange {
 public:
  // What becomes of an op.
  enum class Role : uint8_t { kUnchanged, kLeftOut, kSend, kReceive, kCombine };

  struct Layer {
    const op::Pack* pack = nullptr;
    int32_t dispatch = kNoOp;  // The indices of two Starts.
    int32_t combine = kNoOp;
    BufferId received;
    BufferId received_experts;
    BufferId received_weights;
    BufferId results;
    BufferId out;
  };

  // All references outlive it.
  DirectExchange(const Layout& layout, const Program& program, Backend& backend, int32_t most_rows);

  // Whether a step's rows fit into the inboxes. The ranks of a stage agree.
  bool serves(const StepShape& shape) const;
  int32_t most_tokens() const { return most_rows_ * layout_.lane_width; }  // Of a lane.

  Role role_of(int32_t op) const { return roles_[op]; }
  const std::vector<Layer>& layers() const { return layers_; }
  // Of an op that sends, receives or combines.
  const Layer& layer_of(int32_t op) const;
  RoutedRows rows_of(const Layer& layer, const StepShape& shape) const;

 private:
  Role adopt(int32_t index, const op::Start& start);

  const Layout& layout_;
  const Program& program_;
  Backend& backend_;
  int32_t most_rows_;
  std::vector<Role> roles_;  // By op.
  std::vector<Layer> layers_;
};

}  // namespace lockstep
