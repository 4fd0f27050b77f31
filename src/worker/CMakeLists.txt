lockstep_library(worker SOURCES slot_table.cc USES lockstep_program)
