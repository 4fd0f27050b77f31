lockstep_library(router
  SOURCES address.cc dial.cc link_server.cc messages.cc model_card.cc prefix_memory.cc roll.cc
          router.cc served_link.cc switchboard.cc
  USES lockstep_api lockstep_cluster)
