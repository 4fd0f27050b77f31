lockstep_library(sched
  SOURCES batch_log.cc borrowings.cc job.cc lane.cc loans.cc page_ledger.cc prefix_cache.cc
          scheduler.cc
  USES lockstep_plan)
