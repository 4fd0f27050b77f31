lockstep_library(planner SOURCES assessment.cc plan.cc USES lockstep_fleet)
