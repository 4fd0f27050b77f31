#pragma once

namespace lockstep {

// Each rank and each stream costs descriptors, RDMA locks memory, and the usual soft limits are too
// low for either. This raises both to their hard limits.
void raise_soft_limits();

}  // namespace lockstep
