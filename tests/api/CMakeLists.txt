lockstep_test(api SOURCES grammar_test.cc harness.cc server_test.cc USES lockstep_api)
