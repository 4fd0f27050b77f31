lockstep_library(base
  SOURCES channel.cc child_process.cc crypto.cc descriptor_socket.cc dtype.cc error.cc file.cc
          json.cc log.cc
          progress_bar.cc shared_library.cc shared_memory.cc site_settings.cc soft_limits.cc stop_signal.cc
          strings.cc units.cc wire.cc
  USES fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE OpenSSL::Crypto spdlog::spdlog PkgConfig::XXHASH ${CMAKE_DL_LIBS})

# Unoptimised, its loops would take a third of the op suite's time under a sanitizer.
if(LOCKSTEP_PRECOMPILE)
  set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
endif()
