#pragma once

#include <chrono>
#include <string>

namespace lockstep {

// What huggingface_hub's environment variables say, with its defaults.
struct HubSettings {
  std::string endpoint;  // With no slash at its end.
  std::string token;
  std::string cache;
  std::string certificates;  // Empty for the system's.
  bool offline = false;
  // How long the hub may be silent: when asked about a file, and while it sends one.
  std::chrono::seconds describe_timeout{};
  std::chrono::seconds download_timeout{};

  static HubSettings from_environment();
};

}  // namespace lockstep
