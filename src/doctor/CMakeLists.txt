lockstep_library(commands
  SOURCES doctor.cc link_probe.cc links.cc meeting.cc reach.cc report.cc
  USES lockstep_preflight
  PRIVATE lockstep_comm)
