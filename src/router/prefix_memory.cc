#include "router/prefix_memory.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace lockstep::router {

std::vector<uint64_t> prefix_hashes(const Request& request) {
  std::vector<uint64_t> hashes;
  uint64_t hash = hash_bytes(request.cache_salt);
  for (size_t at = 0; at + kBlockTokens <= request.prompt.size(); at += kBlockTokens) {
    const auto* block = reinterpret_cast<const char*>(&request.prompt[at]);
    hash = random_bits(hash, hash_bytes({block, kBlockTokens * sizeof(Token)}));
    hashes.push_back(hash);
  }
  return hashes;
}

void PrefixMemory::add(std::span<const uint64_t> hashes, int64_t capacity) {
  constexpr int64_t kMostBlocks = 1 << 20;  // 40 MB or so in each half.
  if (std::ssize(newer_) >= std::min(capacity / kBlockTokens, kMostBlocks)) {
    older_ = std::exchange(newer_, {});
  }
  newer_.insert(hashes.begin(), hashes.end());
}

// Prompts come and go whole, so whatever precedes a known block is known too.
int64_t PrefixMemory::known_tokens(std::span<const uint64_t> hashes) const {
  const auto known = [&](uint64_t hash) { return newer_.contains(hash) || older_.contains(hash); };
  return (std::ranges::partition_point(hashes, known) - hashes.begin()) * kBlockTokens;
}

void PrefixMemory::clear() {
  newer_ = {};
  older_ = {};
}

}  // namespace lockstep::router
