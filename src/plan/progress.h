#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace lockstep {

// The phases of start-up, in order. The leader begins one when every rank has finished the last.
enum class Phase : uint8_t {
  kJoin,
  kVerify,
  kPreflight,
  kConnect,
  kRehearse,
  kLoad,
  kCapture,
  kReady
};

std::string_view name_of(Phase phase);

inline constexpr int32_t kNoOp = -1;

// A rank's position, in memory that its supervisor owns, so that it can still be read when the
// rank has crashed or frozen. It starts a page of its own, which a device may map: kernels store
// to `step` and `op` as plain integers.
struct Progress {
  std::atomic<int64_t> step = 0;
  std::atomic<int32_t> op = kNoOp;  // The op last begun, as an index into the rank's Program.
  std::atomic<int64_t> steps_done = 0;
  std::atomic<int64_t> bytes_loaded = 0;
  std::atomic<int64_t> bytes_to_load = 0;
};

static_assert(std::atomic<int64_t>::is_always_lock_free);

}  // namespace lockstep
