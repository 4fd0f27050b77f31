#include "backend/cpu/planes.h"

namespace lockstep::cpu {

const Sequence& sequence_of(const Context& context, int64_t token) {
  return std::ranges::upper_bound(context.batch->sequences, token, {}, &Sequence::first_row)[-1];
}

void store_in_cache(const Context& context, BufferId cache, int64_t token, const float* values) {
  const int64_t row = context.batch->cache_rows[token];
  if (row < 0) return;
  convert(values, DType::kF32, context.row(cache, row), context.program[cache].dtype,
          context.cols(cache));
}

void load_from_cache(const Context& context, BufferId cache, int64_t row, Range columns,
                     const OutRows& to, int64_t index) {
  const DType dtype = context.program[cache].dtype;
  const int64_t count = columns.size();
  if (dtype == DType::kBF16) {
    context.kernels.widen_bf16(context.row<uint16_t>(cache, row) + columns.begin, to[index], count);
  } else if (dtype == DType::kF8E4M3) {
    context.kernels.widen_fp8(context.row<int8_t>(cache, row) + columns.begin, to[index], count);
  } else {
    std::copy_n(context.row(cache, row) + columns.begin, count, to[index]);
  }
  std::fill(to[index] + count, to[index + 1], 0.0F);
}

}  // namespace lockstep::cpu
