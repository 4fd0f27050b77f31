lockstep_library(sched SOURCES batch_log.cc job.cc lane.cc page_ledger.cc prefix_cache.cc scheduler.cc USES lockstep_plan)
