#include "api/grammar/json/numbers.h"

#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>

#include "api/grammar/regex/pattern.h"
#include "base/json.h"

namespace lockstep::grammar {
namespace {

constexpr double kLargestExactInteger = 0x1p53;

// The shortest decimal that reads back as `value`, with no exponent.
std::string decimal(double value) {
  std::array<char, 400> text{};
  const double unsigned_zero = value + 0.0;
  return {text.data(),
          std::to_chars(text.begin(), text.end(), unsigned_zero, std::chars_format::fixed).ptr};
}

std::string decimal(const Json& number) {
  return number.is_number_float() ? decimal(number.get<double>()) : number.dump();
}

// Compares unsigned decimals with `limit`, digit by digit.
class Magnitudes {
 public:
  Magnitudes(RegexPool& pool, std::string_view limit)
      : pool_(pool),
        limit_(limit),
        whole_digits_(static_cast<int32_t>(limit.substr(0, limit.find('.')).size())) {}

  Regex at_least() const {
    Regex rest = kAnyString;
    for (int32_t i = static_cast<int32_t>(limit_.size()); i-- > 0;) {
      const Regex greater = limit_[i] == '.' ? kNoString : pool_.chars(CharSet(limit_[i] + 1, '9'));
      rest = pool_.any_of({same(i, rest), pool_.concat({greater, whole_after(i), kAnyString})});
    }
    return pool_.any_of({rest, pool_.concat({digits(whole_digits_ + 1, kUnbounded), kAnyString})});
  }

  Regex at_most() const {
    const Regex any_fraction = parse_pattern(pool_, R"((\.[0-9]+)?)");
    const bool has_fraction = whole_digits_ < std::ssize(limit_);
    Regex rest = parse_pattern(pool_, has_fraction ? "0*" : R"((\.0+)?)");
    for (int32_t i = static_cast<int32_t>(limit_.size()); i-- > 0;) {
      const bool is_whole = i < whole_digits_;
      const Regex smaller = limit_[i] == '.' ? kNoString : pool_.chars(CharSet('0', limit_[i] - 1));
      const Regex after = is_whole ? any_fraction : digits(0, kUnbounded);
      rest = pool_.any_of({same(i, rest), pool_.concat({smaller, whole_after(i), after}),
                           is_whole ? kNoString : kEmptyString});
    }
    return pool_.any_of({rest, pool_.concat({digits(1, whole_digits_ - 1), any_fraction})});
  }

 private:
  Regex digits(int32_t least, int32_t most) const {
    return pool_.repeat(pool_.chars(CharSet('0', '9')), least, most);
  }
  Regex whole_after(int32_t i) const {
    return i < whole_digits_ ? digits(whole_digits_ - i - 1, whole_digits_ - i - 1) : kEmptyString;
  }
  Regex same(int32_t i, Regex rest) const {
    return pool_.concat({pool_.literal(limit_.substr(i, 1)), rest});
  }

  RegexPool& pool_;
  std::string_view limit_;
  int32_t whole_digits_;
};

Regex up_to_and_with(RegexPool& pool, std::string_view limit, bool is_upper) {
  const Regex minus = pool.literal("-");
  if (limit.starts_with('-')) {
    const Magnitudes magnitudes(pool, limit.substr(1));
    if (is_upper) return pool.concat({minus, magnitudes.at_least()});
    return pool.any_of(
        {parse_pattern(pool, "[0-9.]+"), pool.concat({minus, magnitudes.at_most()})});
  }
  const Magnitudes magnitudes(pool, limit);
  if (!is_upper) return magnitudes.at_least();
  return pool.any_of({pool.concat({minus, kAnyString}), magnitudes.at_most()});
}

}  // namespace

Regex any_number(RegexPool& pool) {
  return parse_pattern(pool, R"(-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?)");
}

Regex integers(RegexPool& pool) {
  return parse_pattern(pool, "0|-?[1-9][0-9]*");
}

// With more than 15 digits, it might round to an integer.
Regex non_integers(RegexPool& pool) {
  return parse_pattern(pool, R"(-?(?=.{0,16}$)[0-9]+\.[0-9]*[1-9])");
}

Regex exactly(RegexPool& pool, const Json& number) {
  return pool.literal(decimal(number));
}

Regex within(RegexPool& pool, Bound bound) {
  // No negative zero, and no fraction on a number so large that it would round past an integer.
  const Regex plain = parse_pattern(pool, R"((?!-0(\.0*)?$)-?([0-9]+|[0-9]{1,15}\.[0-9]+))");
  const auto value = bound.number.get<double>();
  Regex allowed;
  if (!bound.is_exclusive) {
    allowed = up_to_and_with(pool, decimal(bound.number), bound.is_upper);
  } else if (std::abs(value) < kLargestExactInteger) {
    // 0.99999999999999999 is less than 1, but rounds to it.
    const double next = std::nextafter(value, bound.is_upper ? -INFINITY : INFINITY);
    allowed = up_to_and_with(pool, decimal(next), bound.is_upper);
  } else {
    allowed = pool.complement(up_to_and_with(pool, decimal(bound.number), !bound.is_upper));
  }
  return pool.all_of({plain, allowed});
}

}  // namespace lockstep::grammar
