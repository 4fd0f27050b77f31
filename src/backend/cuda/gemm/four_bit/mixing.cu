#include "backend/cuda/gemm/four_bit/mixing.h"

#include <algorithm>

#include "backend/cuda/gemm/four_bit/slab.cuh"
#include "backend/cuda/gemm/operands.cuh"

// The second product of four-bit experts, and the weighted sum of each token's results.
//   Tiles: a block takes 32 columns of the output, with a slab (slab.cuh) for every tile of rows. A
//          step is one span of one tile, and leaves its weighted terms in shared memory.
//   Warps: up to 16 take the steps in turn. Then each adds up a token's terms, in the order of its
//          choices.
//   Bound: latency. All weights are in shared memory before the first product has ended. A shared
//          expert in bfloat16 or FP8 has had its first product earlier, and is done by then.
namespace lockstep::cuda::four_bit {
namespace {

constexpr int kMostSteps = 40;
constexpr int kMostTerms = 96;

// What one span of one choice adds to a row of the block's output.
using Term = float[kSlabRows];

// The dense product counts as each token's last choice. In four bits it is also the first tile,
// with the last places.
struct Plan {
  GroupedGemm gemm;
  Divisor spans;    // Of a tile.
  Divisor choices;  // Of a token.
  const float* weights = nullptr;
  bf16* out = nullptr;

  explicit Plan(const GroupedGemm& down)
      : gemm(down),
        spans(ceil_div(down.routed.k, kSpanCols)),
        choices(down.top_k + (down.dense_rows > 0 ? 1 : 0)) {}

  constexpr int dense_tiles() const {
    return gemm.dense_rows > 0 && is_four_bit(gemm.dense.format) ? 1 : 0;
  }
  constexpr int tiles() const { return dense_tiles() + gemm.max_tiles; }
  constexpr int most_rows() const {
    return gemm.tokens < kStreamingTileRows ? gemm.tokens : kStreamingTileRows;
  }
  constexpr int steps() const { return tiles() * spans.value(); }
  constexpr int token_terms() const { return choices.value() * spans.value(); }
  constexpr int terms() const { return gemm.tokens * token_terms(); }
  constexpr const Product& product_of(int tile) const {
    return tile < dense_tiles() ? gemm.dense : gemm.routed;
  }
};

// What the kernels before the first product have written.
struct Routing {
  struct alignas(8) Place {
    int first_term;
    float weight;
  };

  Tile tiles[kMostSteps];
  Place places[kMostTerms];

  // The whole block calls it.
  __device__ void load(const Plan& plan) {
    const GroupedGemm& gemm = plan.gemm;
#pragma unroll 1
    for (int i = threadIdx.x; i < gemm.tokens * plan.choices.value(); i += blockDim.x) {
      int4 tile{0, 0, gemm.dense_rows};
      if (i >= plan.dense_tiles() && i < plan.tiles()) {
        tile = __ldcg(reinterpret_cast<const int4*>(gemm.tiles + i - plan.dense_tiles()));
      }
      const int token = i / plan.choices;
      const int choice = token * gemm.top_k + i % plan.choices;
      const bool routed = i % plan.choices < gemm.top_k;
      const int place = routed ? __ldcg(gemm.places + choice) : gemm.max_places + token;
      const float weight = routed ? __ldcg(plan.weights + choice) : 1;
      if (i < plan.tiles()) tiles[i] = {tile.x, tile.y, tile.z};
      if (place >= 0) places[place] = {i * plan.spans.value(), weight};
    }
  }
};

template <class Codes>
class Mixer {
 public:
  __device__ Mixer(const Plan& plan, const Routing& routing, std::byte* slabs, Term* terms,
                   std::byte* inputs)
      : plan_(plan),
        routing_(routing),
        slabs_(slabs),
        terms_(terms),
        inputs_(inputs, plan.most_rows()) {}

  // A whole warp calls it, and arrives at `full` once.
  __device__ void request(int tile, Barrier& full) const {
    if (routing_.tiles[tile].rows > 0) {
      const int row = first_weight_row(tile);
      slab_of(tile).request(plan_.product_of(tile),
                            {{row, row + kBandRows}, {kBandRows, kBandRows}}, 0, full);
    } else if (lane() == 0) {
      full.arrive();
    }
  }

