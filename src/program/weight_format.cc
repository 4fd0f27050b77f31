#include "program/weight_format.h"

#include <fmt/core.h>

#include <cmath>

namespace lockstep {

float scale_value(ScaleType type, float stored) {
  return type == ScaleType::kE8M0 ? std::ldexp(1.0F, static_cast<int>(stored) - 127) : stored;
}

std::string describe(const WeightFormat& format) {
  switch (format.element) {
    case Element::kPlain:
      return "no quantisation";
    case Element::kE4M3:
      return format.block_rows == 1 ? "FP8 with a scale for each row" : "FP8";
    case Element::kE2M1:
      return format.scale_type == ScaleType::kE8M0 ? "MXFP4" : "NVFP4";
    case Element::kInt4:
    case Element::kInt8:
      break;
  }
  return fmt::format("INT{} in groups of {}{}", format.element == Element::kInt4 ? 4 : 8,
                     format.block_cols, format.has_zero_points ? " with zero points" : "");
}

}  // namespace lockstep
