lockstep_library(doctor
  SOURCES doctor.cc link_probe.cc links.cc meeting.cc reach.cc report.cc
  USES lockstep_launch lockstep_preflight
  PRIVATE lockstep_backend lockstep_comm)
