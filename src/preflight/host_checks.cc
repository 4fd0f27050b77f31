#include <fmt/core.h>

#include <algorithm>

#include "base/units.h"
#include "preflight/checks.h"
#include "preflight/text.h"

namespace lockstep::preflight {

Finding check_shared_memory(const Machine& machine, const Job& /*job*/) {
  constexpr int64_t kAdvised = int64_t{1} << 30;  // By NCCL's manual.
  constexpr int64_t kHopeless = int64_t{1} << 20;
  if (!machine.shared_bytes) return not_checked("there is no /dev/shm");
  const int64_t bytes = *machine.shared_bytes;
  const std::string detail = bytes == kUnlimited
                                 ? "/dev/shm has no limit"
                                 : fmt::format("/dev/shm has room for {}", format_bytes(bytes));
  if (bytes < kAdvised) {
    return {bytes < kHopeless ? Status::kFail : Status::kWarn,
            detail + ", and NCCL should have 1 GiB",
            "Docker: --shm-size=1g. Kubernetes: mount an emptyDir with medium: Memory there."};
  }
  if (machine.loses_ipc) {
    return warned("systemd may delete the files in /dev/shm under a Slurm job",
                  "Set RemoveIPC=no in /etc/systemd/logind.conf and restart systemd-logind.");
  }
  return passed(detail);
}

Finding check_limits(const Machine& machine, const Job& job) {
  if (!machine.open_files) return not_checked("/proc/self/limits cannot be read");
  // A rank holds a few sockets for each peer in each communicator.
  const int64_t wanted = std::max(4096, 64 * job.nodes * job.local_ranks);
  const std::string files = fmt::format("a process may open {} files", *machine.open_files);
  if (*machine.open_files < wanted) {
    return warned(fmt::format("{}, and this job should have {}", files, wanted),
                  "Raise the hard limit: --ulimit nofile=131072, or LimitNOFILE=131072.");
  }
  if (machine.stack_bytes == kUnlimited && machine.nccl_version > 0 &&
      machine.nccl_version < 22800) {
    return warned("the stack is unlimited, which leaves the threads of NCCL before 2.28 only 2 MiB",
                  "Run ulimit -s 8192 on every node.");
  }
  return passed(files);
}

Finding check_nccl_settings(const Machine& machine, const Job& /*job*/) {
  const SiteSetting* blocking = machine.variable("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && !blocking->value.empty() && blocking->value != "0") {
    return failed(blocking->text() + " lets NCCL wait for a lost rank forever", "Remove it.");
  }
  if (!machine.value_of("NCCL_COMM_ID").empty()) {
    return failed(machine.variable("NCCL_COMM_ID")->text() + " gives every group one identity",
                  "Remove it.");
  }
  const std::optional<int64_t> timeout = number_in(machine.value_of("NCCL_IB_TIMEOUT"));
  if (timeout && (*timeout == 0 || *timeout > 31)) {
    return warned(machine.variable("NCCL_IB_TIMEOUT")->text() + " means that RDMA never gives up",
                  "Remove it, or choose a value from 1 to 31.");
  }
  const auto count = std::ranges::count_if(
      machine.variables, [](const SiteSetting& entry) { return entry.name.starts_with("NCCL_"); });
  return passed(fmt::format("{} set, and none that makes a wait endless", count));
}

}  // namespace lockstep::preflight
