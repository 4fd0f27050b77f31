lockstep_library(doctor
  SOURCES link_probe.cc links.cc meeting.cc reach.cc report.cc
  USES lockstep_cluster lockstep_preflight
  PRIVATE lockstep_comm)

target_sources(lockstep PRIVATE doctor.cc)
target_link_libraries(lockstep PRIVATE lockstep_doctor)
