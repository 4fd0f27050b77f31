#pragma once

#include <cstdint>
#include <string>

#include "control/ib_devices.h"

namespace lockstep {

struct AdapterQuery {
  std::string pci_address;  // Of the rank's GPU; empty on the CPU.
  int32_t gpu = 0;          // Its number. On the CPU, the number that it would have.
  IbDevices named;
  std::string system_root = "/";
};

// The RDMA port for a rank's KV transfers, as in "mlx5_0:1"; empty if it is to use none.
//
// Active ports count if both `named` and UCX_NET_DEVICES allow them, and Ethernet ports only if no
// InfiniBand port does. The nearest shares the most PCI bridges with the GPU, or failing that its
// NUMA node. GPUs take turns among equals. Throws an input error if the node has adapters and
// `named` cannot be honoured.
std::string nearest_adapter(const AdapterQuery& query);

}  // namespace lockstep
