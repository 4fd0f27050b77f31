#include <cstdlib>
#include <exception>

#include "cluster/scenario.h"
#include "cluster/timeline.h"

int main(int argc, char** argv) {
  using namespace lockstep::test;
  if (argc != 3) {
    fmt::print(stderr, "usage: simulate FIRST_SEED COUNT, from the root of the repository\n");
    return 2;
  }
  const uint64_t first = std::strtoull(argv[1], nullptr, 10);
  const uint64_t count = std::strtoull(argv[2], nullptr, 10);
  Census census;
  uint64_t digest = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    std::string failure;
    try {
      digest = lockstep::mix_bits(digest ^ run_scenario(seed, count == 1, census));
      continue;
    } catch (const Violation& violation) {
      failure = violation.what;
    } catch (const std::exception& error) {
      failure = error.what();
    }
    fmt::print("seed {} fails: {}\nreplay it with: simulate {} 1\n", seed, failure, seed);
    return 1;
  }
  for (const auto& [what, times] : census) fmt::print("{:9} {}\n", times, what);
  fmt::print("{} seeds pass; digest {:016x}\n", count, digest);
  return 0;
}
