lockstep_test(api SOURCES link_test.cc request_router_test.cc storm_test.cc USES lockstep_router)
