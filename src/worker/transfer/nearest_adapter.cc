#include "worker/transfer/nearest_adapter.h"

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/list.h"
#include "base/log.h"
#include "preflight/machine.h"
#include "preflight/name_filter.h"

namespace lockstep {
namespace {

using preflight::NameFilter;
using preflight::RdmaPort;

struct PciPlace {
  // From the root complex down, as in "pci0000:15", "0000:15:01.0", "0000:16:00.0".
  std::vector<std::string> path;
  std::string numa_node;
};

// `link` leads to a device's folder under /sys/devices. Empty if it leads nowhere.
PciPlace pci_place(const std::string& link, const std::string& root) {
  std::error_code absent;
  const auto folder = std::filesystem::canonical(root + link, absent);
  if (absent) return {};
  PciPlace place;
  const auto top = std::filesystem::canonical(root, absent);
  for (const auto& part : folder.lexically_relative(top)) {
    if (!place.path.empty() || part.string().starts_with("pci")) place.path.push_back(part);
  }
  if (file_exists(folder / "numa_node")) place.numa_node = read_file(folder / "numa_node");
  return place;
}

// Greater is nearer.
std::pair<int64_t, bool> nearness(const PciPlace& gpu, const PciPlace& adapter) {
  return {std::ranges::mismatch(gpu.path, adapter.path).in1 - gpu.path.begin(),
          !gpu.numa_node.empty() && gpu.numa_node == adapter.numa_node};
}

// Neither the flag nor UCX takes a name for a prefix, as NCCL does.
NameFilter whole_names(std::string_view list) {
  NameFilter filter(list == "all" ? "" : list);
  filter.exact = true;
  return filter;
}

std::string list_for_gpu(const AdapterQuery& query) {
  const std::vector<std::string>& lists = query.named.by_gpu;
  if (lists.empty()) return query.named.for_all;
  if (query.gpu >= std::ssize(lists) || lists[query.gpu].empty()) {
    fail_input("--disaggregation-ib-device has no list for GPU {}", query.gpu);
  }
  return lists[query.gpu];
}

std::string states_of(const std::vector<RdmaPort>& ports) {
  std::vector<std::string> states;
  for (const RdmaPort& port : ports) states.push_back(port.name() + " (" + port.state + ")");
  return join(states, ", ");
}

std::vector<RdmaPort> allowed_ports(const preflight::Machine& machine, const std::string& list) {
  const NameFilter named = whole_names(list);
  for (const NameFilter::Entry& entry : named.entries) {
    const auto is_named = [&](const RdmaPort& port) {
      return named.matches(entry, port.device, port.number);
    };
    if (std::ranges::any_of(machine.rdma_ports, is_named)) continue;
    fail_input("--disaggregation-ib-device names {}, and this node has only {}", entry.name,
               states_of(machine.rdma_ports));
  }
  const std::string site_list = machine.value_of("UCX_NET_DEVICES");
  const NameFilter site = whole_names(site_list);
  std::vector<RdmaPort> ports = machine.rdma_ports;
  std::erase_if(ports, [&](const RdmaPort& port) {
    return !port.active() || !named.selects(port.device, port.number) ||
           !site.selects(port.device, port.number);
  });
  if (ports.empty() && !list.empty()) {
    fail_input("--disaggregation-ib-device {} names no active port{}: this node has {}", list,
               site_list.empty() ? "" : " that is in UCX_NET_DEVICES=" + site_list,
               states_of(machine.rdma_ports));
  }
  // Beside an InfiniBand fabric, an Ethernet adapter serves storage or management.
  const auto is_ethernet = [](const RdmaPort& port) { return port.link_layer != "InfiniBand"; };
  if (!std::ranges::all_of(ports, is_ethernet)) std::erase_if(ports, is_ethernet);
  return ports;
}

}  // namespace

std::string nearest_adapter(const AdapterQuery& query) {
  const std::string list = list_for_gpu(query);
  const preflight::Machine machine = preflight::read_machine(query.system_root);
  if (machine.rdma_ports.empty()) {
    if (!list.empty()) {
      log::warning("--disaggregation-ib-device names {}, but this node has no RDMA adapter", list);
    }
    return "";
  }
  const std::string& root = query.system_root;
  const PciPlace gpu = query.pci_address.empty()
                           ? PciPlace{}
                           : pci_place("/sys/bus/pci/devices/" + query.pci_address, root);
  std::vector<std::string> nearest;
  std::pair<int64_t, bool> best;
  for (const RdmaPort& port : allowed_ports(machine, list)) {
    const auto near =
        nearness(gpu, pci_place("/sys/class/infiniband/" + port.device + "/device", root));
    if (near < best) continue;
    if (std::exchange(best, near) < near) nearest.clear();
    nearest.push_back(port.name());
  }
  return nearest.empty() ? "" : nearest[query.gpu % nearest.size()];
}

}  // namespace lockstep
