lockstep_test(router SOURCES link_test.cc switchboard_test.cc ../api/harness.cc USES lockstep_router)
