#pragma once

#include <cstdint>

#include "base/wire.h"

namespace lockstep {

// The most ranks of a group that communicates through peer memory.
inline constexpr int kMostPeers = 8;
inline constexpr int64_t kMostFusedSumBytes = 4 << 20;

// What GPU ranks do by writing into each other's memory. All else goes through the transport.
struct PeerPaths {
  bool all_reduce = false;  // Those of a lane, up to kMostFusedSumBytes.
  // An all-to-all is device-initiated in the steps where no rank has more rows than this to send.
  int32_t exchange_rows = 0;
  bool fp8_dispatch = false;

  bool exchanges() const { return exchange_rows > 0; }
  bool any() const { return all_reduce || exchanges(); }

  LOCKSTEP_WIRE_FIELDS(all_reduce, exchange_rows, fp8_dispatch)
};

}  // namespace lockstep
