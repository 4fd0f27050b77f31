add_executable(lockstep
  argument_reader.cc completion.cc config_file.cc help.cc main.cc option_index.cc parser.cc
  status.cc options/balancing.cc options/commands.cc options/common.cc options/readers.cc
  options/route.cc options/sglang.cc options/sglang_unused.cc options/speculation.cc
  options/trtllm.cc options/trtllm_unused.cc options/variables.cc options/vllm.cc
  options/vllm_unused.cc)
target_link_libraries(lockstep PRIVATE lockstep_commands PkgConfig::YAML)
