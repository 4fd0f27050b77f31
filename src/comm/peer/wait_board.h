#pragma once

#include <cstdint>

#include "plan/layout.h"

namespace lockstep::comm {

// Host memory in which the kernels of one group say whom they have been awaiting for a while. It
// can still be read once the GPU has trapped, and starts as zeros.
struct WaitBoard {
  // By member: whether its own data is missing, and whether a sum that it passes on is.
  volatile int32_t missing[kMostPeers];
  volatile int32_t missing_sum[kMostPeers];
  volatile int32_t overdue;   // A kernel has given up.
  volatile int32_t released;  // From the host: give up now.
};

}  // namespace lockstep::comm
