#include "backend/cuda/gemm/grouped.h"

#include <algorithm>
#include <bit>

#include "backend/cuda/gemm/blackwell/native.h"
#include "base/range.h"

namespace lockstep::cuda {
namespace {

// As far as the weights decide it.
Format fp8_format_of(const Buffer& weight) {
  const bool regular = weight.dtype == DType::kF8E4M3 && weight.format.block_cols == kScaleCols &&
                       weight.cols % 16 == 0;
  if (!regular) return Format::kIrregularFp8;
  return weight.format.block_rows >= 8 ? Format::kFp8 : Format::kFp8ByRow;
}

Product with_four_bit_scales(Product product, const Context& context, const Buffer& weight) {
  const WeightFormat& format = weight.format;
  product.format = four_bit_format_of(format);
  product.groups = {context.data<void>(weight.scales), context.data<uint8_t>(weight.zero_points),
                    std::countr_zero<uint32_t>(std::max(1, format.block_cols / kFourBitColumnUnit)),
                    band_shift_of(weight.capacity)};
  if (product.format == Format::kMxfp4W4A8) {
    product.groups.row_peaks = context.row_peaks[weight.scales.value];
  }
  if (weight.tensor_scales.valid()) {
    product.scales = {context.data<float>(weight.tensor_scales), format.tensor_scale_cols(),
                      std::countr_zero<uint32_t>(format.tensor_scale_rows)};
    product.fp4_inputs = suits_native_fp4(weight);
  }
  return product;
}

// What tiles of kStreamingTileRows would read at most. Both of the experts' products count as their
// first, so that they take the same kernel.
int64_t streamed_weights(const GroupedGemm& gemm) {
  const Product& product = gemm.any_product();
  const int64_t tiles = gemm.max_tiles + ceil_div(gemm.dense_rows, kStreamingTileRows);
  return tiles * product.n * product.k * (gemm.gated() || gemm.max_tiles > 0 ? 2 : 1);
}

bool suits_tall_four_bit(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  if (gemm.max_tiles > 0) return tile_rows > kStreamingTileRows;
  const bool banded = gemm.dense.groups.band_shift > 0 && gemm.dense.n % kBandRows == 0;
  if (gemm.epilogue == Epilogue::kStoreFloat || !banded) return false;
  return context.program.deterministic || streamed_weights(gemm) > few_weights(context);
}

// Few items are cut along k, and tall ones are slow to add up again. Where k is short, that costs
// more than lower tiles do.
int dense_four_bit_tile_rows(const Context& context, const GroupedGemm& gemm) {
  constexpr int kShortK = 4096;
  const int64_t panels = ceil_div(gemm.dense.n * (gemm.gated() ? 2 : 1), kFourBitPanelRows);
  const int rows = four_bit_tile_rows(context, gemm.dense_rows);
  const bool few = 4 * panels * ceil_div(gemm.dense_rows, rows) <= context.multiprocessors;
  return few && gemm.dense.k <= kShortK && rows > kFourBitRowUnit ? rows / 2 : rows;
}

bool suits_fp8_few_rows(const Context& context, const GroupedGemm& gemm) {
  // A dense product hides its start behind the kernels before it, but not the adding of many parts.
  constexpr int kLeastRowsEach = 48;  // Of weights, for each multiprocessor.
  const bool quick =
      gemm.max_tiles == 0 && gemm.dense.n >= kLeastRowsEach * context.multiprocessors;
  const int64_t few = few_weights(context) / (quick ? 2 : 1);
  return context.generation == kHopper && gemm.format() == Format::kFp8 &&
         !context.program.deterministic && gemm.any_product().k % kScaleCols == 0 &&
         streamed_weights(gemm) > few;
}

void run_few_rows(const Context& context, const GroupedGemm& gemm) {
  if (!suits_fp8_few_rows(context, gemm)) return run_streaming(context, gemm);
  if (gemm.dense_rows == 0 || gemm.dense.k == gemm.any_product().k) {
    return run_fp8_few_rows(context, gemm);
  }
  // The shared expert has another width. It comes last, so that the others' product starts early.
  GroupedGemm routed = gemm;
  routed.dense_rows = 0;
  run_fp8_few_rows(context, routed);
  run_streaming(context, gemm.dense_part());
}

}  // namespace

Format four_bit_format_of(const WeightFormat& format) {
  if (format.element == Element::kInt4) {
    return format.has_zero_points ? Format::kInt4WithZeroPoints : Format::kInt4;
  }
  if (format.scale_type != ScaleType::kE8M0) return Format::kNvfp4;
  return format.input_element == Element::kE4M3 ? Format::kMxfp4W4A8 : Format::kMxfp4;
}

Product product_of(const Context& context, const void* in, BufferId weight, void* out, int n,
                   void* quantised) {
  if (!weight.valid()) return {};
  const Buffer& buffer = context.program[weight];
  Product product{in, context.data<void>(weight), out, n, context.cols(weight)};
  product.quantised = quantised;
  if (buffer.format.is_four_bit()) return with_four_bit_scales(product, context, buffer);
  if (buffer.dtype != DType::kF8E4M3) return product;
  product.format = n % 8 == 0 ? fp8_format_of(buffer) : Format::kIrregularFp8;
  product.scales = {.values = context.data<float>(buffer.scales),
                    .stride = context.cols(buffer.scales),
                    .row_shift = std::countr_zero<uint32_t>(buffer.format.block_rows),
                    .col_shift = std::countr_zero<uint32_t>(buffer.format.block_cols)};
  product.input_scale_format = buffer.format.input_scale_format;
  if (in == context.rounded.source && product.input_scale_format == context.rounded.format) {
    product.rounded = context.rounded.data;
  }
  return product;
}

int64_t quantised_bytes(const Program& program, BufferId weight, int64_t rows) {
  if (!weight.valid() || fp8_format_of(program[weight]) != Format::kFp8) return 0;
  const int64_t k = program[weight].cols;
  return rows * (k + ceil_div(k, kScaleCols) * size_of(DType::kF32));
}

int tall_tile_rows(const Context& context, Format format) {
  if (format == Format::kIrregularFp8) return kStreamingTileRows;
  if (is_four_bit(format))
    return context.generation == kHopper ? kFourBitTileRows : kFourBitLowTileRows;
  if (context.generation != kHopper || format == Format::kFp8ByRow) return kPortableTileRows;
  return format == Format::kFp8 ? kHopperFp8TileRows : kHopperTileRows;
}

int four_bit_tile_rows(const Context& context, int rows) {
  const auto enough = static_cast<int>(std::bit_ceil<uint32_t>(rows));
  return std::clamp(enough, kFourBitRowUnit / 2, tall_tile_rows(context, Format::kMxfp4));
}

int tile_row_unit(const Context& context, Format format) {
  if (is_four_bit(format)) return kFourBitRowUnit;
  return context.generation == kHopper && format == Format::kFp8 ? kHopperFp8TileRows / 2 : 16;
}

void run_grouped(const Context& context, const GroupedGemm& gemm, int tile_rows) {
  if (gemm.dense_rows == 0 && gemm.max_tiles == 0) return;
  if (tile_rows == kNativeFp4TileRows) return run_native_fp4(context, gemm);
  if (is_four_bit(gemm.format())) {
    if (!suits_tall_four_bit(context, gemm, tile_rows))
      return run_four_bit_streaming(context, gemm);
    run_four_bit_tall(context, gemm,
                      gemm.max_tiles > 0 ? tile_rows : dense_four_bit_tile_rows(context, gemm));
  } else if (gemm.format() == Format::kIrregularFp8) {
    run_irregular(context, gemm);
  } else if (tile_rows == kStreamingTileRows) {
    run_few_rows(context, gemm);
  } else if (context.generation != kHopper || gemm.format() == Format::kFp8ByRow) {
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
