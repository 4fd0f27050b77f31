#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace lockstep::test {

// How often each thing has happened.
using Census = std::map<std::string, int64_t>;

// Runs the real Coordinator, with its scheduler, ledger, start-up machine and diagnosis, through a
// random layout, requests and faults. Throws a Violation at the first thing that is wrong.
// Returns a digest of all that the leader did, which depends on the seed alone.
uint64_t run_scenario(uint64_t seed, bool verbose, Census& census);

}  // namespace lockstep::test
