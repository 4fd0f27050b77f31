lockstep_test(api
  SOURCES access_test.cc fields_test.cc grammar_masks_test.cc grammar_test.cc harness.cc http_test.cc
          messages_test.cc metrics_test.cc responses_test.cc server_test.cc tool_call_test.cc
  USES lockstep_api)

add_executable(grammar_probe grammar_probe.cc)
target_link_libraries(grammar_probe PRIVATE lockstep_api)
