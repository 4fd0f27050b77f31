# Reading flags needs no backend or server, so it is a library of its own.
lockstep_library(options
  SOURCES batch_file.cc config_file.cc help.cc invocation.cc option.cc option_index.cc resolve.cc
          options/commands.cc options/common.cc options/sglang.cc options/trtllm.cc
          options/variables.cc options/vllm.cc
  USES lockstep_cluster
  PRIVATE PkgConfig::YAML)

add_executable(lockstep
  generate.cc launch.cc main.cc membership.cc serve.cc
  plan/assessment.cc plan/plan.cc)
target_link_libraries(lockstep PRIVATE lockstep_api lockstep_options lockstep_preflight lockstep_worker)
add_subdirectory(bench)
add_subdirectory(doctor)
set_source_files_properties(launch.cc PROPERTIES
  COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
