#include "backend/cuda/attention/mla_projections.cuh"
#include "backend/cuda/attention/panels.cuh"
#include "backend/cuda/attention/rope.cuh"
#include "backend/cuda/divisor.h"

// The small kernels around MLA decode. The first caches the new tokens and absorbs kv_up's key rows
// into the queries; the last merges split-KV results and applies kv_up's value rows.
//   Tiles: one head and 32 or 64 rows, by 64 columns when absorbing and 32 when unabsorbing. With
//          at most four rows, one kernel merges and unabsorbs, in plain float32.
//   Warps: four, each with 16 rows and half the columns. The weights are requested before the
//          previous kernel has ended.
//   Bound: launch latency, and reading kv_up.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTileRows = 32;

// For each head, its columns of `in` times a part of its kv_up.
struct Projection {
  const bf16* in;
  int in_cols;
  const bf16* kv_up;
  bf16* out;
  int rows;
  int heads;

  // Taller blocks read the weights less often, which counts once the blocks fill the GPU.
  constexpr int block_rows() const { return rows * heads > 2048 ? 2 * kTileRows : kTileRows; }
};

template <class Heads>
struct Absorb : Heads {
  static constexpr int kDepth = Heads::kNope;
  static constexpr int kWidth = kLatentDim;
  static constexpr int kBlockCols = 64;
  static constexpr int kMostHeadRows = 8192;  // See is_tall().
  static constexpr int kInHeadDim = Heads::kNope + kRopeDim;
  static constexpr int kOutHeadDim = kMlaCacheDim;
  using Weights = Panels<kDepth>;

  static __device__ void request(Weights weights, const bf16* head_up, int col) {
    weights.template fill<kBlockCols, kThreads>(head_up + col, kLatentDim, kDepth);
  }
  static __device__ void multiply(Weights weights, float (&low)[4], float (&high)[4],
                                  const uint32_t (&in)[4], int k, int col) {
    weights.multiply(low, high, in, k, col);
  }
};

template <class Heads>
struct Unabsorb : Heads {
  static constexpr int kDepth = kLatentDim;
  static constexpr int kWidth = Heads::kValue;
  static constexpr int kBlockCols = 32;
  static constexpr int kMostHeadRows = 4096;
  static constexpr int kInHeadDim = kMlaCacheDim;
  static constexpr int kOutHeadDim = Heads::kValue;
  using Weights = Panels<kBlockCols>;

  static __device__ void request(Weights weights, const bf16* head_up, int col) {
    weights.template fill<kDepth, kThreads>(head_up + (Heads::kNope + col) * kLatentDim, kLatentDim,
                                            kBlockCols);
  }
  static __device__ void multiply(Weights weights, float (&low)[4], float (&high)[4],
                                  const uint32_t (&in)[4], int k, int col) {
    weights.multiply_transposed(low, high, in, col, k);
  }
};

template <class P>
LaunchDims geometry_of(const Projection& projection) {
  const int row_blocks = ceil_div(projection.rows, projection.block_rows());
  return {dim3(P::kWidth / P::kBlockCols * projection.heads * row_blocks), dim3(kThreads),
          (P::kBlockCols + projection.block_rows()) * P::kDepth * int{sizeof(bf16)}};
}

