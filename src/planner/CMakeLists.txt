lockstep_library(commands SOURCES assessment.cc plan.cc)
