lockstep_library(cluster
  SOURCES cache_budget.cc child_rank.cc dispatcher.cc follower.cc leader.cc mailbox.cc
          rendezvous.cc roster.cc socket.cc startup.cc stop_signal.cc supervisor.cc watchdog.cc
  USES lockstep_control lockstep_sched)
