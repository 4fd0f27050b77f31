# The folders from this one to planner form one library: most of what each would cost to compile is
# the same headers.
lockstep_library(commands
  SOURCES balancing.cc flag_outcomes.cc invocation.cc option.cc peer_choice.cc problems.cc
          resolve.cc smaller_layout.cc speculation.cc
  USES lockstep_cluster)
