#pragma once

#include <compare>
#include <optional>
#include <vector>

namespace lockstep::grammar {

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;  // Included.

  auto operator<=>(const CharRange&) const = default;
};

// A set of Unicode characters. It never holds a surrogate, which UTF-8 cannot spell.
class CharSet {
 public:
  CharSet() = default;
  explicit CharSet(std::vector<CharRange> ranges);  // In any order, and they may overlap.
  CharSet(char32_t first, char32_t last) : CharSet(std::vector<CharRange>{{first, last}}) {}
  explicit CharSet(char32_t only) : CharSet(only, only) {}

  const std::vector<CharRange>& ranges() const { return ranges_; }  // Ascending, with gaps between.
  bool empty() const { return ranges_.empty(); }
  bool contains(char32_t character) const;
  std::optional<char32_t> only() const;  // Its character, if it has exactly one.

  CharSet operator~() const;
  CharSet operator|(const CharSet& other) const;
  CharSet operator&(const CharSet& other) const;
  auto operator<=>(const CharSet&) const = default;

 private:
  std::vector<CharRange> ranges_;
};

// A range for each digit of a number, the most significant first.
using DigitRanges = std::vector<CharRange>;

// Splits a range of numbers, each written with `digits` digits of `bits` bits, into parts whose
// digits vary independently. In hexadecimal, 0x1E to 0x3F gives [1][E-F] and [2-3][0-F].
std::vector<DigitRanges> split_by_digits(CharRange range, int digits, int bits);

// The UTF-8 spellings of a set's characters, with a byte for a digit.
std::vector<DigitRanges> utf8_spellings(const CharSet& set);

}  // namespace lockstep::grammar
