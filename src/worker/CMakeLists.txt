lockstep_library(worker
  SOURCES executor.cc rank.cc rank_process.cc rehearsal.cc slot_table.cc
  USES lockstep_backend lockstep_comm lockstep_control)
