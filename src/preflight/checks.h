#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "preflight/finding.h"
#include "preflight/machine.h"

namespace lockstep::preflight {

// What a node is to run.
struct Job {
  bool gpus = false;
  int32_t nodes = 1;
  int32_t local_ranks = 1;
  int32_t first_gpu = 0;
  std::string address;  // This node's, as the others reach it. Empty if unknown or alone.

  LOCKSTEP_WIRE_FIELDS(gpus, nodes, local_ranks, first_gpu, address)
};

enum class Scope : uint8_t {
  kWhatTheJobUses,
  kEverything,  // A fault in something that the job does not use is only a warning.
};

std::vector<Finding> check_machine(const Machine& machine, const Job& job, Scope scope);

// Whether NCCL would look for NVLink between nodes, and so need IMEX where it finds some.
bool may_use_fabric(const Machine& machine, const Job& job);
// The multi-node NVLink domain of the first GPU. Empty unless every GPU has joined one.
std::string nvlink_domain(const Machine& machine);
// The active ports that NCCL's settings leave it.
std::vector<RdmaPort> selected_ports(const Machine& machine);

// The single checks, which leave Finding::check empty.
Finding check_interface(const Machine& machine, const Job& job);
Finding check_host_name(const Machine& machine, const Job& job);
Finding check_nccl_interface(const Machine& machine, const Job& job);
Finding check_ucx_devices(const Machine& machine, const Job& job);
Finding check_shared_memory(const Machine& machine, const Job& job);
Finding check_limits(const Machine& machine, const Job& job);
Finding check_nccl_settings(const Machine& machine, const Job& job);
Finding check_rdma_adapters(const Machine& machine, const Job& job);
Finding check_roce_gid(const Machine& machine, const Job& job);
Finding check_locked_memory(const Machine& machine, const Job& job);
Finding check_gpudirect(const Machine& machine, const Job& job);
Finding check_gpus(const Machine& machine, const Job& job);
Finding check_gpu_code(const Machine& machine, const Job& job);
Finding check_fabric(const Machine& machine, const Job& job);
Finding check_imex(const Machine& machine, const Job& job);

}  // namespace lockstep::preflight
