#include <fmt/core.h>

#include <algorithm>

#include "base/list.h"
#include "base/units.h"
#include "preflight/checks.h"
#include "preflight/name_filter.h"
#include "preflight/text.h"

namespace lockstep::preflight {
namespace {

constexpr const char* kNoAdapter = "no RDMA adapter is in use";

bool nccl_uses_verbs(const Machine& machine) {
  const std::string network = machine.value_of("NCCL_NET");
  return number_in(machine.value_of("NCCL_IB_DISABLE")).value_or(0) == 0 &&
         (network.empty() || network.starts_with("IB") || network.starts_with("ib"));
}

std::string list_of(const std::vector<RdmaPort>& ports) {
  std::vector<std::string> names;
  for (const RdmaPort& port : ports) {
    names.push_back(port.name() + (port.active() ? "" : " (" + port.state + ")"));
  }
  return names.empty() ? "no adapter" : join(names, ", ");
}

// What is amiss with one entry of NCCL_IB_HCA, if anything.
std::optional<Finding> check_entry(const Machine& machine, const NameFilter& filter,
                                   const NameFilter::Entry& entry) {
  std::vector<RdmaPort> matched = machine.rdma_ports;
  std::erase_if(matched, [&](const RdmaPort& port) {
    return !filter.matches(entry, port.device, port.number);
  });
  if (matched.empty() && !filter.excludes) {
    return warned(fmt::format("NCCL_IB_HCA names {}, and this node has {}", entry.name,
                              list_of(machine.rdma_ports)),
                  "Correct the name.");
  }
  // A prefix that is also a whole name was almost surely meant as one.
  if (std::ranges::count(matched, entry.name, &RdmaPort::device) == 0) return {};
  for (const RdmaPort& port : matched) {
    if (std::ranges::count(filter.entries, port.device, &NameFilter::Entry::name) == 0) {
      const std::string value = machine.value_of("NCCL_IB_HCA");
      return warned(fmt::format("{} in NCCL_IB_HCA is a prefix, and also matches {}", entry.name,
                                port.device),
                    fmt::format("Set NCCL_IB_HCA={}={} to match whole names.",
                                filter.excludes ? "^" : "", value.substr(filter.excludes ? 1 : 0)));
    }
    if (!port.active() && !filter.excludes) {
      return warned(fmt::format("{} is {}, so NCCL will skip it", port.name(), port.state),
                    "DOWN: check the cable. INIT: check the subnet manager.");
    }
  }
  return {};
}

Finding check_selection(const Machine& machine, const Job& job,
                        const std::vector<RdmaPort>& ports) {
  const NameFilter filter(machine.value_of("NCCL_IB_HCA"));
  for (const NameFilter::Entry& entry : filter.entries) {
    if (auto finding = check_entry(machine, filter, entry)) return *finding;
  }
  for (const RdmaPort& port : ports) {
    if (port.link_layer == ports[0].link_layer) continue;
    return warned(fmt::format("{} is {} and {} is {}, which NCCL cannot connect", ports[0].name(),
                              ports[0].link_layer, port.name(), port.link_layer),
                  "List adapters of one kind in NCCL_IB_HCA.");
  }
  const auto active = std::ranges::count_if(machine.rdma_ports, &RdmaPort::active);
  if (ports.size() == 1 && active > 1 && job.local_ranks > 1) {
    return warned(fmt::format("{} ranks share {}, one of {} active ports", job.local_ranks,
                              ports[0].name(), active),
                  "List the adapter beside each GPU in NCCL_IB_HCA.");
  }
  return passed(fmt::format("NCCL will use {} ({})", list_of(ports), ports[0].link_layer));
}

// The probe's results for the adapters in use.
std::vector<MemoryRegistration> registrations_of(const Machine& machine) {
  const std::vector<RdmaPort> ports = selected_ports(machine);
  std::vector<MemoryRegistration> found = machine.registrations.items;
  std::erase_if(found, [&](const MemoryRegistration& registration) {
    return std::ranges::count(ports, registration.device, &RdmaPort::device) == 0;
  });
  return found;
}

}  // namespace

std::vector<RdmaPort> selected_ports(const Machine& machine) {
  if (!nccl_uses_verbs(machine)) return {};
  const NameFilter filter(machine.value_of("NCCL_IB_HCA"));
  std::vector<RdmaPort> ports = machine.rdma_ports;
  std::erase_if(ports, [&](const RdmaPort& port) {
    const bool known = port.link_layer == "InfiniBand" || port.link_layer == "Ethernet";
    return !port.active() || !known || !filter.selects(port.device, port.number);
  });
  return ports;
}

Finding check_rdma_adapters(const Machine& machine, const Job& job) {
  if (!nccl_uses_verbs(machine)) return not_checked("NCCL's settings choose another network");
  const std::vector<RdmaPort> ports = selected_ports(machine);
  if (ports.empty() && !machine.value_of("NCCL_IB_HCA").empty()) {
    return failed(fmt::format("{} selects no active port, and this node has {}",
                              machine.variable("NCCL_IB_HCA")->text(), list_of(machine.rdma_ports)),
                  "Correct it or bring the port up. To use TCP on purpose, set NCCL_IB_DISABLE=1.");
  }
  if (machine.rdma_ports.empty()) return not_checked("this node has no RDMA adapter");
  if (ports.empty()) {
    return warned("NCCL's own RDMA can use none of " + list_of(machine.rdma_ports),
                  "Check the cables and the subnet manager, unless a plug-in drives these ports.");
  }
  std::string obstacle = machine.registrations.failure;
  if (!machine.has_verbs_devices) obstacle = "/dev/infiniband has no uverbs device";
  for (const MemoryRegistration& tried : registrations_of(machine)) {
    if (!tried.open_error.empty()) obstacle = tried.device + ": " + tried.open_error;
  }
  if (!obstacle.empty()) {
    return warned(obstacle + ", so NCCL may fall back to TCP without a word",
                  "Install rdma-core, and pass /dev/infiniband into the container.");
  }
  return check_selection(machine, job, ports);
}

Finding check_roce_gid(const Machine& machine, const Job& /*job*/) {
  std::vector<RdmaPort> ports = selected_ports(machine);
  std::erase_if(ports, [](const RdmaPort& port) { return port.link_layer != "Ethernet"; });
  if (ports.empty()) return not_checked("no RoCE port is in use");
  if (number_in(machine.value_of("NCCL_IB_GID_INDEX")).value_or(-1) < 0) {
    return passed("NCCL chooses the GID itself");
  }
  const std::string setting = machine.variable("NCCL_IB_GID_INDEX")->text();
  const std::string fix = "Unset it: NCCL has chosen the GID itself since 2.21.";
  if (const auto empty = std::ranges::find(ports, "", &RdmaPort::gid_type); empty != ports.end()) {
    return failed(fmt::format("{} is an empty entry of {}", setting, empty->name()), fix);
  }
  for (const RdmaPort& port : ports) {
    if (port.gid_type == "RoCE v2") continue;
    return warned(fmt::format("{} is {} on {}, which no router forwards", setting, port.gid_type,
                              port.name()),
                  fix);
  }
  return passed(setting + " is RoCE v2 on every port");
}

// The limit alone proves nothing: CAP_IPC_LOCK lifts it, except in a user namespace.
Finding check_locked_memory(const Machine& machine, const Job& /*job*/) {
  if (selected_ports(machine).empty()) return not_checked(kNoAdapter);
  const std::string fix =
      "Docker: --ulimit memlock=-1. systemd: LimitMEMLOCK=infinity. Slurm: raise slurmd's limit, "
      "and pass --propagate=NONE.";
  const int64_t limit = machine.lockable_bytes.value_or(kUnlimited);
  const std::string allowance =
      "a process may lock " + (limit == kUnlimited ? "any amount" : format_bytes(limit));
  bool proven = false;
  for (const MemoryRegistration& tried : registrations_of(machine)) {
    proven |= tried.open_error.empty();
    if (tried.host_error.empty()) continue;
    return failed(
        fmt::format("{} cannot register memory: {}; {}", tried.device, tried.host_error, allowance),
        fix);
  }
  if (proven) return passed("every adapter has registered host memory");
  if (!machine.lockable_bytes) return not_checked("/proc/self/limits cannot be read");
  if (limit >= int64_t{1} << 30) return passed(allowance);
  return warned(allowance + ", which is too little for RDMA without CAP_IPC_LOCK", fix);
}

Finding check_gpudirect(const Machine& machine, const Job& job) {
  if (!job.gpus) return not_checked("no GPU is in use");
  if (selected_ports(machine).empty()) return not_checked(kNoAdapter);
  bool proven = false;
  for (const MemoryRegistration& tried : registrations_of(machine)) {
    if (!tried.gpu_error) continue;
    proven = true;
    if (tried.gpu_error->empty()) continue;
    return warned(fmt::format("{} cannot register GPU memory ({}), so data will pass through the "
                              "host",
                              tried.device, *tried.gpu_error),
                  "Run modprobe nvidia-peermem, or use the open kernel driver, which has DMA-BUF.");
  }
  if (proven) return passed("every adapter has registered GPU memory");
  if (machine.has_peer_memory) return passed("a peer memory module is loaded");
  return not_checked("nvidia-peermem is not loaded, and DMA-BUF was not tried");
}

}  // namespace lockstep::preflight
