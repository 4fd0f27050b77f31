#include "doctor/doctor.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "backend/backend.h"
#include "config/resolve.h"
#include "doctor/reach.h"
#include "doctor/report.h"
#include "launch/membership.h"
#include "preflight/probes.h"

namespace lockstep {
namespace checkup {
namespace {

using preflight::Finding;
using preflight::Member;
using preflight::named;

constexpr double kLongestStepSeconds = 60;

NodeRendezvous::Options meeting_options(const Invocation& invocation) {
  const Settings& settings = invocation.settings;
  const Membership membership = membership_of(invocation);
  return {
      .node = membership.node,
      .nodes = resolve_node(settings).count,
      .leader = membership.leader.value_or(Endpoint{}),
      .version = membership.build,
      .credentials = membership.credentials,
      .join_limit = from_seconds(membership.join_seconds),
      .step_limit = from_seconds(std::min(settings.failures.policy.watchdog, kLongestStepSeconds))};
}

// Unlike serve, it takes GPUs that this build cannot use too: another engine may.
Member examine_this_node(const Settings& settings, const NodeRendezvous::Options& options) {
  Member own{.node = options.node, .machine = preflight::read_machine(settings.node.system_root)};
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool hidden = visible != nullptr && (visible[0] == '\0' || visible[0] == '-');
  const std::optional<Device> device = settings.layout.device;
  own.job.gpus = own.machine.simulated ||
                 (device ? *device == Device::kCuda : own.machine.shows_gpus && !hidden);
  own.cuda_build = built_with_cuda();
  own.job.nodes = options.nodes;
  preflight::probe_drivers(own.machine, own.job.gpus, options.step_limit);
  own.job.local_ranks = std::max(1, static_cast<int32_t>(own.machine.gpus.items.size()));
  return own;
}

void check_nodes(NodeRendezvous& meeting, const Member& own, Report& report) {
  for (auto& [node, member] : meeting.exchange(own, "describing itself")) {
    member.node = node;
    report.members.push_back(std::move(member));
  }
  const Finding name = named("leader name", check_leader_name(meeting));
  for (const auto& [node, finding] : meeting.exchange(name, "resolving the leader's name")) {
    report.add(finding, node);
  }
  for (const auto& [node, cuda_build, machine, job] : report.members) {
    for (const Finding& finding : check_machine(machine, job, preflight::Scope::kEverything)) {
      report.add(finding, node);
    }
  }
  if (report.members.size() == 1) return;
  for (const Finding& finding : compare_members(report.members)) report.add(finding);
}

// Whether every node reaches every other.
bool check_reach(NodeRendezvous& meeting, Report& report) {
  const auto add = [&](Finding finding, std::optional<int> node = {}) {
    report.add(named("reachability", std::move(finding)), node);
  };
  if (report.members.size() == 1) {
    add(preflight::not_checked("there is no other node"));
    return true;
  }
  const std::vector<FailedConnection> blockages = find_blockages(meeting);
  for (const FailedConnection& blockage : blockages) add(blockage.finding, blockage.from);
  if (blockages.empty()) {
    add(meeting.present().size() == report.members.size()
            ? preflight::passed("every node has echoed 1 MiB to every other")
            : preflight::not_checked("a node was lost"));
  }
  return blockages.empty();
}

void check_links(NodeRendezvous& meeting, bool reachable, Report& report) {
  const auto add = [&](Finding finding) { report.add(named("transport", std::move(finding))); };
  const auto with_gpus = [](const Member& each) {
    return each.job.gpus && !each.machine.simulated;
  };
  const auto working = [](const Member& each) {
    return each.cuda_build && !each.machine.gpus.items.empty();
  };
  std::vector<Member> members = report.members;
  std::erase_if(members,
                [&](const Member& each) { return !meeting.present().contains(each.node); });
  report.on_gpus = std::ranges::any_of(members, with_gpus);
  if (!reachable) {
    add(preflight::not_checked("the nodes must reach each other first"));
  } else if (report.on_gpus && !std::ranges::all_of(members, working)) {
    add(preflight::not_checked("NCCL needs a working GPU and a CUDA build on every node"));
  } else {
    report.links = measure_links(meeting, members, report.on_gpus);
    for (const Finding& finding : judge_links(report.links, report.on_gpus)) add(finding);
  }
}

Report examine(const Invocation& invocation) {
  NodeRendezvous meeting(meeting_options(invocation));
  Member own = examine_this_node(invocation.settings, meeting.options());
  meeting.join();
  own.job.address = meeting.address();
  Report report;
  check_nodes(meeting, own, report);
  check_links(meeting, check_reach(meeting, report), report);
  for (const Finding& trouble : meeting.troubles()) report.add(named("members", trouble));
  if (meeting.troubles().empty() && meeting.options().nodes > 1) {
    report.add(named("members", preflight::passed("every node took part to the end")));
  }
  return report;
}

}  // namespace
}  // namespace checkup

int doctor(const Invocation& invocation) {
  const checkup::Report report = checkup::examine(invocation);
  write_all(STDOUT_FILENO, invocation.settings.json ? report.json() : report.text(),
            "standard output");
  return report.count(preflight::Status::kFail) == 0 ? 0 : 1;
}

}  // namespace lockstep
