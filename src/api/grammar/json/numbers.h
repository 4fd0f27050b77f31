#pragma once

#include "api/grammar/regex/regex.h"
#include "base/json_fwd.h"

// Sets of numbers, as expressions for their spellings. Each is to be intersected with any_number().
// A spelling is in a set only if that also holds once a validator has rounded it to a double.
namespace lockstep::grammar {

Regex any_number(RegexPool& pool);
Regex integers(RegexPool& pool);
Regex non_integers(RegexPool& pool);
Regex exactly(RegexPool& pool, const Json& number);  // One spelling.

struct Bound {
  const Json& number;
  bool is_upper = false;
  bool is_exclusive = false;

  Bound opposite() const { return {number, !is_upper, !is_exclusive}; }
};

// Spelled without an exponent.
Regex within(RegexPool& pool, Bound bound);

}  // namespace lockstep::grammar
