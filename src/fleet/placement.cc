#include "fleet/placement.h"

#include <sched.h>

#include <algorithm>
#include <set>

#include "config/resolve.h"
#include "fleet/slurm.h"
#include "launch/launch.h"

namespace lockstep {
namespace {

// From a cell's HTTP port to the one where its other nodes join.
constexpr int kJoinPortOffset = 10'000;

int64_t ranks_of(const PlacedCell& cell) {
  const LayoutSettings& flags = cell.invocation.settings.layout;
  return int64_t{flags.tp} * flags.pp;
}

int64_t ranks_of(const std::vector<PlacedCell>& cells) {
  int64_t ranks = 0;
  // No sum of these overflows, and resolve_layout refuses a cell that is anywhere near.
  for (const PlacedCell& cell : cells) ranks += std::min<int64_t>(ranks_of(cell), INT32_MAX);
  return ranks;
}

bool is_given(const Invocation& invocation, std::string_view flag) {
  return std::ranges::any_of(invocation.arguments, [&](const Argument& argument) {
    return argument.option->main_name() == flag;
  });
}

bool is_this_machine(const std::string& host) {
  return !own_addresses(host).empty();
}

// A node's own name may lead to loopback there, which the other nodes cannot reach, or to several
// interfaces, of which they may use any. Then the cell has to listen on all.
std::string address_for_other_nodes(const std::string& host) {
  std::vector<std::string> addresses = own_addresses(host);
  std::erase_if(addresses, is_loopback);
  if (addresses.size() == 1) return addresses.front();
  return host.find(':') != std::string::npos ? "::" : "0.0.0.0";
}

std::string section_of(CellRole role) {
  return role == CellRole::kPrefill ? "context_servers" : "generation_servers";
}

void add_replicas(const Invocation& invocation, std::vector<PlacedCell>& cells) {
  for (int i = 0; i < resolve_replicas(invocation.settings); ++i) {
    PlacedCell& cell = cells.emplace_back(PlacedCell{invocation, {{"127.0.0.1"}}});
    cell.invocation.name = fmt::format("replica-{}", i);
    cell.invocation.settings.layout.dp = 1;
    cell.invocation.settings.serve.kv_events.first_rank = i;
  }
}

void add_instances(const Invocation& invocation, std::vector<PlacedCell>& cells) {
  const Settings& settings = invocation.settings;
  const InstanceSettings& instances = settings.instances;
  if (settings.dialect != Dialect::kTrtllm) {
    fail_input("context_servers and generation_servers are TensorRT-LLM's: give --dialect trtllm");
  }
  for (const char* flag :
       {"--disaggregation-mode", "--nnodes", "--node-rank", "--dist-init-addr"}) {
    if (!is_given(invocation, flag)) continue;
    fail_input("{} does not go with context_servers and generation_servers: remove it", flag);
  }
  const std::string section = section_of(settings.layout.role);
  if (!instances.urls.empty() && std::ssize(instances.urls) != instances.count) {
    fail_input("{0}.num_instances is {1}, but {0}.urls lists {2}: give one for each instance",
               section, instances.count, instances.urls.size());
  }
  for (int i = 0; i < instances.count; ++i) {
    const Endpoint endpoint = instances.urls.empty()
                                  ? Endpoint{"127.0.0.1"}
                                  : router::parse_url(instances.urls[i], section + ".urls");
    PlacedCell& cell = cells.emplace_back(PlacedCell{invocation, {endpoint, settings.layout.role}});
    cell.invocation.name = fmt::format("{}-{}", invocation.role, i);
    // Several may share a machine, and the router learns the port from the cell.
    int& port = cell.invocation.settings.serve.bootstrap_port;
    const bool fixed = port != 0 && is_given(invocation, "--disaggregation-bootstrap-port");
    port = fixed && port + i <= UINT16_MAX ? port + i : 0;
  }
}

// A cell on the CPU would otherwise take the whole machine's cores and memory.
void share_machine(Settings& settings, int64_t own_ranks, int64_t all_ranks) {
  LayoutSettings& layout = settings.layout;
  if (layout.device.value_or(layout.float32 ? Device::kCpu : default_device()) != Device::kCpu)
    return;
  layout.memory_fraction = resolve_budget(settings).memory_fraction * own_ranks / all_ranks;
  cpu_set_t cores;
  if (settings.node.threads > 0 || sched_getaffinity(0, sizeof(cores), &cores) != 0) return;
  settings.node.threads = std::max<int>(1, CPU_COUNT(&cores) / all_ranks);
}

void place_on_this_machine(std::vector<PlacedCell>& cells) {
  const int64_t all_ranks = ranks_of(cells);
  std::set<int> ports = {resolve_port(cells.back().invocation.settings)};
  int64_t earlier_ranks = 0;
  for (PlacedCell& cell : cells) {
    Endpoint& endpoint = cell.address.endpoint;
    if (!is_this_machine(endpoint.host)) {
      fail_input(
          "{}.urls names {}, which is not this machine: start it with srun and {} tasks, or start "
          "each cell on its own and put lockstep route in front",
          section_of(cell.address.role), endpoint.host, all_ranks);
    }
    if (all_ranks > kMostLocalRanks) {
      fail_input("{} ranks are too many for one machine: start them with srun", all_ranks);
    }
    // A file that was written for several machines gives them all one port.
    if (!ports.insert(endpoint.port).second) endpoint.port = 0;
    Settings& settings = cell.invocation.settings;
    settings.serve.host = endpoint.host;
    settings.serve.port = endpoint.port;
    settings.node.first_gpu += earlier_ranks;
    share_machine(settings, ranks_of(cell), all_ranks);
    cell.here = true;
    earlier_ranks += ranks_of(cell);
  }
}

// Every task checks every cell, so that all give the same refusal. `first` is the cell's first
// task.
void place_on_tasks(PlacedCell& cell, int first, const SlurmStep& step) {
  const auto ranks = static_cast<int>(ranks_of(cell));
  const std::span<const int> nodes = std::span(step.node_of_task).subspan(first, ranks);
  const int count = nodes.back() - nodes.front() + 1;
  const int each = ranks / count;
  const std::string& name = cell.invocation.name;
  for (int rank = 0; rank < ranks; ++rank) {
    if (ranks % count == 0 && nodes[rank] == nodes.front() + rank / each) continue;
    fail_input(
        "{} has the tasks {} to {}, which are spread unevenly over {} nodes: choose sizes, or an "
        "--ntasks-per-node, that give each of its nodes the same number",
        name, first, first + ranks - 1, count);
  }
  const Endpoint& endpoint = cell.address.endpoint;
  const std::string section = section_of(cell.address.role);
  if (endpoint.port == 0) {
    fail_input("under srun, {}.urls must give the first node and a port for each instance",
               section);
  }
  const int rank = step.task - first;
  cell.here = rank >= 0 && rank < ranks && rank % each == 0;
  if (!cell.here) return;
  if (rank == 0 && endpoint.host != step.node_name && !is_this_machine(endpoint.host)) {
    fail_input("{}.urls puts {} on {}, but its first task, {}, is on {}: list that node", section,
               name, endpoint.host, first, step.node_name);
  }

  Settings& settings = cell.invocation.settings;
  const bool spread = step.node_of_task.back() > 0;
  settings.serve.host =
      spread && rank == 0 ? address_for_other_nodes(endpoint.host) : endpoint.host;
  settings.serve.port = endpoint.port;
  settings.node.count = count;
  settings.node.rank = rank / each;
  const bool low = endpoint.port + kJoinPortOffset <= UINT16_MAX;
  const auto join_port =
      static_cast<uint16_t>(endpoint.port + (low ? kJoinPortOffset : -kJoinPortOffset));
  settings.node.leader = Endpoint{endpoint.host, join_port}.text();
  settings.node.first_gpu += step.task - step.first_task_on(nodes[rank]);
  share_machine(settings, each, std::ranges::count(step.node_of_task, nodes[rank]));
}

}  // namespace

std::vector<PlacedCell> list_cells(std::span<const Invocation> invocations) {
  std::vector<PlacedCell> cells;
  const bool replicas = invocations.front().role.empty();
  for (const Invocation& invocation : invocations) {
    (replicas ? add_replicas : add_instances)(invocation, cells);
  }
  if (cells.empty() || cells.back().address.role == CellRole::kPrefill) {
    fail_input("there is no decode cell: give generation_servers a num_instances of 1 or more");
  }
  return cells;
}

Placement place_cells(std::span<const Invocation> invocations) {
  Placement placement{list_cells(invocations)};
  std::vector<PlacedCell>& cells = placement.cells;
  const bool replicas = invocations.front().role.empty();
  const std::optional<SlurmStep> step = replicas ? std::nullopt : SlurmStep::current();
  if (!step) {
    place_on_this_machine(cells);
    return placement;
  }
  if (ranks_of(cells) != step->tasks()) {
    fail_input("srun has started {} tasks, but the cells have {} ranks: give --ntasks={}",
               step->tasks(), ranks_of(cells), ranks_of(cells));
  }
  int first = 0;
  for (PlacedCell& cell : cells) {
    place_on_tasks(cell, first, *step);
    first += ranks_of(cell);
  }
  placement.has_router = step->task == 0;
  return placement;
}

}  // namespace lockstep
