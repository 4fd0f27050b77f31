#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/wire.h"
#include "plan/layout.h"

// What a rank asks of its keeper, over a DescriptorSocket. The supervisor makes one for each new
// process of the rank, and sends the keeper its end.
namespace lockstep {

inline constexpr int kKeeperSupervisorFd = 3;

// Creates the arena unless the keeper has it. The answer carries its descriptor, and then that of
// its label: zeroed shared memory in which ranks record what the arena holds.
struct OpenArena {
  uint64_t key = 0;  // A hash of all that decides its contents.
  Device device = Device::kCpu;
  int32_t gpu = 0;
  int64_t bytes = 0;
  int64_t label_bytes = 0;

  bool operator==(const OpenArena&) const = default;
  LOCKSTEP_WIRE_FIELDS(key, device, gpu, bytes, label_bytes)
};

// Frees every other arena.
struct RetainArenas {
  std::vector<uint64_t> keys;

  LOCKSTEP_WIRE_FIELDS(keys)
};

using KeeperRequest = std::variant<OpenArena, RetainArenas>;

struct KeeperAnswer {
  std::string error;  // Empty on success.

  LOCKSTEP_WIRE_FIELDS(error)
};

}  // namespace lockstep
