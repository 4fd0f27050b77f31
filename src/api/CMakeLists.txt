lockstep_library(api
  SOURCES chat.cc chat_prompt.cc completions.cc field.cc front.cc generate.cc generation.cc http.cc
          http_server.cc info.cc json_writer.cc metrics.cc offline.cc openai_writer.cc
          order_reader.cc responses.cc routes.cc sequence.cc server.cc
  USES lockstep_plan lockstep_text
  PRIVATE PkgConfig::PROMETHEUS)
target_include_directories(lockstep_api SYSTEM PRIVATE ${BOOST_INCLUDE_DIR})
