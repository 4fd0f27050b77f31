#pragma once

#include <optional>
#include <string>

#include "base/wire.h"
#include "preflight/probe_process.h"

namespace lockstep::checkup {

struct LinkSpeed {
  double latency_us = 0;        // For both ends to trade 8 bytes.
  double bytes_per_second = 0;  // Each way, with both sending at once.

  LOCKSTEP_WIRE_FIELDS(latency_us, bytes_per_second)
};

// One of the two ranks of a link.
struct ProbeSetup {
  int side = 0;            // 0 or 1.
  std::optional<int> gpu;  // With one, the transport is NCCL; otherwise it is UCX.
  bool same_node = false;
  bool same_gpu = false;
  std::string address;
  Milliseconds deadline{0};
};

// The work of a ProbeProcess. It sends its transport's address, receives the other side's, and
// sends a LinkSpeed. Throws if the transport fails or delivers wrong data.
void probe_link(const ProbeSetup& setup, preflight::ProbeProcess::Parent& parent);

}  // namespace lockstep::checkup