  __device__ bool has(int step) const {
    return step < plan_.steps() && routing_.tiles[step / plan_.spans].rows > 0;
  }

  // Lane i of a quad returns Codes::row_factor() for the quad's sums 2 * i and 2 * i + 1.
  __device__ float request_input(int step, int slot) const {
    const int tile = min(step / plan_.spans, plan_.tiles() - 1);
    const Tile own = routing_.tiles[tile];
    const Product& product = plan_.product_of(tile);
    inputs_.request(slot, product, step < plan_.steps() ? own.rows : 0, own.first_row + lane() / 4,
                    step % plan_.spans);
    return Codes::row_factor(
        product.scales.of_row(first_weight_row(tile) + lane() % 4 * 8 + lane() / 4));
  }

  __device__ void multiply(int step, int slot, float factor) const {
    const int tile = step / plan_.spans;
    const int span = step % plan_.spans;
    const Tile own = routing_.tiles[tile];
    SpanSums sums = {};
    slab_of(tile).multiply(plan_.product_of(tile), 0, span, inputs_.take(slot, own.rows), sums);
#pragma unroll
    for (int i = 0; i < kSlabRows / 4; ++i) sums[i] *= __shfl_sync(kWholeWarp, factor, i / 2, 4);
    const int first_place = tile < plan_.dense_tiles() ? plan_.gemm.max_places : own.first_row;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int row = lane() % 4 * 2 + odd;
      if (row >= own.rows) break;
      const Routing::Place place = routing_.places[first_place + row];
#pragma unroll
      for (int i = 0; i < kSlabRows / 8; ++i) {
        terms_[place.first_term + span][i * 8 + lane() / 4] = place.weight * sums[2 * i + odd];
      }
    }
  }

  // A lane has a column.
  __device__ float mix(int token) const {
    constexpr int kAtOnce = 10;
    const Term* own = terms_ + token * plan_.token_terms();
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < plan_.token_terms(); first += kAtOnce) {
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i)
        sum += i < plan_.token_terms() ? own[i][lane()] : 0;
    }
    return sum;
  }

 private:
  __device__ int first_weight_row(int tile) const {
    return routing_.tiles[tile].expert * plan_.gemm.routed.n + blockIdx.x * kSlabRows;
  }
  __device__ Slab<Codes> slab_of(int tile) const {
    return {slabs_ + tile * Slab<Codes>::bytes(plan_.spans.value()), plan_.spans.value()};
  }

  const Plan& plan_;
  const Routing& routing_;
  std::byte* slabs_;
  Term* terms_;
  SpanInputs inputs_;
};

// A warp's term of a dense product that is not in four bits: one band, over every `spans`-th chunk.
template <class Operand>
__device__ void multiply_wider(const Plan& plan, int band, int span, Term* terms) {
  const Product& product = plan.gemm.dense;
  const int row = blockIdx.x * kSlabRows + band * kBandRows + lane() / 4;
  const int row_pieces = product.k * Operand::kWeightBytes / sizeof(uint4);
  const uint4* upper = static_cast<const uint4*>(product.weights) + int64_t{row} * row_pieces;
  const uint4* input =
      static_cast<const uint4*>(product.in) +
      min(lane() / 4, plan.gemm.dense_rows - 1) * row_pieces * Operand::kInputPieces;
  float sums[4] = {};
#pragma unroll 1
  for (int chunk = span; chunk * kChunkPieces < row_pieces; chunk += plan.spans.value()) {
    WeightPieces weights{};
    Operand operand;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if constexpr (Operand::kScaled)
        operand.scales[half] = product.scales.of_row(row + 8 * half)[chunk];
      const int piece = chunk * kChunkPieces + lane_piece(half);
      if (piece >= row_pieces) continue;
      weights.upper[half] = __ldcs(upper + piece);
      weights.lower[half] = __ldcs(upper + 8 * row_pieces + piece);
#pragma unroll
      for (int i = 0; i < Operand::kInputPieces; ++i) {
        operand.input[half][i] = __ldcg(input + piece * Operand::kInputPieces + i);
      }
    }
    operand.multiply(weights, sums);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = lane() % 4 * 2 + i % 2;
    if (token >= plan.gemm.dense_rows) continue;
    const int term = (token + 1) * plan.token_terms() - plan.spans.value() + span;
    terms[term][band * kBandRows + i / 2 * 8 + lane() / 4] = sums[i];
  }
}

