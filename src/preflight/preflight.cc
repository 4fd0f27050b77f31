#include "preflight/preflight.h"

#include "base/error.h"
#include "base/list.h"
#include "base/log.h"
#include "preflight/checks.h"
#include "preflight/probes.h"

namespace lockstep::preflight {

std::vector<Finding> check_node(const Layout& layout, const LocalNode& local) {
  constexpr Milliseconds kProbeLimit{10'000};
  Machine machine = read_machine(local.system_root);
  const Job job{.gpus = layout.device == Device::kCuda || machine.simulated,
                .nodes = layout.nodes,
                .local_ranks = static_cast<int>(layout.ranks_of_node(local.node).size()),
                .first_gpu = local.first_gpu,
                .address = local.address};
  if (!machine.simulated && job.gpus) {
    // A driver that fails is left to the ranks to report: it may only have been slow to start.
    machine.gpus.items = probe_gpu_models(kProbeLimit).items;
  }
  if (!machine.simulated && !machine.imex.channel && may_use_fabric(machine, job)) {
    machine.fabric = probe_fabric(kProbeLimit);
  }
  return check_machine(machine, job, Scope::kWhatTheJobUses);
}

void enforce(std::span<const Finding> findings) {
  std::vector<std::string> failures;
  for (const Finding& finding : findings) {
    const std::string text = fmt::format("{}: {}. {}", finding.check, finding.detail, finding.fix);
    if (finding.status == Status::kWarn) log::warning("{}", text);
    if (finding.status == Status::kFail) failures.push_back(text);
  }
  if (!failures.empty()) fail(ErrorKind::kSystem, "{}", join(failures, " Also, "));
}

}  // namespace lockstep::preflight
