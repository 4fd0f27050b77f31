lockstep_test(router SOURCES link_test.cc request_router_test.cc storm_test.cc ../api/harness.cc
              USES lockstep_router)