// One block's part: some rows by kBlockCols of one head. Each warp takes a quarter of every tile.
template <class P>
__device__ void project(const Projection& projection, int block, Stamp stamp) {
  extern __shared__ __align__(128) char shared[];
  constexpr int kParts = P::kWidth / P::kBlockCols;
  constexpr int kWarpCols = P::kBlockCols / 2;
  const int col = block % kParts * P::kBlockCols;
  const int head = block / kParts % projection.heads;
  const int64_t first_row = block / kParts / projection.heads * projection.block_rows();
  const int rows = min(projection.block_rows(), static_cast<int>(projection.rows - first_row));
  const typename P::Weights weights{shared_address(shared)};
  const auto tile_of = [&](int row) {
    const int rows_before = P::kBlockCols + row / kTileRows * kTileRows;
    return Panels<kTileRows>{weights.base + rows_before * P::kDepth * int{sizeof(bf16)}};
  };

  P::request(weights, projection.kv_up + head * (P::kNope + P::kValue) * kLatentDim, col);
  enter_op(stamp);
#pragma unroll 1
  for (int row = 0; row < rows; row += kTileRows) {
    tile_of(row).template fill<P::kDepth, kThreads>(
        projection.in + (first_row + row) * projection.in_cols + head * P::kInHeadDim,
        projection.in_cols, rows - row);
  }
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  const int warp_col = threadIdx.x / kWarpSize % 2 * kWarpCols;
  const int out_cols = projection.heads * P::kOutHeadDim;
  bf16* out = projection.out + first_row * out_cols + head * P::kOutHeadDim + col + warp_col;
#pragma unroll 1
  for (int row = threadIdx.x / kWarpSize / 2 * 16; row < rows; row += kTileRows) {
    float sums[kWarpCols / 8][4] = {};
#pragma unroll
    for (int k = 0; k < P::kDepth; k += 16) {
      uint32_t operand[4];
      tile_of(row).load(operand, row % kTileRows, k);
#pragma unroll
      for (int i = 0; i < kWarpCols / 8; i += 2) {
        P::multiply(weights, sums[i], sums[i + 1], operand, k, warp_col + 8 * i);
      }
    }
    store_sums(sums, out + row * out_cols, out_cols, rows - row);
  }
}

struct NewTokens {
  bf16* q;
  const bf16* kv;  // From kv_column on.
  int kv_cols;
  const float* kv_norm;
  Plane cache;
  Plane rotated_keys;
  Rope rope;
  float epsilon;
  int count;
  Divisor blocks;  // Of each token.
};

// One warp normalises a latent, 16 values to a lane. It reads the weights before enter_op().
class LatentNorm {
 public:
  __device__ explicit LatentNorm(const float* weight) {
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      *reinterpret_cast<float4*>(&weight_[i]) =
          *reinterpret_cast<const float4*>(weight + column() + i);
    }
  }

  __device__ void apply(const bf16* latent, float epsilon, const Plane& cache, int64_t row) const {
    float values[2][8];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      unpack_bf16(reinterpret_cast<const uint4*>(latent + column())[i], values[i]);
      for (const float value : values[i]) squares += value * value;
    }
    const float factor = rsqrtf(warp_sum(squares) / kLatentDim + epsilon);
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i / 8][i % 8] *= factor * weight_[i];
    cache.store<kCacheScaleCols / 16>(row, {column(), column() + 8}, values);
  }

 private:
  static __device__ int column() { return threadIdx.x % kWarpSize * 16; }

  alignas(16) float weight_[16];
};

constexpr int kHeadsAtOnce = (kThreads - kWarpSize) / HeadPart<kRopeDim>::kThreads;

// The first warp of a token's first block takes the latent. The other warps of all its blocks take
// the query heads, and the key as one more.
template <class Heads>
__device__ void store_token(const NewTokens& tokens, const Projection& absorb,
                            const DeviceBatch& batch, int block, Stamp stamp) {
  using Part = HeadPart<kRopeDim>;
  const int64_t token = block / tokens.blocks;
  const int first_head = block % tokens.blocks * kHeadsAtOnce;
  __shared__ float2 turns[kRopeDim / 2];
  const int64_t cache_row = batch.cache_rows[token];
  const LatentNorm norm(tokens.kv_norm);
  tokens.rope.tabulate(turns, batch.positions[token]);
  enter_op(stamp);
  if (cache_row < 0) return;

  const bf16* kv = tokens.kv + token * tokens.kv_cols;
  if (threadIdx.x < kWarpSize) {
    if (first_head == 0) norm.apply(kv, tokens.epsilon, tokens.cache, cache_row);
    return;
  }
  for (int head = first_head + (threadIdx.x - kWarpSize) / Part::kThreads; head <= absorb.heads;
       head += tokens.blocks.value() * kHeadsAtOnce) {
    const bool is_key = head == absorb.heads;
    bf16* query =
        tokens.q + token * absorb.in_cols + head * (Heads::kNope + kRopeDim) + Heads::kNope;
    bf16* absorbed = absorb.out + (token * absorb.heads + head) * kMlaCacheDim + kLatentDim;
    Part part(tokens.rope, is_key ? kv + kLatentDim : query);
    part.rotate(turns);
    bf16* turned_query = token < absorb.rows ? absorbed : query;
    part.store(is_key ? tokens.rotated_keys.at<bf16>(cache_row) : turned_query);
  }
}

