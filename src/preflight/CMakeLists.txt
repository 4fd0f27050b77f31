lockstep_library(preflight
  SOURCES agreement.cc checks.cc driver.cc gpu_checks.cc host_checks.cc machine.cc
          name_filter.cc network_checks.cc preflight.cc probe_process.cc probes.cc rdma_checks.cc text.cc
  USES lockstep_plan
  PRIVATE lockstep_net)

list(JOIN LOCKSTEP_GPU_CODE " " gpu_code)
target_compile_definitions(lockstep_preflight PRIVATE LOCKSTEP_GPU_CODE="${gpu_code}")
