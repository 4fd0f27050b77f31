lockstep_library(sched SOURCES job.cc lane.cc page_ledger.cc scheduler.cc USES lockstep_plan)
