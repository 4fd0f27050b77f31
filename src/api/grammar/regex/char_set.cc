#include "api/grammar/regex/char_set.h"

#include <algorithm>
#include <utility>

namespace lockstep::grammar {
namespace {

constexpr char32_t kLastCharacter = 0x10FFFF;
constexpr CharRange kAroundSurrogates[] = {{0, 0xD7FF}, {0xE000, kLastCharacter}};

CharRange overlap(CharRange a, CharRange b) {
  return {std::max(a.first, b.first), std::min(a.last, b.last)};
}

}  // namespace

CharSet::CharSet(std::vector<CharRange> ranges) {
  std::ranges::sort(ranges);
  for (const CharRange side : kAroundSurrogates) {
    for (const CharRange range : ranges) {
      const CharRange part = overlap(range, side);
      if (part.first > part.last) continue;
      if (ranges_.empty() || part.first > ranges_.back().last + 1) ranges_.push_back(part);
      ranges_.back().last = std::max(ranges_.back().last, part.last);
    }
  }
}

bool CharSet::contains(char32_t character) const {
  const auto range = std::ranges::lower_bound(ranges_, character, {}, &CharRange::last);
  return range != ranges_.end() && range->first <= character;
}

std::optional<char32_t> CharSet::only() const {
  if (ranges_.size() != 1 || ranges_[0].first != ranges_[0].last) return std::nullopt;
  return ranges_[0].first;
}

CharSet CharSet::operator~() const {
  std::vector<CharRange> gaps;
  char32_t next = 0;
  for (const auto [first, last] : ranges_) {
    if (first > next) gaps.push_back({next, first - 1});
    next = last + 1;
  }
  gaps.push_back({next, kLastCharacter});
  return CharSet(std::move(gaps));
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<CharRange> both = ranges_;
  both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
  return CharSet(std::move(both));
}

CharSet CharSet::operator&(const CharSet& other) const {
  CharSet common;
  auto a = ranges_.begin();
  auto b = other.ranges_.begin();
  while (a != ranges_.end() && b != other.ranges_.end()) {
    const CharRange part = overlap(*a, *b);
    if (part.first <= part.last) common.ranges_.push_back(part);
    ++(a->last < b->last ? a : b);
  }
  return common;
}

std::vector<DigitRanges> split_by_digits(CharRange range, int digits, int bits) {
  std::vector<DigitRanges> parts;
  for (char32_t first = range.first; first <= range.last;) {
    // The part has the most low digits that can run through all their values, and above them as
    // many values of one digit as fit.
    int shift = (digits - 1) * bits;
    while (first % (1U << shift) != 0 || first + (1U << shift) - 1 > range.last) shift -= bits;
    const char32_t before_carry = first | ((1U << (shift + bits)) - 1);
    const char32_t last =
        std::min<char32_t>(before_carry, ((range.last + 1) >> shift << shift) - 1);
    DigitRanges& part = parts.emplace_back();
    const char32_t digit = (1U << bits) - 1;
    for (int place = (digits - 1) * bits; place >= 0; place -= bits) {
      part.push_back({first >> place & digit, last >> place & digit});
    }
    first = last + 1;
  }
  return parts;
}

std::vector<DigitRanges> utf8_spellings(const CharSet& set) {
  struct Form {
    CharRange characters;
    char32_t first_byte;
  };
  constexpr Form kForms[] = {{{0, 0x7F}, 0},
                             {{0x80, 0x7FF}, 0xC0},
                             {{0x800, 0xFFFF}, 0xE0},
                             {{0x10000, kLastCharacter}, 0xF0}};
  std::vector<DigitRanges> spellings;
  for (const CharRange range : set.ranges()) {
    for (int bytes = 1; bytes <= 4; ++bytes) {
      const Form& form = kForms[bytes - 1];
      const int bits = bytes == 1 ? 7 : 6;
      for (DigitRanges& part : split_by_digits(overlap(range, form.characters), bytes, bits)) {
        for (int i = 0; i < bytes; ++i) {
          const char32_t mark = i == 0 ? form.first_byte : 0x80;
          part[i] = {part[i].first | mark, part[i].last | mark};
        }
        spellings.push_back(std::move(part));
      }
    }
  }
  return spellings;
}

}  // namespace lockstep::grammar
