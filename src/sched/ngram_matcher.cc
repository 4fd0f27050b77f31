#include "sched/ngram_matcher.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/random.h"

namespace lockstep {
namespace {

constexpr size_t kFewestHashes = 1 << 10;
constexpr size_t kMostHashes = 1 << 16;
constexpr int kMostCandidates = 32;

}  // namespace

void NgramMatcher::read(std::span<const Token> tokens) {
  if (latest_.empty()) {
    latest_.resize(std::clamp(std::bit_ceil(tokens.size()), kFewestHashes, kMostHashes));
  }
  for (size_t place = earlier_.size(); place < tokens.size(); ++place) {
    const bool can_match = std::cmp_greater_equal(place, shortest_);
    earlier_.push_back(
        can_match ? std::exchange(latest_like(tokens, place), static_cast<int32_t>(place)) : 0);
    length_ = length_ > 0 && tokens[source_++] == tokens[place] ? length_ + 1 : 0;
  }
  if (length_ == 0 && std::ssize(tokens) > shortest_) search(tokens);
}

int32_t& NgramMatcher::latest_like(std::span<const Token> tokens, size_t end) {
  uint64_t hash = 0;
  for (const Token token : tokens.first(end).last(shortest_)) hash = random_bits(hash, token);
  return latest_[hash & (latest_.size() - 1)];
}

void NgramMatcher::search(std::span<const Token> tokens) {
  int32_t place = latest_like(tokens, tokens.size());
  for (int tried = 0; place > 0 && tried < kMostCandidates; ++tried, place = earlier_[place]) {
    int32_t length = 0;
    while (length < std::min(place, longest_) &&
           tokens[place - 1 - length] == tokens[tokens.size() - 1 - length]) {
      ++length;
    }
    if (length < shortest_ || length <= length_) continue;
    length_ = length;
    source_ = place;
  }
}

}  // namespace lockstep
