#pragma once

#include <string>

namespace lockstep {

// For `lockstep bench --url`, which loads a running server.
struct LoadSettings {
  std::string url;
};

}  // namespace lockstep
