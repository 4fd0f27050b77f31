#pragma once

#include "base/file.h"

namespace lockstep::test {

// The one reason for which CI lets a test skip. The skip's message must hold these words.
inline constexpr const char* kNoGpu = "this machine has no GPU";

// It asks no driver, so a backend that fails to start is never taken for a missing GPU.
inline bool machine_has_gpu() {
  return file_exists("/dev/nvidiactl");
}

}  // namespace lockstep::test
