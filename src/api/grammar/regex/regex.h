#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "api/grammar/budget.h"
#include "api/grammar/regex/char_set.h"
#include "base/ids.h"

namespace lockstep::grammar {

// A set of strings, as an expression in a RegexPool. Equal expressions have equal ids.
using Regex = Id<struct RegexTag>;

inline constexpr Regex kNoString{0};
inline constexpr Regex kEmptyString{1};
inline constexpr Regex kAnyCharacter{2};
inline constexpr Regex kAnyString{3};
inline constexpr int32_t kUnbounded = INT32_MAX;  // As the upper limit of any count.

// Regular expressions with intersection and complement, so that all of a schema's rules for one
// string or number make one expression. Its automaton comes from Antimirov's partial derivatives:
// each state is the expression for what may still follow.
class RegexPool {
 public:
  struct Transition {
    Regex characters;  // Made by chars().
    Regex rest;
  };
  struct State {
    bool accepts = false;
    std::vector<Transition> transitions;  // Their characters may overlap.
  };

  explicit RegexPool(Budget& budget);

  Regex chars(const CharSet& set);  // Any one of them.
  Regex literal(std::string_view utf8);
  Regex concat(const std::vector<Regex>& parts);
  Regex repeat(Regex part, int32_t least, int32_t most);
  Regex any_of(const std::vector<Regex>& choices) { return combine(Kind::kAnyOf, choices); }
  Regex all_of(const std::vector<Regex>& parts) { return combine(Kind::kAllOf, parts); }
  Regex complement(Regex regex);
  Regex containing(Regex part) { return concat({kAnyString, part, kAnyString}); }
  Regex multiple_of(int32_t divisor);  // Decimal digits.
  // These two match no character. One holds at the start, the other where `rest` matches all that
  // follows.
  Regex start() { return intern({Kind::kStart}); }
  Regex lookahead(Regex rest) { return intern({Kind::kLookahead, {rest}}); }

  // The reference lasts as long as the pool. Throws an input error if lookaheads nest too deeply.
  const State& state(Regex regex, bool at_start);
  const CharSet& set_of(Regex characters) const { return sets_[terms_[characters.value].least]; }

  bool matches(Regex regex, std::string_view utf8);
  bool is_empty(Regex regex, bool at_start = true);
  // All its strings, unless it has more than `most`.
  std::optional<std::vector<std::string>> strings(Regex regex, size_t most);

  // An expression, and the most characters that may match it. Counting them at run time is far
  // cheaper than a copy of the automaton for each length.
  struct Limited {
    Regex regex;
    int32_t max_length = kUnbounded;
  };
  // Alternatives that together match what `regex` does.
  std::vector<Limited> split_off_max_lengths(Regex regex);

 private:
  enum class Kind : uint8_t {
    kNone,
    kEmpty,
    kChars,   // sets_[least]
    kConcat,  // Of two parts.
    kRepeat,  // From `least` to `most` times.
    kAnyOf,
    kAllOf,
    kComplement,
    kRemainder,  // Digits that, after a number with the remainder `least`, make a multiple of
                 // `most`.
    kStart,
    kLookahead,
  };
  struct Term {
    Kind kind = Kind::kNone;
    std::vector<Regex> parts;
    int32_t least = 0;
    int32_t most = 0;

    bool operator==(const Term&) const = default;
  };
  struct TermHash {
    size_t operator()(const Term& term) const;
  };

  Regex intern(Term term);
  Regex then(Regex head, Regex tail);
  Regex combine(Kind kind, const std::vector<Regex>& parts);
  Regex common_chars(Regex a, Regex b);

  State derive(Regex regex, bool at_start);
  State derive_atom(Regex atom, bool at_start);
  State intersect(const State& a, const State& b);
  State negate(const State& state);
  void merge_by_rest(State& state);

  Budget& budget_;
  std::deque<Term> terms_;
  std::unordered_map<Term, Regex, TermHash> ids_;
  std::deque<CharSet> sets_;
  std::map<CharSet, Regex> set_ids_;
  std::unordered_map<int64_t, State> states_;  // By twice the id, plus one at the start.
  int depth_ = 0;                              // Of calls of state().
};

}  // namespace lockstep::grammar
