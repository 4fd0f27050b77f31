#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "api/grammar/budget.h"
#include "api/grammar/network.h"

namespace lockstep::grammar {

// All that matters about the bytes read so far. An id that is not valid means that they begin no
// match.
using ParseState = Id<struct ParseStateTag>;

// An Earley parser, which takes any context-free grammar, made into an automaton on the fly. Equal
// Earley sets are one state and transitions are remembered, so a step that has been taken before,
// by any request, is one look into a table.
//
// OverBudget leaves it sound, and it keeps the states that it has found until then.
class Parser {
 public:
  explicit Parser(const Network& network) : network_(network) {}

  ParseState start(Budget& budget);
  // The same step either way, but only next() pays 1 KiB for a state's table.
  ParseState read(ParseState state, uint8_t byte, Budget& budget);
  ParseState next(ParseState state, uint8_t byte, Budget& budget) {
    const Table* table = states_[state.value].table.get();
    if (table != nullptr && (*table)[byte] != kUnknown) return (*table)[byte];
    return fill_table(state, byte, budget);
  }
  bool is_complete(ParseState state) const { return states_[state.value].is_complete; }

  int64_t bytes() const { return bytes_; }

 private:
  using Table = std::array<ParseState, 256>;

  static constexpr ParseState kUnknown{-2};
  // As origins: the state that holds the item, and the start of the whole text.
  static constexpr ParseState kHere{-3};
  static constexpr ParseState kOutside{-4};

  // A rule that is being matched.
  struct Item {
    NodeId node;
    RuleId rule;        // What it completes. After a tail call that is the caller.
    ParseState origin;  // Where `rule` was called.
    int32_t count_left = kUnbounded;

    auto operator<=>(const Item&) const = default;
  };
  // An item as it will be after one of some bytes, or after a rule has been matched.
  struct AfterByte {
    uint8_t first = 0;
    uint8_t last = 0;
    Item item;

    auto operator<=>(const AfterByte&) const = default;
  };
  struct AfterRule {
    RuleId rule;
    Item item;

    auto operator<=>(const AfterRule&) const = default;
  };
  struct State {
    std::unique_ptr<Table> table;
    std::vector<AfterByte> after_bytes;  // Both are sorted.
    std::vector<AfterRule> after_rules;
    bool is_complete = false;
  };

  ParseState fill_table(ParseState state, uint8_t byte, Budget& budget);
  void begin_state();
  void add(Item item);
  ParseState finish_state(Budget& budget);
  void expand(Item item, Budget& budget);
  void complete(Item item, Budget& budget);
  ParseState intern();

  const Network& network_;
  std::vector<State> states_;
  std::unordered_multimap<uint64_t, ParseState> by_hash_;
  int64_t bytes_ = 0;
  size_t most_items_ = 0;  // Of any state. The budget pays for the largest alone.

  // Of the state that is being built.
  State building_;
  std::set<Item> seen_;
  std::vector<Item> to_expand_;
  std::set<RuleId> matched_empty_;
};

}  // namespace lockstep::grammar
