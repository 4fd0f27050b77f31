lockstep_library(program SOURCES program.cc USES lockstep_plan)
