#pragma once

#include <vector>

#include "plan/layout.h"
#include "program/program.h"

namespace lockstep {

// The buffers that an op reads and writes. Absent optional buffers are left out, and the scales of
// FP8 weights are included.
struct Access {
  std::vector<BufferId> reads;
  std::vector<BufferId> writes;
};

Access access_of(const Layout& layout, const Program& program, const op::Any& body);

}  // namespace lockstep