// Shared memory holds the slabs, the terms, and each warp's SpanInputs.
template <class Codes>
__global__ __launch_bounds__(kMostSlabWarps* kWarpSize,
                             2) void multiply_and_mix_kernel(const __grid_constant__ Plan plan,
                                                             Stamp stamp) {
  extern __shared__ __align__(128) std::byte memory[];
  __shared__ Routing routing;
  __shared__ Barrier full[1];
  let_next_kernel_start();
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0);
  const int warps = blockDim.x / kWarpSize;
  const int tokens = plan.gemm.tokens;
  auto* terms = reinterpret_cast<Term*>(memory + Slab<Codes>::bytes(plan.steps()));
  // The terms of other ranks' experts stay zero.
#pragma unroll 1
  for (int i = warp; i < plan.terms(); i += warps) terms[i][lane()] = 0;
  routing.load(plan);
  open_barriers(full, plan.tiles());
  auto* inputs = reinterpret_cast<std::byte*>(terms + plan.terms());
  const Mixer<Codes> mixer(plan, routing, memory, terms,
                           inputs + warp * SpanInputs::bytes(plan.most_rows()));
#pragma unroll 1
  for (int tile = warp; tile < plan.tiles(); tile += warps) mixer.request(tile, full[0]);
  if (plan.gemm.dense_rows > 0 && plan.dense_tiles() == 0) {
#pragma unroll 1
    for (int i = warp; i < 2 * plan.spans.value(); i += warps) {
      if (plan.gemm.dense.format == Format::kBf16) {
        multiply_wider<Bf16Operand>(plan, i % 2, i / 2, terms);
      } else {
        multiply_wider<Fp8Operand>(plan, i % 2, i / 2, terms);
      }
    }
  }
  enter_op(stamp);
  float factor = mixer.request_input(warp, 0);
  full[0].wait(0);
#pragma unroll 1
  for (int step = warp, slot = 0; mixer.has(step); step += warps, slot ^= 1) {
    const float next_factor = mixer.request_input(step + warps, slot ^ 1);
    mixer.multiply(step, slot, factor);
    factor = next_factor;
  }
  __syncthreads();
#pragma unroll 1
  for (int token = warp; token < tokens; token += warps) {
    plan.out[token * plan.gemm.routed.n + blockIdx.x * kSlabRows + lane()] =
        __float2bfloat16(mixer.mix(token));
  }
}

}  // namespace

bool can_mix(const Context& context, const GroupedGemm& down) {
  const Plan plan(down);
  return is_four_bit(down.routed.format) && !context.program.deterministic &&
         down.routed.n % kSlabRows == 0 && down.dense_rows <= kStreamingTileRows &&
         plan.steps() <= kMostSteps && plan.terms() <= kMostTerms;
}

void multiply_and_mix(const Context& context, const GroupedGemm& down,
                      const ExpertOutputs& mixture) {
  Plan plan(down);
  plan.weights = mixture.weights;
  plan.out = context.data<bf16>(mixture.out);
  const int blocks = down.routed.n / kSlabRows;
  // So many warps have room beside the first product.
  const int room = (kMostSlabWarps + 2) * context.multiprocessors;
  const int most_warps = std::clamp(room / blocks, 1, kMostSlabWarps);
  const auto warps = static_cast<int>(ceil_div(plan.steps(), ceil_div(plan.steps(), most_warps)));
  visit_codes(down.format(), [&]<class Codes>(Codes /*format*/) {
    const int bytes = Slab<Codes>::bytes(plan.steps()) + plan.terms() * int{sizeof(Term)} +
                      warps * SpanInputs::bytes(plan.most_rows());
    launch(context, multiply_and_mix_kernel<Codes>, {dim3(blocks), dim3(warps * kWarpSize), bytes},
           plan, context.stamp);
  });
}

}  // namespace lockstep::cuda::four_bit
