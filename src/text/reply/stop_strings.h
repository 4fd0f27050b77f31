#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::reply {

// Cuts a stream of text at the stop string that ends first; of two that end together, the longer.
// The work is linear in the text, however long the stop strings are.
class StopStrings {
 public:
  StopStrings(std::vector<std::string> stops, bool keep_stop);

  // Returns the text that can no longer be part of a stop string. After a match that is nothing.
  std::string push(std::string_view text);
  std::string finish();

  const std::optional<std::string>& matched() const { return matched_; }

 private:
  // A Knuth-Morris-Pratt automaton.
  struct Search {
    std::string stop;
    std::vector<uint32_t> borders;  // [i]: the longest proper prefix that ends stop[0..i].
    uint32_t matched = 0;           // The longest prefix that ends the text so far.

    void advance(char byte);
  };

  std::vector<Search> searches_;  // Longest first.
  bool keep_stop_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace lockstep::reply
