#include "backend/cuda/gemm/grouped.h"

#include <algorithm>
#include <bit>

#include "base/range.h"

namespace lockstep::cuda {
namespace {

bool has_regular_blocks(const Buffer& weight) {
  return weight.dtype == DType::kF8E4M3 && weight.block_cols == kScaleCols &&
         weight.block_rows >= 8 && weight.cols % 16 == 0;
}

}  // namespace

Product product_of(const Context& context, const void* in, BufferId weight, void* out, int n,
                   void* quantised) {
  if (!weight.valid()) return {};
  const Buffer& buffer = context.program[weight];
  Product product{in, context.data<void>(weight), out, n, context.cols(weight)};
  if (buffer.dtype != DType::kF8E4M3) return product;
  product.format = has_regular_blocks(buffer) && n % 8 == 0 ? Format::kFp8 : Format::kIrregularFp8;
  product.scales = {.values = context.data<float>(buffer.scales),
                    .stride = context.cols(buffer.scales),
                    .row_shift = std::countr_zero<uint32_t>(buffer.block_rows),
                    .col_shift = std::countr_zero<uint32_t>(buffer.block_cols)};
  product.quantised = quantised;
  product.input_scale_format = buffer.input_scale_format;
  if (in == context.rounded.source && product.input_scale_format == context.rounded.format) {
    product.rounded = context.rounded.data;
  }
  return product;
}

int64_t quantised_bytes(const Program& program, BufferId weight, int64_t rows) {
  if (!weight.valid() || !has_regular_blocks(program[weight])) return 0;
  const int64_t k = program[weight].cols;
  return rows * (k + ceil_div(k, kScaleCols) * size_of(DType::kF32));
}

int tall_tile_rows(const Context& context, Format format) {
  if (format == Format::kIrregularFp8) return kStreamingTileRows;
  if (context.generation != kHopper) return kPortableTileRows;
  return format == Format::kFp8 ? kHopperFp8TileRows : kHopperTileRows;
}

int tile_row_unit(const Context& context, Format format) {
  return context.generation == kHopper && format == Format::kFp8 ? kHopperFp8TileRows / 2 : 16;
}

void run_grouped(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  if (gemm.dense_rows == 0 && gemm.max_tiles == 0) return;
  if (gemm.format() == Format::kIrregularFp8) {
    run_irregular(context, gemm);
  } else if (tile_rows == kStreamingTileRows) {
    run_streaming(context, gemm);
  } else if (context.generation != kHopper) {
    run_portable(context, gemm);
  } else if (gemm.format() == Format::kFp8) {
    run_hopper_fp8(context, gemm);
  } else if (std::max(gemm.dense_rows, gemm.tokens) <= kMostThinExpertRows) {
    run_thin(context, gemm);
  } else {
    run_hopper(context, gemm);
  }
}

}  // namespace lockstep::cuda
