#pragma once

#include <string>
#include <vector>

#include "base/ids.h"
#include "program/buffer.h"
#include "program/ops.h"

namespace lockstep {

struct Op {
  std::string name;  // As in "layers.7.moe.combine"; what stamps and verdicts show.
  op::Any body;
};

// All that one rank does in a step. The same list is verified, run on the CPU, captured as a CUDA
// graph and indexed by progress stamps; only its row counts change from step to step.
struct Program {
  RankId rank;
  std::vector<Buffer> buffers;
  std::vector<Op> ops;

  const Buffer& operator[](BufferId id) const { return buffers[id.value]; }

  BufferId add(Buffer buffer);
  void add(std::string name, op::Any body);
  // A Start and, at once, its Finish. Adds nothing if the group is invalid.
  void communicate(const std::string& name, op::Start start);

  int64_t bytes_in(Storage storage) const;
  int64_t cache_bytes_per_token() const;
};

}  // namespace lockstep
