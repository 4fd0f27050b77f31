#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t unit) {
  return ceil_div(value, unit) * unit;
}

// The integers from `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end == begin; }
  constexpr bool contains(int64_t value) const { return begin <= value && value < end; }
  constexpr bool operator==(const Range&) const = default;
};

// Part `index` of [0, total) cut into `parts` on multiples of `unit`. Earlier parts take the
// remainder, and later ones may be empty.
constexpr Range split(int64_t total, int64_t parts, int64_t index, int64_t unit = 1) {
  const int64_t units = ceil_div(total, unit);
  const auto edge = [&](int64_t part) {
    return std::min(total, unit * (part * (units / parts) + std::min(part, units % parts)));
  };
  return {edge(index), edge(index + 1)};
}

// The index of the part of split(total, parts, index) that contains `value`.
constexpr int64_t part_with(int64_t total, int64_t parts, int64_t value) {
  const int64_t size = total / parts;
  const int64_t in_longer_parts = total % parts * (size + 1);
  return value < in_longer_parts ? value / (size + 1) : (value - total % parts) / size;
}

}  // namespace lockstep
