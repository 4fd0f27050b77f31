lockstep_library(commands
  SOURCES bench.cc loopback.cc rehearsal.cc rehearse.cc report.cc runner.cc synthetic_routing.cc
  USES lockstep_worker)
