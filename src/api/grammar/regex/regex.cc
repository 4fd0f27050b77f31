// How expressions are built and questioned. derivatives.cc makes their automata.
#include "api/grammar/regex/regex.h"

#include <algorithm>
#include <unordered_set>

#include "base/random.h"
#include "text/utf8.h"

namespace lockstep::grammar {

RegexPool::RegexPool(Budget& budget) : budget_(budget) {
  // In the order of the constants' ids.
  intern({Kind::kNone});
  intern({Kind::kEmpty});
  repeat(chars(~CharSet()), 0, kUnbounded);
}

size_t RegexPool::TermHash::operator()(const Term& term) const {
  uint64_t hash = random_bits(random_bits(static_cast<int>(term.kind), term.least), term.most);
  for (const Regex part : term.parts) hash = random_bits(hash, part.value);
  return hash;
}

Regex RegexPool::intern(Term term) {
  budget_.spend(1 + std::ssize(term.parts));
  if (const auto known = ids_.find(term); known != ids_.end()) return known->second;
  budget_.allocate(4 * sizeof(Term) + 2 * term.parts.size() * sizeof(Regex));
  const Regex id{static_cast<int32_t>(terms_.size())};
  terms_.push_back(term);
  ids_.emplace(std::move(term), id);
  return id;
}

Regex RegexPool::chars(const CharSet& set) {
  budget_.spend(1 + std::ssize(set.ranges()));
  if (set.empty()) return kNoString;
  if (const auto known = set_ids_.find(set); known != set_ids_.end()) return known->second;
  budget_.allocate(2 * set.ranges().size() * sizeof(CharRange));
  sets_.push_back(set);
  return set_ids_[set] = intern({Kind::kChars, {}, static_cast<int32_t>(sets_.size() - 1)});
}

Regex RegexPool::literal(std::string_view utf8) {
  Regex rest = kEmptyString;
  for (size_t end = utf8.size(); end > 0;) {
    rest = then(chars(CharSet(previous_character(utf8, end))), rest);
  }
  return rest;
}

Regex RegexPool::then(Regex head, Regex tail) {
  if (head == kNoString || tail == kNoString) return kNoString;
  if (head == kEmptyString || (head == kAnyString && tail == kAnyString)) return tail;
  return tail == kEmptyString ? head : intern({Kind::kConcat, {head, tail}});
}

Regex RegexPool::concat(const std::vector<Regex>& parts) {
  Regex rest = kEmptyString;
  for (size_t i = parts.size(); i-- > 0;) rest = then(parts[i], rest);
  return rest;
}

Regex RegexPool::repeat(Regex part, int32_t least, int32_t most) {
  if (least > most) return kNoString;
  if (most == 0) return kEmptyString;
  return intern({Kind::kRepeat, {part}, least, most});
}

Regex RegexPool::combine(Kind kind, const std::vector<Regex>& parts) {
  const Regex neutral = kind == Kind::kAnyOf ? kNoString : kAnyString;
  const Regex decisive = complement(neutral);
  std::vector<Regex> flat;
  for (const Regex part : parts) {
    if (part == decisive) return decisive;
    if (const Term& term = terms_[part.value]; term.kind == kind) {
      flat.insert(flat.end(), term.parts.begin(), term.parts.end());
    } else if (part != neutral) {
      flat.push_back(part);
    }
  }
  budget_.spend(std::ssize(flat));
  std::ranges::sort(flat);
  flat.erase(std::unique(flat.begin(), flat.end()), flat.end());
  for (const Regex part : flat) {
    const Term& term = terms_[part.value];
    if (term.kind == Kind::kComplement && std::ranges::binary_search(flat, term.parts[0])) {
      return decisive;
    }
  }
  if (flat.size() <= 1) return flat.empty() ? neutral : flat[0];
  return intern({kind, std::move(flat)});
}

Regex RegexPool::complement(Regex regex) {
  if (regex == kNoString) return kAnyString;
  if (regex == kAnyString) return kNoString;
  const Term& term = terms_[regex.value];
  return term.kind == Kind::kComplement ? term.parts[0] : intern({Kind::kComplement, {regex}});
}

// The automaton has a state for each remainder, so the divisor's final zeros are matched as text.
Regex RegexPool::multiple_of(int32_t divisor) {
  std::string zeros;
  for (; divisor % 10 == 0; divisor /= 10) zeros += '0';
  return any_of({literal("0"), then(intern({Kind::kRemainder, {}, 0, divisor}), literal(zeros))});
}

bool RegexPool::matches(Regex regex, std::string_view utf8) {
  for (size_t offset = 0; offset < utf8.size() && regex != kAnyString && regex != kNoString;) {
    const State& here = state(regex, offset == 0);
    const char32_t character = next_character(utf8, offset);
    budget_.spend(1 + std::ssize(here.transitions));
    std::vector<Regex> rests;
    for (const auto [characters, rest] : here.transitions) {
      if (set_of(characters).contains(character)) rests.push_back(rest);
    }
    regex = any_of(rests);
  }
  return state(regex, utf8.empty()).accepts;
}

bool RegexPool::is_empty(Regex regex, bool at_start) {
  std::vector<const State*> to_visit{&state(regex, at_start)};
  std::unordered_set<Regex> seen;
  while (!to_visit.empty()) {
    const State& here = *to_visit.back();
    to_visit.pop_back();
    if (here.accepts) return false;
    budget_.spend(1 + std::ssize(here.transitions));
    for (const Transition& transition : here.transitions) {
      if (seen.insert(transition.rest).second) to_visit.push_back(&state(transition.rest, false));
    }
  }
  return true;
}

std::optional<std::vector<std::string>> RegexPool::strings(Regex regex, size_t most) {
  std::vector<std::string> found;
  // The prefixes of one length, with what may follow each. Each leads to a string of its own.
  std::map<std::string, Regex> prefixes{{"", regex}};
  while (!prefixes.empty()) {
    std::map<std::string, Regex> longer;
    for (const auto& [prefix, rest] : prefixes) {
      const State& here = state(rest, prefix.empty());
      if (here.accepts) found.push_back(prefix);
      for (const Transition& transition : here.transitions) {
        if (is_empty(transition.rest, false)) continue;
        for (const auto [first, last] : set_of(transition.characters).ranges()) {
          for (char32_t character = first; character <= last; ++character) {
            std::string text = prefix;
            append_character(text, character);
            Regex& follows = longer.try_emplace(std::move(text), kNoString).first->second;
            follows = any_of({follows, transition.rest});
            if (found.size() + longer.size() > most) return std::nullopt;
          }
        }
      }
    }
    prefixes = std::move(longer);
  }
  return found;
}

std::vector<RegexPool::Limited> RegexPool::split_off_max_lengths(Regex regex) {
  const auto parts_of = [&](Regex whole, Kind kind) {
    const Term& term = terms_[whole.value];
    return term.kind == kind ? term.parts : std::vector{whole};
  };
  std::map<int32_t, std::vector<Regex>> by_length;
  for (const Regex choice : parts_of(regex, Kind::kAnyOf)) {
    int32_t max_length = kUnbounded;
    std::vector<Regex> parts = parts_of(choice, Kind::kAllOf);
    for (Regex& part : parts) {
      const Term& term = terms_[part.value];
      if (term.kind != Kind::kRepeat || term.parts[0] != kAnyCharacter) continue;
      max_length = std::min(max_length, term.most);
      part = repeat(kAnyCharacter, term.least, kUnbounded);
    }
    by_length[max_length].push_back(all_of(parts));
  }
  std::vector<Limited> alternatives;
  for (const auto& [length, choices] : by_length) alternatives.push_back({any_of(choices), length});
  return alternatives;
}

}  // namespace lockstep::grammar