// The two jobs are independent, and share a kernel only to save a launch.
template <class Heads>
__global__ __launch_bounds__(kThreads) void store_and_absorb_kernel(const NewTokens tokens,
                                                                    const Projection absorb,
                                                                    const DeviceBatch batch,
                                                                    Stamp stamp) {
  let_next_kernel_start();
  const int block = blockIdx.x;
  const int storing = tokens.count * tokens.blocks.value();
  if (block < storing) {
    store_token<Heads>(tokens, absorb, batch, block, stamp);
  } else {
    project<Absorb<Heads>>(absorb, block - storing, stamp);
  }
}

// For queries that are rotated already. The first blocks each copy that part of one row.
template <class Heads>
__global__ __launch_bounds__(kThreads) void absorb_rotated_kernel(const Projection absorb,
                                                                  Stamp stamp) {
  constexpr int kPieces = kRopeDim / 8;
  const int block = blockIdx.x;
  if (block >= absorb.rows) return project<Absorb<Heads>>(absorb, block - absorb.rows, stamp);
  enter_op(stamp);
  const bf16* from = absorb.in + int64_t{block} * absorb.in_cols + Heads::kNope;
  bf16* to = absorb.out + int64_t{block} * absorb.heads * kMlaCacheDim + kLatentDim;
  for (int i = threadIdx.x; i < absorb.heads * kPieces; i += kThreads) {
    const int head = i / kPieces;
    reinterpret_cast<uint4*>(to + head * kMlaCacheDim)[i % kPieces] =
        reinterpret_cast<const uint4*>(from + head * (Heads::kNope + kRopeDim))[i % kPieces];
  }
}

template <class Heads>
__global__ __launch_bounds__(kThreads) void unabsorb_kernel(const Projection projection,
                                                            Stamp stamp) {
  let_next_kernel_start();
  project<Unabsorb<Heads>>(projection, blockIdx.x, stamp);
}

constexpr int kFusedWarps = kLatentDim / 64;
constexpr int kFusedCols = 32;

// The grid is [runs of outputs, heads, rows]. A warp takes 64 latents, and each of the four ways
// that merged them then takes eight of the outputs.
template <class Heads>
__global__ __launch_bounds__(kFusedWarps* kWarpSize,
                             2) void merge_and_unabsorb_kernel(const SplitKvResults partials,
                                                               const AttendedKeys keys,
                                                               const bf16* kv_up, bf16* out,
                                                               Stamp stamp) {
  __shared__ float shares[kFusedWarps][kFusedCols];
  let_next_kernel_start();
  const int head = blockIdx.y;
  const int row = blockIdx.z;
  const int warp = threadIdx.x / kWarpSize;
  const int latent = 64 * warp + lane() % 8 * 8;
  const int first_output = blockIdx.x * kFusedCols;
  const bf16* up = kv_up + (head * (Heads::kNope + Heads::kValue) + Heads::kNope + first_output +
                            lane() / 8 * 8) *
                               kLatentDim;
  uint4 weights[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weights[i] = *reinterpret_cast<const uint4*>(up + i * kLatentDim + latent);
  }
  const bool padding = keys.count(row) == 0;
  enter_op(stamp);

  float merged[8];
  partials.merge<4>(merged, padding, row, head, latent);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float weight[8];
    unpack_bf16(weights[i], weight);
    float sum = 0;
    for (int j = 0; j < 8; ++j) sum += weight[j] * merged[j];
    sum = warp_sum<8>(sum);
    if (lane() % 8 == i) shares[warp][lane()] = sum;
  }
  __syncthreads();
  if (warp > 0) return;
  float sum = 0;
  for (const auto& share : shares) sum += share[lane()];
  out[(row * partials.heads + head) * Heads::kValue + first_output + lane()] =
      __float2bfloat16(sum);
}

// The small blocks here fill the GPU even with few rows, but they read the weights again and again.
// The tall kernels add in the same order, and give the same bits.
template <class P>
bool is_tall(int rows, const op::MlaAttention& op) {
  return DeepSeekHeads::fits(op) && rows * op.heads > P::kMostHeadRows;
}

