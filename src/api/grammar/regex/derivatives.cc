// The state of an expression: whether it matches the empty string, and what may follow each first
// character.
#include <algorithm>
#include <unordered_set>

#include "api/grammar/regex/regex.h"
#include "base/error.h"

namespace lockstep::grammar {
namespace {

constexpr int kMaxDerivativeDepth = 1000;

}  // namespace

const RegexPool::State& RegexPool::state(Regex regex, bool at_start) {
  const int64_t key = int64_t{regex.value} * 2 + (at_start ? 1 : 0);
  if (const auto known = states_.find(key); known != states_.end()) return known->second;
  if (++depth_ > kMaxDerivativeDepth) {
    fail_input(
        "a pattern has too many lookaheads in a row, or repeats a part that may be only one");
  }
  State derived = derive(regex, at_start);
  --depth_;
  merge_by_rest(derived);
  budget_.allocate(2 * sizeof(State) + derived.transitions.capacity() * sizeof(Transition));
  return states_[key] = std::move(derived);
}

// Opens the head of the expression, keeping what follows it, until each way of matching begins with
// an atom. A lookahead so gets to see all that follows it.
RegexPool::State RegexPool::derive(Regex regex, bool at_start) {
  State result;
  std::vector<Regex> to_open{regex};
  std::unordered_set<Regex> seen{regex};
  const auto open = [&](Regex other) {
    if (seen.insert(other).second) to_open.push_back(other);
  };
  while (!to_open.empty()) {
    const Regex whole = to_open.back();
    to_open.pop_back();
    const bool has_tail = terms_[whole.value].kind == Kind::kConcat;
    const Regex first = has_tail ? terms_[whole.value].parts[0] : whole;
    const Regex tail = has_tail ? terms_[whole.value].parts[1] : kEmptyString;
    const Term& head = terms_[first.value];
    budget_.spend(1 + std::ssize(head.parts));
    if (head.kind == Kind::kEmpty) {
      result.accepts = true;
    } else if (head.kind == Kind::kConcat) {
      open(then(head.parts[0], then(head.parts[1], tail)));
    } else if (head.kind == Kind::kAnyOf) {
      for (const Regex choice : head.parts) open(then(choice, tail));
    } else if (head.kind == Kind::kRepeat) {
      const int32_t most = head.most == kUnbounded ? kUnbounded : head.most - 1;
      open(concat({head.parts[0], repeat(head.parts[0], std::max(head.least - 1, 0), most), tail}));
      if (head.least == 0) open(tail);
    } else if (head.kind == Kind::kStart) {
      if (at_start) open(tail);
    } else if (head.kind == Kind::kLookahead) {
      open(all_of({head.parts[0], tail}));
    } else {
      const State atom = derive_atom(first, at_start);
      for (const auto [characters, rest] : atom.transitions) {
        result.transitions.push_back({characters, then(rest, tail)});
      }
      if (atom.accepts) open(tail);
    }
  }
  return result;
}

RegexPool::State RegexPool::derive_atom(Regex atom, bool at_start) {
  const Term& term = terms_[atom.value];
  State result;
  if (term.kind == Kind::kChars) {
    result.transitions.push_back({atom, kEmptyString});
  } else if (term.kind == Kind::kComplement) {
    result = negate(state(term.parts[0], at_start));
  } else if (term.kind == Kind::kAllOf) {
    result = {true, {{kAnyCharacter, kAnyString}}};
    for (const Regex part : term.parts) result = intersect(result, state(part, at_start));
  } else if (term.kind == Kind::kRemainder) {
    result.accepts = term.least == 0;
    for (char32_t digit = 0; digit < 10; ++digit) {
      const auto remainder = static_cast<int32_t>((int64_t{term.least} * 10 + digit) % term.most);
      result.transitions.push_back(
          {chars(CharSet(U'0' + digit)), intern({Kind::kRemainder, {}, remainder, term.most})});
    }
  }
  return result;
}

Regex RegexPool::common_chars(Regex a, Regex b) {
  budget_.spend();
  if (a == b || b == kAnyCharacter) return a;
  return a == kAnyCharacter ? b : chars(set_of(a) & set_of(b));
}

RegexPool::State RegexPool::intersect(const State& a, const State& b) {
  State both{.accepts = a.accepts && b.accepts};
  for (const Transition& one : a.transitions) {
    for (const Transition& other : b.transitions) {
      const Regex characters = common_chars(one.characters, other.characters);
      if (characters == kNoString) continue;
      both.transitions.push_back({characters, all_of({one.rest, other.rest})});
    }
  }
  merge_by_rest(both);
  return both;
}

// A complement needs transitions that do not overlap, and one for every character.
RegexPool::State RegexPool::negate(const State& state) {
  std::map<Regex, std::vector<Regex>> rests_by_characters;
  for (const auto [characters, rest] : state.transitions) {
    rests_by_characters[characters].push_back(rest);
  }
  std::vector<Transition> classes{{kAnyCharacter, kNoString}};
  for (const auto& [characters, rests] : rests_by_characters) {
    const Regex others = chars(~set_of(characters));
    const Regex follows = any_of(rests);
    for (size_t i = classes.size(); i-- > 0;) {
      const Transition old = classes[i];
      const Regex inside = common_chars(old.characters, characters);
      if (inside == kNoString) continue;
      if (inside != old.characters)
        classes.push_back({common_chars(old.characters, others), old.rest});
      classes[i] = {inside, any_of({old.rest, follows})};
    }
  }
  for (Transition& transition : classes) transition.rest = complement(transition.rest);
  return {!state.accepts, std::move(classes)};
}

void RegexPool::merge_by_rest(State& state) {
  std::ranges::sort(state.transitions, {}, &Transition::rest);
  std::vector<Transition> merged;
  for (const Transition& next : state.transitions) {
    if (next.rest == kNoString) continue;
    if (merged.empty() || merged.back().rest != next.rest) {
      merged.push_back(next);
    } else {
      merged.back().characters = chars(set_of(merged.back().characters) | set_of(next.characters));
    }
  }
  state.transitions = std::move(merged);
}

}  // namespace lockstep::grammar
