#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/page_ticket.h"
#include "worker/transfer/plane_map.h"

// What a PageFetcher and a PageServer say to each other. UCX does not tell a listener that a
// connection is ready, so the fetcher's first message, of any content, asks for the challenge of
// the handshake. After that come PageReads and their answers.
namespace lockstep {

// It reaches a decode cell through the leaders, once those have been through their own handshake.
struct PageServerAddress {
  uint16_t port = 0;
  std::string secret;  // For the handshake. It is random, and new with each process.
  std::vector<PlaneShare> shares;

  LOCKSTEP_WIRE_FIELDS(port, secret, shares)
};

inline constexpr int kReadsInFlight = 4;  // On each link.

// The answer is a piece with this serial, which has the slices' bytes end to end, or a ReadRefused.
struct PageRead {
  int64_t serial = 0;
  std::optional<PageTicket> ticket;  // None repeats the link's previous one.
  std::vector<PageSlice> slices;     // The page of each is an index into the ticket's pages.

  LOCKSTEP_WIRE_FIELDS(serial, ticket, slices)
};

// The link stays open, since other requests' reads share it.
struct ReadRefused {
  int64_t serial = 0;
  std::string reason;

  LOCKSTEP_WIRE_FIELDS(serial, reason)
};

}  // namespace lockstep
