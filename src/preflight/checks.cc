#include "preflight/checks.h"

namespace lockstep::preflight {

std::vector<Finding> check_machine(const Machine& machine, const Job& job, Scope scope) {
  struct Check {
    const char* name;
    Finding (*run)(const Machine&, const Job&);
    bool used;
  };
  const bool spread = job.nodes > 1;
  const bool nccl = job.gpus && (spread || job.local_ranks > 1);
  const std::initializer_list<Check> checks = {
      {"interface", check_interface, spread},
      {"host name", check_host_name, false},
      {"nccl interface", check_nccl_interface, nccl},
      {"ucx devices", check_ucx_devices, spread && !job.gpus},
      {"shared memory", check_shared_memory, nccl},
      {"limits", check_limits, nccl},
      {"nccl settings", check_nccl_settings, nccl},
      {"rdma adapters", check_rdma_adapters, nccl && spread},
      {"roce gid", check_roce_gid, nccl && spread},
      {"locked memory", check_locked_memory, spread},
      {"gpudirect", check_gpudirect, nccl && spread},
      {"gpus", check_gpus, job.gpus},
      {"gpu code", check_gpu_code, job.gpus && !machine.gpu_code.empty()},
      {"nvlink fabric", check_fabric, nccl},
      {"imex", check_imex, may_use_fabric(machine, job)}};

  std::vector<Finding> findings;
  for (const Check& check : checks) {
    if (!check.used && scope == Scope::kWhatTheJobUses) continue;
    Finding finding = named(check.name, check.run(machine, job));
    if (!check.used && finding.status == Status::kFail) {
      finding.status = Status::kWarn;
      finding.detail += " (this job does not need it)";
    }
    findings.push_back(std::move(finding));
  }
  return findings;
}

}  // namespace lockstep::preflight
