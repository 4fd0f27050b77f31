lockstep_library(router
  SOURCES address.cc cell_dialer.cc link_server.cc messages.cc model_card.cc prefix_memory.cc cell_pool.cc
          router.cc served_link.cc request_router.cc
  USES lockstep_api lockstep_net)
