lockstep_library(preflight
  SOURCES agreement.cc checks.cc driver.cc gpu_checks.cc gpu_code.cc host_checks.cc machine.cc
          name_filter.cc network_checks.cc preflight.cc probe_process.cc probes.cc rdma_checks.cc text.cc
  USES lockstep_plan
  PRIVATE lockstep_net)

list(JOIN LOCKSTEP_GPU_CODE " " gpu_code)
set_source_files_properties(gpu_code.cc PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_GPU_CODE="${gpu_code}")
