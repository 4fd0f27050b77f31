lockstep_test(api
  SOURCES access_test.cc fields_test.cc grammar_test.cc harness.cc http_test.cc metrics_test.cc server_test.cc tool_call_test.cc
  USES lockstep_api)