template <class Heads>
void store_and_absorb_as(const Context& context, const op::MlaAttention& op, int rows,
                         bf16* absorbed) {
  // Each pass over some heads waits for its loads, so few tokens have more blocks.
  const int64_t blocks = std::min(ceil_div(op.heads + 1, kHeadsAtOnce),
                                  ceil_div(2 * context.multiprocessors, context.rows(op.q)));
  const NewTokens tokens{.q = context.data<bf16>(op.q),
                         .kv = context.data<bf16>(op.kv) + op.kv_column,
                         .kv_cols = context.cols(op.kv),
                         .kv_norm = context.data<float>(op.kv_norm),
                         .cache = Plane::of(context, op.cache),
                         .rotated_keys = Plane::of_rotated_keys(context, op),
                         .rope = {context, op.rope},
                         .epsilon = op.epsilon,
                         .count = context.rows(op.q),
                         .blocks = Divisor(blocks)};
  const bool tall = is_tall<Absorb<Heads>>(rows, op);
  const Projection absorb{tokens.q, context.cols(op.q), context.data<bf16>(op.kv_up),
                          absorbed, tall ? 0 : rows,    op.heads};
  LaunchDims geometry = geometry_of<Absorb<Heads>>(absorb);
  geometry.grid.x += tokens.count * blocks;
  launch(context, store_and_absorb_kernel<Heads>, geometry, tokens, absorb, context.device_batch,
         context.stamp);
  if (tall) absorb_tall(context, op, {0, rows}, absorbed);
}

template <class Heads>
void merge_and_project_as(const Context& context, const op::MlaAttention& op, Range rows,
                          const DecodeParams& decode) {
  const bf16* kv_up = context.data<bf16>(op.kv_up);
  bf16* out = context.data<bf16>(op.out) + rows.begin * context.cols(op.out);
  const int count = static_cast<int>(rows.size());
  const bf16* merged = decode.partials.merged;
  if (merged == nullptr) {
    launch(context, merge_and_unabsorb_kernel<Heads>,
           {dim3(Heads::kValue / kFusedCols, op.heads, count), dim3(kFusedWarps * kWarpSize)},
           decode.partials, decode.keys, kv_up, out, context.stamp);
    return;
  }
  merge_partials(context, decode);
  if (is_tall<Unabsorb<Heads>>(count, op)) return unabsorb_tall(context, op, rows, merged);
  const Projection projection{merged, op.heads * kMlaCacheDim, kv_up, out, count, op.heads};
  launch(context, unabsorb_kernel<Heads>, geometry_of<Unabsorb<Heads>>(projection), projection,
         context.stamp);
}

}  // namespace

void store_and_absorb(const Context& context, const op::MlaAttention& op, int rows,
                      bf16* absorbed) {
  if (GlmHeads::fits(op)) return store_and_absorb_as<GlmHeads>(context, op, rows, absorbed);
  store_and_absorb_as<DeepSeekHeads>(context, op, rows, absorbed);
}

void absorb_rotated(const Context& context, const op::MlaAttention& op, Range rows,
                    bf16* absorbed) {
  if (DeepSeekHeads::fits(op)) return absorb_tall(context, op, rows, absorbed);
  const int cols = context.cols(op.q);
  const Projection absorb{context.data<bf16>(op.q) + rows.begin * cols,
                          cols,
                          context.data<bf16>(op.kv_up),
                          absorbed,
                          static_cast<int>(rows.size()),
                          op.heads};
  LaunchDims geometry = geometry_of<Absorb<GlmHeads>>(absorb);
  geometry.grid.x += absorb.rows;
  launch(context, absorb_rotated_kernel<GlmHeads>, geometry, absorb, context.stamp);
}

void merge_and_project(const Context& context, const op::MlaAttention& op, Range rows,
                       const DecodeParams& decode) {
  if (GlmHeads::fits(op)) return merge_and_project_as<GlmHeads>(context, op, rows, decode);
  merge_and_project_as<DeepSeekHeads>(context, op, rows, decode);
}

}  // namespace lockstep::cuda
