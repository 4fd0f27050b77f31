#pragma once

#include <cstdint>

namespace lockstep::router {

// Times are in seconds.
struct Policy {
  bool by_prefix = true;
  double cache_threshold = 0.3;  // A smaller share of a prompt is not worth going to a cell for.
  // A cell loses its claim to a prefix when it has both this many more requests than the least
  // loaded one, and this many times as many.
  int32_t balance_difference = 8;
  double balance_ratio = 1.5;

  double silence = 5;       // Until a cell is given up.
  double outage = 300;      // With no cell that can serve, until requests fail.
  double drain = 30;        // For open requests, when a cell is removed or the router stops.
  int32_t max_replays = 8;  // Of one request.
  bool await_all = false;   // Whether the first request waits for every cell, or only for one.
};

}  // namespace lockstep::router
