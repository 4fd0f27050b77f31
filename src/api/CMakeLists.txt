lockstep_library(api
  SOURCES access.cc chat.cc chat_prompt.cc completions.cc field.cc front.cc generate.cc generation.cc http.cc
          http_connection.cc http_server.cc info.cc json_writer.cc kv_event_publisher.cc
          metrics.cc offline.cc
          openai_writer.cc pending_responses.cc request_reader.cc routes.cc sequence.cc server.cc
          command_routes.cc routed_experts.cc trainer_calls.cc unsupported_fields.cc worker_routes.cc
          agents/block_writer.cc agents/chat_translation.cc agents/messages_reader.cc
          agents/messages_writer.cc agents/packed_reasoning.cc agents/responses_reader.cc
          agents/responses_writer.cc
  USES lockstep_plan lockstep_text
  PRIVATE PkgConfig::PROMETHEUS PkgConfig::UTF8PROC loaded_headers)
target_include_directories(lockstep_api SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
# Boost 1.74 does not detect Clang's standard coroutines.
target_compile_definitions(lockstep_api PRIVATE BOOST_ASIO_HAS_CO_AWAIT BOOST_ASIO_HAS_STD_COROUTINE)
target_sources(lockstep_api PRIVATE status_page.cc)
lockstep_embed(lockstep_api status_page.html)
add_subdirectory(grammar)
