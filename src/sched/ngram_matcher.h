#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/ids.h"

namespace lockstep {

// Finds an earlier place in a growing list of tokens that ends as the list does, and follows it for
// as long as the list does. A token costs a constant time: places are chained by a hash of the
// tokens before them, as in a compressor.
class NgramMatcher {
 public:
  // A match has at least `shortest` tokens. Of those with `longest` or more, the latest is taken.
  NgramMatcher(int32_t shortest, int32_t longest) : shortest_(shortest), longest_(longest) {}

  // `tokens` begins with those of the call before.
  void read(std::span<const Token> tokens);
  size_t tokens_read() const { return earlier_.size(); }

  int32_t length() const { return length_; }  // Of the match; 0 if there is none.
  // The token that the match suggests so far beyond the end. `tokens` are those read. Where the
  // match runs into the end, it repeats itself.
  Token guess(std::span<const Token> tokens, int32_t beyond) const {
    return tokens[source_ + beyond % (std::ssize(tokens) - source_)];
  }

 private:
  int32_t& latest_like(std::span<const Token> tokens, size_t end);
  void search(std::span<const Token> tokens);

  int32_t shortest_;
  int32_t longest_;
  // A place is the index of the token after a possible match, and 0 stands for none.
  std::vector<int32_t> latest_;   // By hash.
  std::vector<int32_t> earlier_;  // By place: the one before it with the same hash.
  int32_t source_ = 0;            // The place of the match.
  int32_t length_ = 0;
};

}  // namespace lockstep
