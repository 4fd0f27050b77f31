lockstep_library(config
  SOURCES balancing.cc flag_outcomes.cc invocation.cc option.cc peer_choice.cc problems.cc
          resolve.cc smaller_layout.cc speculation.cc
  USES lockstep_cluster)
