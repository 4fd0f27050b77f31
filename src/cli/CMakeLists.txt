# Reading flags needs no backend or server, so it is a library of its own.
lockstep_library(options
  SOURCES argument_reader.cc completion.cc config_file.cc help.cc option_index.cc parser.cc
          options/balancing.cc options/commands.cc options/common.cc options/readers.cc options/route.cc
          options/sglang.cc options/sglang_unused.cc options/speculation.cc
          options/trtllm.cc options/trtllm_unused.cc
          options/variables.cc options/vllm.cc options/vllm_unused.cc
  USES lockstep_config lockstep_text
  PRIVATE PkgConfig::YAML)

add_executable(lockstep main.cc status.cc)
target_link_libraries(lockstep PRIVATE lockstep_commands lockstep_options)
