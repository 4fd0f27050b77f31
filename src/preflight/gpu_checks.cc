#include <fmt/core.h>

#include <algorithm>

#include "base/units.h"
#include "preflight/checks.h"
#include "preflight/text.h"

namespace lockstep::preflight {
namespace {

constexpr const char* kNoGpu = "no GPU is in use";
constexpr const char* kWithoutFabric =
    "To do without NVLink between nodes, which is slower, set NCCL_MNNVL_ENABLE=0 on every node.";

std::string fix_for_driver(const std::string& failure) {
  if (failure.find("SYSTEM_NOT_READY") != std::string::npos) {
    return "Start the fabric manager: systemctl start nvidia-fabricmanager.";
  }
  return "See whether nvidia-smi works here, and check CUDA_VISIBLE_DEVICES. A container needs "
         "--gpus all. To check this node for CPU ranks, pass --device cpu.";
}

// The lowest two bits of the mask: 0 is unknown, 1 degraded and 2 healthy.
bool has_lost_bandwidth(const FabricPort& port) {
  return (port.health & 3U) == 1;
}

// Machine code ("sm_80") runs on later GPUs of its major version, and PTX ("compute_80") on all
// later ones. A final "a" ties either to one compute capability, and an "f" to one major version.
bool runs_on(std::string_view code, int32_t capability) {
  const bool exact = code.ends_with('a');
  const bool one_major = code.starts_with("sm_") || code.ends_with('f');
  code = code.substr(0, code.find_last_not_of("af") + 1);
  const int64_t built = number_in(code.substr(code.find('_') + 1)).value_or(0);
  if (exact) return capability == built;
  return capability >= built && (!one_major || capability / 10 == built / 10);
}

}  // namespace

bool may_use_fabric(const Machine& machine, const Job& job) {
  const auto setting = [&](const char* name) { return number_in(machine.value_of(name)); };
  if (!job.gpus || setting("NCCL_CUMEM_ENABLE") == 0) return false;
  if (setting("NCCL_MNNVL_ENABLE") == 1) return job.nodes > 1 || job.local_ranks > 1;
  const bool peer_to_peer = setting("NCCL_P2P_DISABLE") != 1 && setting("NCCL_P2P_LEVEL") != 0 &&
                            machine.value_of("NCCL_P2P_LEVEL") != "LOC";
  return job.nodes > 1 && setting("NCCL_MNNVL_ENABLE") != 0 && peer_to_peer;
}

std::string nvlink_domain(const Machine& machine) {
  const std::vector<FabricPort>& ports = machine.fabric.items;
  const auto joined = [](const FabricPort& port) {
    return port.state == FabricPort::kCompleted && !port.cluster.empty();
  };
  if (ports.empty() || !std::ranges::all_of(ports, joined)) return "";
  return fmt::format("{}.{}", ports[0].cluster, ports[0].clique);
}

Finding check_gpus(const Machine& machine, const Job& job) {
  if (!job.gpus) return not_checked(kNoGpu);
  const auto& [gpus, failure] = machine.gpus;
  if (!failure.empty()) return failed(failure, fix_for_driver(failure));
  if (gpus.empty()) return not_checked("the driver was not asked");
  std::vector<std::string> names;
  for (const Gpu& gpu : gpus) {
    const int64_t taken = gpu.total_bytes - gpu.free_bytes;
    if (taken > gpu.total_bytes / 10) {
      return warned(fmt::format("{} of the {} on GPU {} are taken", format_bytes(taken),
                                format_bytes(gpu.total_bytes), names.size()),
                    "nvidia-smi lists the processes that hold them.");
    }
    names.push_back(gpu.name);
  }
  return passed(fmt::format("{} x {}", gpus.size(), distinct_list(names)));
}

Finding check_gpu_code(const Machine& machine, const Job& job) {
  constexpr int32_t kAmpere = 80;
  if (!job.gpus) return not_checked(kNoGpu);
  const std::vector<Gpu>& gpus = machine.gpus.items;
  if (gpus.empty() || gpus[0].capability == 0) return not_checked("the driver has named no GPU");
  const std::string built = machine.gpu_code.empty() ? "the CPU" : distinct_list(machine.gpu_code);
  for (int64_t rank = 0; rank < job.local_ranks; ++rank) {
    const int64_t ordinal = (job.first_gpu + rank) % std::ssize(gpus);
    const Gpu& gpu = gpus[ordinal];
    const auto runs = [&](const std::string& code) { return runs_on(code, gpu.capability); };
    if (std::ranges::any_of(machine.gpu_code, runs)) continue;
    return failed(
        fmt::format("this lockstep is built for {}, and GPU {} ({}) is sm_{}", built, ordinal,
                    gpu.name, gpu.capability),
        gpu.capability < kAmpere
            ? "lockstep needs sm_80 or later: hide this GPU with CUDA_VISIBLE_DEVICES, or pass "
              "--device cpu."
            : fmt::format("Build it with -DLOCKSTEP_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES={0}, or the "
                          "image with --build-arg ARCHITECTURES={0}.",
                          gpu.capability));
  }
  return passed(fmt::format("this lockstep is built for {}, which every GPU runs", built));
}

Finding check_fabric(const Machine& machine, const Job& job) {
  if (!job.gpus) return not_checked(kNoGpu);
  const auto& [ports, failure] = machine.fabric;
  if (ports.empty()) return not_checked(failure.empty() ? "NVML was not asked" : failure);
  const std::string fix = "Have the fabric manager and the NVSwitches checked.";
  bool supported = false;
  for (size_t gpu = 0; gpu < ports.size(); ++gpu) {
    const FabricPort& port = ports[gpu];
    if (port.state == FabricPort::kUnsupported) continue;
    supported = true;
    if (port.state != FabricPort::kCompleted || port.status != 0) {
      return warned(fmt::format("GPU {} has not joined the NVLink fabric (state {}, status {})",
                                gpu, port.state, port.status),
                    fix);
    }
    if (has_lost_bandwidth(port)) {
      return warned(fmt::format("GPU {} reports reduced NVLink bandwidth", gpu), fix);
    }
  }
  if (!supported) return not_checked("these GPUs are on no NVLink fabric");
  const std::string domain = nvlink_domain(machine);
  return passed(domain.empty() ? "every GPU has joined this machine's own fabric"
                               : "every GPU has joined the multi-node domain " + domain);
}

Finding check_imex(const Machine& machine, const Job& job) {
  if (!job.gpus) return not_checked(kNoGpu);
  if (nvlink_domain(machine).empty()) return not_checked("no NVLink between nodes was seen");
  const Imex& imex = machine.imex;
  if (!imex.channel) {
    return failed(
        fmt::format("these GPUs have NVLink between nodes, but there is no usable IMEX channel: {}",
                    imex.obstacle),
        fmt::format("On the host: mkdir -p /dev/nvidia-caps-imex-channels && mknod "
                    "/dev/nvidia-caps-imex-channels/channel0 c {} 0 (lost at a reboot). In a "
                    "container: pass that device in, or claim a ComputeDomain. {}",
                    imex.major ? std::to_string(*imex.major) : "MAJOR", kWithoutFabric));
  }
  for (const Gpu& gpu : machine.gpus.items) {
    if (gpu.fabric_error.value_or("").empty()) continue;
    return failed(fmt::format("channel {} opens, but fabric memory does not work: {}",
                              *imex.channel, *gpu.fabric_error),
                  fmt::format("Check systemctl status nvidia-imex and nvidia-imex-ctl -N. {}",
                              kWithoutFabric));
  }
  return passed(fmt::format("channel {} is usable", *imex.channel));
}

}  // namespace lockstep::preflight
