#pragma once

#include <cstdint>
#include <span>
#include <unordered_set>
#include <vector>

#include "plan/request.h"

namespace lockstep::router {

inline constexpr int kBlockTokens = 16;

// For each whole block of the prompt, a hash of the salt and of all tokens up to the block's end.
std::vector<uint64_t> prefix_hashes(const Request& request);

// A guess at what one cell's prefix cache holds: the prompts that it was last given. A wrong guess
// costs time and nothing else.
class PrefixMemory {
 public:
  // It keeps at least the latest `capacity` tokens, and at most about twice as many.
  void add(std::span<const uint64_t> hashes, int64_t capacity);
  int64_t known_tokens(std::span<const uint64_t> hashes) const;
  void clear();

 private:
  // Forgetting the older half at once needs no list of uses.
  std::unordered_set<uint64_t> newer_;
  std::unordered_set<uint64_t> older_;
};

}  // namespace lockstep::router
