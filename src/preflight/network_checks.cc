#include <fmt/core.h>

#include <algorithm>

#include "net/socket.h"
#include "preflight/checks.h"
#include "preflight/name_filter.h"
#include "preflight/text.h"

namespace lockstep::preflight {
namespace {

std::vector<std::string> interface_names(const Machine& machine) {
  std::vector<std::string> names;
  for (const InterfaceAddress& entry : machine.interfaces) names.push_back(entry.name);
  return names;
}

// NCCL takes the first one that its filter selects.
const InterfaceAddress* nccl_choice(const Machine& machine, const NameFilter& filter) {
  const std::string family = machine.value_of("NCCL_SOCKET_FAMILY");
  for (const InterfaceAddress& entry : machine.interfaces) {
    const bool ipv6 = entry.address.find(':') != std::string::npos;
    if (family == (ipv6 ? "AF_INET" : "AF_INET6") || entry.address == "::1") continue;
    if (filter.selects(entry.name)) return &entry;
  }
  return nullptr;
}

}  // namespace

Finding check_interface(const Machine& machine, const Job& job) {
  if (job.address.empty()) return not_checked("there is no connection to another node");
  const InterfaceAddress* own = machine.interface_with(job.address);
  if (own == nullptr) {
    return warned(fmt::format("no running interface has this node's address {}", job.address),
                  "Give --dist-init-addr an address by which the nodes reach each other directly.");
  }
  return passed(fmt::format("{} has {}, with an MTU of {}", own->name, job.address, own->mtu));
}

// lockstep never resolves its own name, but PyTorch's Gloo offers that address to its peers.
Finding check_host_name(const Machine& machine, const Job& job) {
  const std::vector<std::string> names = interface_names(machine);
  const std::vector<std::string> wanted = parts_of(machine.value_of("GLOO_SOCKET_IFNAME"), ",");
  for (const std::string& name : wanted) {
    if (std::ranges::count(names, name) > 0) continue;
    return warned(fmt::format("GLOO_SOCKET_IFNAME names {}, and this node has only {}", name,
                              distinct_list(names)),
                  "Correct it before starting an engine that uses PyTorch.");
  }
  if (machine.listed_address.empty()) return not_checked("/etc/hosts does not list this host");
  const std::string detail =
      fmt::format("/etc/hosts gives {} for {}", machine.listed_address, machine.host);
  const bool remote = !job.address.empty() && !is_loopback(job.address);
  if (!remote || !wanted.empty() || !is_loopback(machine.listed_address)) return passed(detail);
  return warned(detail + ", which no other node can reach",
                fmt::format("lockstep does not mind. For an engine that uses PyTorch, list {} "
                            "there instead, or set GLOO_SOCKET_IFNAME.",
                            job.address));
}

Finding check_nccl_interface(const Machine& machine, const Job& job) {
  const SiteSetting* setting = machine.variable("NCCL_SOCKET_IFNAME");
  // NCCL ignores a value of one character.
  if (setting == nullptr || setting->value.size() < 2) {
    return not_checked("NCCL_SOCKET_IFNAME is not set");
  }
  const InterfaceAddress* own = machine.interface_with(job.address);
  const std::string fix =
      fmt::format("Unset it, or set NCCL_SOCKET_IFNAME=={} (the second = asks for the exact name).",
                  own == nullptr ? "NAME" : own->name);
  const InterfaceAddress* chosen = nccl_choice(machine, NameFilter(setting->value));
  if (chosen == nullptr) {
    return failed(fmt::format("{} selects none of this node's interfaces: {}", setting->text(),
                              distinct_list(interface_names(machine))),
                  fix);
  }
  const std::string detail = fmt::format("{} selects {}", setting->text(), chosen->name);
  if (own == nullptr || is_loopback(own->address) || own->name == chosen->name) {
    return passed(detail);
  }
  // Any other network may well join the nodes too.
  return {is_loopback(chosen->address) ? Status::kFail : Status::kWarn,
          fmt::format("{}, but the nodes reach each other by {}", detail, own->name), fix};
}

Finding check_ucx_devices(const Machine& machine, const Job& /*job*/) {
  const std::string value = machine.value_of("UCX_NET_DEVICES");
  if (value.empty() || value == "all" || value.starts_with('^')) {
    return not_checked("UCX_NET_DEVICES names no device");
  }
  std::vector<std::string> present = interface_names(machine);
  for (const RdmaPort& port : machine.rdma_ports) {
    if (port.active()) present.push_back(port.name());
  }
  const std::vector<std::string> wanted = parts_of(value, ",");
  std::vector<std::string> absent = wanted;
  std::erase_if(absent, [&](const auto& name) { return std::ranges::count(present, name) > 0; });
  if (absent.empty()) return passed(fmt::format("all of UCX_NET_DEVICES={} are up", value));
  return {absent.size() == wanted.size() ? Status::kFail : Status::kWarn,
          fmt::format("UCX_NET_DEVICES names {}, and this node has only {}", distinct_list(absent),
                      distinct_list(present)),
          "Unset it: lockstep then picks the interface that reaches the leader."};
}

}  // namespace lockstep::preflight
