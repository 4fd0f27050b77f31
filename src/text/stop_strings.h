#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// A request's stop strings, prepared for searching. Copies share the tables, so each choice of a
// request costs only a few bytes for each string.
class StopStrings {
 public:
  StopStrings() = default;
  explicit StopStrings(std::vector<std::string> stops);  // Empty strings are ignored.
  StopStrings(std::initializer_list<std::string> stops) : StopStrings(std::vector(stops)) {}

 private:
  friend class StopScanner;

  // A Knuth-Morris-Pratt automaton. Its state is the length of the longest prefix of `text` that
  // ends the input so far.
  struct Pattern {
    std::string text;
    std::vector<uint32_t> borders;  // [i]: the longest proper prefix that ends text[0..i].

    uint32_t next(uint32_t state, char byte) const;
  };

  std::shared_ptr<const std::vector<Pattern>> patterns_;  // Longest first; null if there are none.
};

// Cuts a stream of text at the stop string that ends first; of two that end together, the longer.
// The work is linear in the text, however long the stop strings are.
class StopScanner {
 public:
  StopScanner(StopStrings stops, bool keep_stop);

  // Returns the text that can no longer be part of a stop string. After a match that is nothing.
  std::string push(std::string_view text);
  std::string finish();

  const std::optional<std::string>& matched() const { return matched_; }

 private:
  StopStrings stops_;
  std::vector<uint32_t> states_;  // One for each pattern.
  bool keep_stop_;
  std::string held_;
  std::optional<std::string> matched_;
};

}  // namespace lockstep
