# The leader's decisions: no clock, thread, socket or file.
lockstep_library(coordinator
  SOURCES cache_budget.cc coordinator.cc coordinator_commands.cc coordinator_incidents.cc
          coordinator_nodes.cc coordinator_trainer.cc coordinator_transfers.cc dispatcher.cc download_watch.cc
          incident_record.cc rank_table.cc stage_joiner.cc startup.cc trainer_session.cc verdict.cc watchdog.cc
  USES lockstep_control lockstep_sched)

lockstep_library(cluster
  SOURCES child_rank.cc download_reporter.cc facts.cc follower.cc incident_file.cc keepers.cc leader.cc
          receivers.cc rendezvous.cc leader_watchdog.cc shape_finder.cc supervisor.cc
          transfer/decode_links.cc transfer/prefill_links.cc
  USES lockstep_coordinator lockstep_net
  PRIVATE ${CMAKE_DL_LIBS})

# GCC 12 takes the members of a variant within a variant for uninitialised when it moves them.
foreach(target lockstep_coordinator lockstep_cluster)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endforeach()
