#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/site_settings.h"
#include "base/wire.h"

// What a node knows about itself. Checks are pure functions of it, so nodes that share these values
// come to the same findings.
namespace lockstep::preflight {

inline constexpr int64_t kUnlimited = INT64_MAX;

// One address of an interface that is up.
struct InterfaceAddress {
  std::string name;
  std::string address;
  int32_t mtu = 0;

  LOCKSTEP_WIRE_FIELDS(name, address, mtu)
};

struct RdmaPort {
  std::string device;
  int32_t number = 1;
  std::string state;       // As in "ACTIVE" or "DOWN".
  std::string link_layer;  // "InfiniBand" or "Ethernet".
  std::string gid_type;    // At NCCL_IB_GID_INDEX, as in "RoCE v2". Empty if that entry is.

  std::string name() const;  // As in "mlx5_0:1".
  bool active() const { return state == "ACTIVE"; }

  LOCKSTEP_WIRE_FIELDS(device, number, state, link_layer, gid_type)
};

struct Imex {
  std::optional<int32_t> major;    // The driver's device number for channels.
  std::optional<int32_t> channel;  // The lowest that this process can open.
  std::string obstacle;            // Why there is none.

  LOCKSTEP_WIRE_FIELDS(major, channel, obstacle)
};

// What a driver answered. Both members are empty if it was not asked.
template <class T>
struct ProbeResult {
  std::vector<T> items;
  std::string failure;

  LOCKSTEP_WIRE_FIELDS(items, failure)
};

struct Gpu {
  std::string name;
  std::string uuid;
  int32_t capability = 0;  // As 10 major + minor: 90 for an H100. 0 if unknown.
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  // Of creating, exporting and importing fabric memory: empty on success, absent if not tried.
  std::optional<std::string> fabric_error;

  LOCKSTEP_WIRE_FIELDS(name, uuid, capability, total_bytes, free_bytes, fabric_error)
};

// A GPU's place in an NVLink fabric, in NVML's numbers.
struct FabricPort {
  static constexpr int32_t kUnsupported = 0;
  static constexpr int32_t kCompleted = 3;

  int32_t state = kUnsupported;
  int32_t status = 0;
  std::string cluster;  // Empty if the fabric ends at this machine.
  uint32_t clique = 0;
  uint32_t health = 0;

  LOCKSTEP_WIRE_FIELDS(state, status, cluster, clique, health)
};

// The outcome of registering memory with one RDMA adapter. An empty error is success.
struct MemoryRegistration {
  std::string device;
  std::string open_error;
  std::string host_error;
  std::optional<std::string> gpu_error;  // Absent if not tried.

  LOCKSTEP_WIRE_FIELDS(device, open_error, host_error, gpu_error)
};

struct Machine {
  std::string host;
  std::string boot_id;
  std::string listed_address;          // What /etc/hosts gives for `host`, if anything.
  std::vector<SiteSetting> variables;  // Those of NCCL, UCX and Gloo.
  std::vector<InterfaceAddress> interfaces;

  // Each is absent if the system root does not show it.
  std::optional<int64_t> shared_bytes;  // Free in /dev/shm; 0 if that cannot be written.
  std::optional<int64_t> lockable_bytes;
  std::optional<int64_t> stack_bytes;
  std::optional<int64_t> open_files;  // The hard limit.
  bool loses_ipc = false;             // Under Slurm, with systemd's RemoveIPC on.

  std::vector<RdmaPort> rdma_ports;
  bool has_verbs_devices = false;
  bool has_peer_memory = false;  // The nvidia-peermem module, or a forerunner.
  bool shows_gpus = false;
  bool simulated = false;  // Its GPUs come from the file `simulated-gpus`.
  Imex imex;
  // What this program's kernels are compiled for, as in "sm_90a". Empty in a build for the CPU.
  std::vector<std::string> gpu_code;

  // These are left to probes.h, unless they are simulated.
  ProbeResult<Gpu> gpus;
  ProbeResult<FabricPort> fabric;
  ProbeResult<MemoryRegistration> registrations;
  int32_t cuda_version = 0;  // The driver's, as 1000 major + 10 minor.
  int32_t nccl_version = 0;  // As 10000 major + 100 minor + patch.

  const SiteSetting* variable(std::string_view name) const;
  std::string value_of(std::string_view name) const;  // Empty if it is not set.
  const InterfaceAddress* interface_with(std::string_view address) const;

  LOCKSTEP_WIRE_FIELDS(host, boot_id, listed_address, variables, interfaces, shared_bytes,
                       lockable_bytes, stack_bytes, open_files, loses_ipc, rdma_ports,
                       has_verbs_devices, has_peer_memory, shows_gpus, simulated, imex, gpu_code,
                       gpus, fabric, registrations, cuda_version, nccl_version)
};

// From the files under `system_root`, and from this process's environment, host name and network
// interfaces. Throws an input error if the root is no folder.
Machine read_machine(const std::string& system_root);

}  // namespace lockstep::preflight
