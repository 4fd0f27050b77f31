#pragma once

#include <string>
#include <vector>

#include "base/wire.h"

namespace lockstep {

// --disaggregation-ib-device: the RDMA adapters that may carry KV between cells. Each list is as in
// "mlx5_0,mlx5_1:1". At most one member is set.
struct IbDevices {
  std::string for_all;
  std::vector<std::string> by_gpu;  // Empty for a GPU that the flag leaves out.

  LOCKSTEP_WIRE_FIELDS(for_all, by_gpu)
};

}  // namespace lockstep
