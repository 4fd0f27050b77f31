#pragma once

#include <string>

namespace lockstep {

// For `lockstep bench --url`, which loads a running server.
struct LoadSettings {
  std::string url;
  bool chat = false;
  int token_ids = 0;  // If not 0, prompts are ids below this rather than words.
  int requests = 200;
  int concurrency = 32;
  double rate = 0;  // Requests a second; 0 sends each as soon as there is room.
  int patience_seconds = 600;

  bool operator==(const LoadSettings&) const = default;
};

}  // namespace lockstep
