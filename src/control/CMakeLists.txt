lockstep_library(control
  SOURCES injection.cc rehearsed_ops.cc
  USES lockstep_model lockstep_program)
