#include "api/grammar/regex/pattern.h"

#include <cctype>
#include <optional>
#include <utility>
#include <vector>

#include "api/grammar/regex/char_classes.h"
#include "api/grammar/regex/cursor.h"

namespace lockstep::grammar {
namespace {

constexpr int kMaxGroupDepth = 200;

class PatternParser {
 public:
  PatternParser(RegexPool& pool, std::string_view pattern, MatchedBy dialects)
      : pool_(pool), in_(pattern), dialects_(dialects) {}

  Regex whole() {
    const Regex regex = alternatives();
    if (!in_.at_end()) in_.reject("that parenthesis closes nothing");
    return regex;
  }

 private:
  Regex alternatives() {
    std::vector<Regex> choices;
    do {
      std::vector<Regex> parts;
      while (!in_.at_end() && !in_.sees("|") && !in_.sees(")")) parts.push_back(repeated());
      choices.push_back(pool_.concat(parts));
    } while (in_.skip("|"));
    return pool_.any_of(choices);
  }

  Regex repeated() {
    if (in_.take_repetition()) in_.reject("there is nothing to repeat");
    const Regex part = atom();
    const std::optional<Repetition> times = in_.take_repetition();
    if (!times) return part;
    in_.skip("?");  // A lazy repetition matches the same strings.
    return pool_.repeat(part, times->least, times->most);
  }

  Regex atom() {
    if (in_.skip("(")) return group();
    if (in_.skip("^") || in_.skip("\\A")) return pool_.start();
    if (in_.skip("\\z") || in_.skip("\\Z")) return pool_.lookahead(kEmptyString);
    if (in_.skip("$")) {
      // Python's also holds before a final line feed.
      const int32_t line_feeds = dialects_ == MatchedBy::kAnyDialect ? 1 : 0;
      return pool_.lookahead(pool_.repeat(pool_.literal("\n"), 0, line_feeds));
    }
    const CharClass set = in_.skip(".") ? dot_class() : in_.skip("[") ? bracketed() : single();
    return pool_.chars(dialects_ == MatchedBy::kAllDialects ? set.ecma & set.python
                                                            : set.ecma | set.python);
  }

  Regex group() {
    if (in_.skip("?=")) return pool_.lookahead(pool_.concat({inside_group(), kAnyString}));
    if (in_.skip("?!")) {
      dialects_ = opposite(dialects_);
      const Regex unwanted = pool_.concat({inside_group(), kAnyString});
      dialects_ = opposite(dialects_);
      return pool_.lookahead(pool_.complement(unwanted));
    }
    if (in_.sees("?<=") || in_.sees("?<!")) in_.reject("a lookbehind is not supported");
    if (in_.skip("?<") || in_.skip("?P<")) {
      while (in_.take() != '>') continue;
    } else if (!in_.skip("?:") && in_.sees("?")) {
      in_.reject("flags, and groups of that kind, are not supported");
    }
    return inside_group();
  }

  Regex inside_group() {
    if (++depth_ > kMaxGroupDepth) in_.reject("its groups nest too deeply");
    const Regex regex = alternatives();
    if (!in_.skip(")")) in_.reject("a parenthesis is not closed");
    --depth_;
    return regex;
  }

  CharClass bracketed() {
    // ECMAScript's "[^]" for any character. Python's classes that begin so seldom go on like this.
    if ((in_.sees("^]*") || in_.sees("^]+") || in_.sees("^]{")) && in_.skip("^]")) {
      return CharClass(~CharSet());
    }
    const bool negated = in_.skip("^");
    if (in_.sees("]")) in_.reject(R"(dialects differ on a class that begins with ]: write \])");
    std::vector<CharRange> listed;
    CharClass named{CharSet()};
    while (!in_.skip("]")) {
      if (in_.at_end()) in_.reject("a bracket is not closed");
      if (in_.sees("[:") && in_.rest().substr(0, 10).find(":]") != std::string_view::npos) {
        in_.reject("POSIX classes are not supported");
      }
      if (const std::optional<CharClass> item = named_class()) {
        named = {named.ecma | item->ecma, named.python | item->python};
        pool_.chars(named.python);  // Charges the budget for the union.
        continue;
      }
      const char32_t first = in_.skip("\\b") ? U'\b' : character();
      const bool is_range = !in_.sees("-]") && in_.skip("-");
      if (is_range && named_class()) in_.reject("a range must end in one character");
      listed.push_back({first, is_range ? character() : first});
      if (listed.back().last < first) in_.reject("a range must ascend");
    }
    const CharSet characters(std::move(listed));
    const CharClass all(named.ecma | characters, named.python | characters);
    return negated ? ~all : all;
  }

  CharClass single() {
    std::optional<CharClass> named = named_class();
    return named ? *std::move(named) : CharClass(CharSet(character()));
  }

  // Reads \d, \p{L} or the like, if that comes next.
  std::optional<CharClass> named_class() {
    if (in_.skip("\\p")) return CharClass(property());
    if (in_.skip("\\P")) return CharClass(~property());
    SourceCursor ahead = in_;
    std::optional<CharClass> named = ahead.skip("\\") ? escape_class(ahead.take()) : std::nullopt;
    if (named) in_ = ahead;
    return named;
  }

  CharSet property() {
    std::optional<CharSet> set;
    if (in_.skip("{"))
      set = general_category(in_.take_while([](char byte) { return byte != '}'; }));
    if (!set || !in_.skip("}")) in_.reject(R"(\p takes a general category, such as {L} or {Nd})");
    return *std::move(set);
  }

  char32_t character() {
    if (!in_.skip("\\")) return in_.take();
    const char32_t letter = in_.take();
    if (letter >= 0x80 || std::isalnum(static_cast<int>(letter)) == 0) return letter;
    const size_t control = std::string_view("aetnvfr").find(static_cast<char>(letter));
    if (control != std::string_view::npos) return "\a\x1B\t\n\v\f\r"[control];
    if (letter == '0' && in_.rest().find_first_of("01234567") != 0) return 0;
    if (letter == 'c') return in_.take() % 32;
    if (letter == 'x') return in_.take_hexadecimal(2, 2);
    if (letter == 'U') return in_.take_hexadecimal(8, 8);
    if (letter == 'u') return unicode_escape();
    in_.reject("backreferences, word boundaries and unknown escapes are not supported");
  }

  char32_t unicode_escape() {
    if (in_.skip("{")) {
      const char32_t character = in_.take_hexadecimal(1, 6);
      if (!in_.skip("}")) in_.reject("a brace is not closed");
      return character;
    }
    const char32_t unit = in_.take_hexadecimal(4, 4);
    SourceCursor ahead = in_;
    const bool is_high = unit >= 0xD800 && unit < 0xDC00;
    const char32_t low = is_high && ahead.skip("\\u") ? ahead.take_hexadecimal(4, 4) : 0;
    if (low < 0xDC00 || low > 0xDFFF) return unit;  // Half of a surrogate pair matches nothing.
    in_ = ahead;
    return 0x10000 + ((unit - 0xD800) << 10) + (low - 0xDC00);
  }

  RegexPool& pool_;
  SourceCursor in_;
  MatchedBy dialects_;
  int depth_ = 0;
};

}  // namespace

Regex parse_pattern(RegexPool& pool, std::string_view pattern, MatchedBy dialects) {
  return PatternParser(pool, pattern, dialects).whole();
}

}  // namespace lockstep::grammar
