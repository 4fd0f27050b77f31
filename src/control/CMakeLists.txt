lockstep_library(control
  SOURCES injection.cc rehearsed_ops.cc weight_files.cc
  USES lockstep_model lockstep_program)
