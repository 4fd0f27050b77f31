#include "preflight/agreement.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <set>

#include "base/list.h"
#include "plan/identity.h"

namespace lockstep::preflight {
namespace {

using Members = std::span<const Member>;
using Property = std::function<std::string(const Member&)>;

// The nodes that have each value, except for those whose value is empty.
std::map<std::string, std::vector<int>> tally(Members members, const Property& property) {
  std::map<std::string, std::vector<int>> nodes;
  for (const Member& member : members) nodes[property(member)].push_back(member.node);
  nodes.erase("");
  return nodes;
}

// Passes if all that have the property agree on it. A difference has the status `severity`.
Finding compare(Members members, const std::string& what, Status severity, const std::string& fix,
                const Property& property) {
  std::vector<ValueAt> values;
  for (const auto& [value, nodes] : tally(members, property)) {
    values.push_back({value, counted_list("node", nodes)});
  }
  if (values.empty()) return not_checked("no node has " + what);
  if (const auto found = describe_difference(values, ", but ")) return {severity, *found, fix};
  return passed(fmt::format("{} on {}", values[0].value, values[0].place));
}

std::string mtu_of(const Member& member) {
  const InterfaceAddress* own = member.machine.interface_with(member.job.address);
  return own == nullptr ? "" : std::to_string(own->mtu);
}

std::string devices_of(const Member& member) {
  if (!member.job.gpus) return "CPU ranks";
  const size_t count = member.machine.gpus.items.size();
  return count == 0 ? "" : fmt::format("{} GPU{}", count, count == 1 ? "" : "s");
}

std::string cuda_of(const Member& member) {
  const int32_t version = member.machine.cuda_version;
  return version == 0 ? "" : fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
}

std::string nccl_of(const Member& member) {
  const int32_t version = member.machine.nccl_version;
  if (version == 0) return "";
  return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string link_layers_of(const Member& member) {
  std::set<std::string> layers;
  for (const RdmaPort& port : selected_ports(member.machine)) layers.insert(port.link_layer);
  if (layers.empty()) return "TCP";
  return join({layers.begin(), layers.end()}, " and ");
}

// Nodes that have one kind of network in common can still use that.
Status severity_of_networks(Members members) {
  for (const char* kind : {"InfiniBand", "Ethernet"}) {
    const auto has = [&](const Member& each) {
      return link_layers_of(each).find(kind) != std::string::npos;
    };
    if (std::ranges::all_of(members, has)) return Status::kWarn;
  }
  return Status::kFail;
}

std::string channel_of(const Member& member) {
  const Machine& machine = member.machine;
  const bool used = may_use_fabric(machine, member.job) && !nvlink_domain(machine).empty();
  return used && machine.imex.channel ? fmt::format("channel {}", *machine.imex.channel) : "";
}

// Whether a variable may differ between nodes: it names devices or files, or only affects logs.
bool is_local(std::string_view name) {
  constexpr std::array kLocal = {"NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX",
                                 "NCCL_HOSTID",        "NCCL_HOME",   "NCCL_VERSION"};
  return !name.starts_with("NCCL_") || name.starts_with("NCCL_DEBUG") || name.ends_with("_FILE") ||
         std::ranges::count(kLocal, name) > 0;
}

Finding compare_settings(Members members) {
  std::set<std::string> names;
  for (const Member& member : members) {
    for (const SiteSetting& variable : member.machine.variables) {
      if (!is_local(variable.name)) names.insert(variable.name);
    }
  }
  for (const std::string& name : names) {
    Finding finding = compare(
        members, name, Status::kWarn, "Set it alike everywhere; NCCL also reads /etc/nccl.conf.",
        [&](const Member& member) {
          const SiteSetting* variable = member.machine.variable(name);
          return name + (variable == nullptr ? " is not set" : " is " + variable->value);
        });
    if (finding.status != Status::kPass) return finding;
  }
  return passed("NCCL's settings are the same on every node");
}

// Ranks that NCCL takes for one host try to share memory. Nodes that do run on one kernel may.
Finding compare_identities(Members members) {
  const auto given = [](const Member& member) { return member.machine.value_of("NCCL_HOSTID"); };
  for (const auto& [id, nodes] : tally(members, given)) {
    const auto kernels = tally(members, [&, &id = id](const Member& member) {
      return given(member) == id ? member.machine.boot_id : "";
    });
    if (kernels.size() < 2) continue;
    return {Status::kFail,
            fmt::format("NCCL_HOSTID is {} on {}, so NCCL would take them for one host", id,
                        counted_list("node", nodes)),
            "Unset it, or give each node its own."};
  }
  return passed("NCCL can tell the hosts apart");
}

}  // namespace

std::vector<Finding> compare_members(Members members) {
  const bool nccl = std::ranges::all_of(members, [](const Member& each) { return each.job.gpus; });
  std::vector<Finding> findings = {
      named("same devices", compare(members, "a working GPU", Status::kFail,
                                    "Give every node the same --device and as many GPUs, since "
                                    "ranks are spread evenly.",
                                    devices_of)),
      named("same mtu", compare(members, "a known interface", Status::kWarn,
                                "Use one MTU, or large packets may be dropped.", mtu_of)),
      named("same settings", compare_settings(members))};
  if (!nccl) return findings;
  const auto domain_of = [](const Member& member) { return nvlink_domain(member.machine); };
  findings.insert(
      findings.end(),
      {named("host ids", compare_identities(members)),
       named("same driver", compare(members, "a driver's version", Status::kWarn,
                                    "Install one version of the driver.", cuda_of)),
       named("same nccl",
             compare(members, "NCCL", Status::kFail, "Use one image on every node.", nccl_of)),
       named("same network", compare(members, "a network", severity_of_networks(members),
                                     "Select adapters of one kind on every node with NCCL_IB_HCA.",
                                     link_layers_of)),
       named("same domain",
             compare(members, "NVLink between nodes", Status::kWarn,
                     "Allocate nodes of one NVLink domain (Slurm: --segment with the number of "
                     "nodes), or expect the speed of the network between them.",
                     domain_of)),
       named("same channel", compare(members, "an IMEX channel in use", Status::kFail,
                                     "Give the job one IMEX channel on every node.", channel_of))});
  return findings;
}

}  // namespace lockstep::preflight
