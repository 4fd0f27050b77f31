#pragma once

#include <cstdint>
#include <string_view>

#include "api/grammar/regex/regex.h"

namespace lockstep::grammar {

// Validators differ on a few strings (see CharClass). What must match a pattern keeps to the
// strings that all of them match, and what must not match it avoids those that any of them does.
enum class MatchedBy : uint8_t { kAllDialects, kAnyDialect };

constexpr MatchedBy opposite(MatchedBy dialects) {
  return dialects == MatchedBy::kAllDialects ? MatchedBy::kAnyDialect : MatchedBy::kAllDialects;
}

// The strings that `pattern` matches as a whole. Throws an input error if it is malformed, or has a
// backreference, a lookbehind, a word boundary or flags.
Regex parse_pattern(RegexPool& pool, std::string_view pattern,
                    MatchedBy dialects = MatchedBy::kAllDialects);

}  // namespace lockstep::grammar
