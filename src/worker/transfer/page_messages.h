#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/transfer/plane_map.h"

// What a PageFetcher and a PageServer say to each other.
namespace lockstep {

// It reaches a decode cell through the leaders, once that has shown the join token.
struct PageServerAddress {
  uint16_t port = 0;
  std::string secret;  // New with each process, so no read is answered from another epoch.
  std::vector<PlaneShare> shares;

  LOCKSTEP_WIRE_FIELDS(port, secret, shares)
};

// The answer is the patches' bytes, end to end, followed by `serial`. A bad one closes the link.
struct PageRead {
  int64_t serial = 0;
  std::string secret;
  std::vector<Patch> patches;

  LOCKSTEP_WIRE_FIELDS(serial, secret, patches)
};

}  // namespace lockstep
