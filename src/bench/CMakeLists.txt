lockstep_library(bench
  SOURCES bench.cc loopback.cc rehearsal.cc rehearse.cc report.cc runner.cc synthetic_routing.cc
  USES lockstep_launch lockstep_worker)
