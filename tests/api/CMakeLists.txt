lockstep_test(api SOURCES harness.cc server_test.cc USES lockstep_api)
