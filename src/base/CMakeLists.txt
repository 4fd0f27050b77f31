lockstep_library(base
  SOURCES channel.cc child_process.cc crypto.cc descriptor_socket.cc dtype.cc error.cc file.cc
          json.cc log.cc
          progress_bar.cc shared_library.cc shared_memory.cc site_settings.cc soft_limits.cc stop_signal.cc
          strings.cc units.cc wire.cc
  USES fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE OpenSSL::Crypto spdlog::spdlog PkgConfig::XXHASH ${CMAKE_DL_LIBS})
