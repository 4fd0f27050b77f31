#include "backend/cuda/attention/compressor.cuh"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/sparse/hadamard.cuh"

// The first stage of op::CompressedIndexer: it compresses and caches keys, and rotates queries.
// With an FP8 cache both also get the Hadamard transform and a scale.
//   Tiles: a token has one block that compresses, and further ones in which eight lanes take a
//          query. If the token has no choice, those write its selection instead.
//   Bound: latency when decoding, and memory for prompts.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kQueryLanes = 8;
constexpr int kPoolThreads = kIndexDim / 2;

struct NewTokens {
  StepRows step;
  Compressor<kIndexDim> compressor;
  bf16* q;
  RoundedQueries rounded;
  Plane cache;
  int32_t* selection;
  Rope rope;
  int heads;
  int top_k;
  float epsilon;
};

// A query or a key, of which each of kLanes neighbouring lanes has some consecutive values.
template <int kLanes>
struct Head {
  static constexpr int kOwn = kIndexDim / kLanes;

  template <class T>
  struct alignas(std::min<size_t>(16, kOwn / 2 * sizeof(T))) Pairs {
    T of[kOwn / 2];
  };

  float values[kOwn];

  static __device__ int place() { return threadIdx.x % kLanes; }

  __device__ void load(const bf16* head) {
    const Pairs<uint32_t> pairs = reinterpret_cast<const Pairs<uint32_t>*>(head)[place()];
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) {
      const float2 pair = unpack_bf16(pairs.of[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }

  // The last kRopeDim, in adjacent pairs.
  __device__ void rotate(const Turns& turns) {
    const int first = kOwn * place() - (kIndexDim - kRopeDim);
    if (first < 0) return;
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) Rope::turn(values[i], values[i + 1], turns[(first + i) / 2]);
  }

  // In FP8 if there is a scale. The whole warp calls it.
  __device__ void store(void* head, float* scale) {
    if (scale == nullptr) {
      Pairs<uint32_t> pairs;
#pragma unroll
      for (int i = 0; i < kOwn / 2; ++i) pairs.of[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
      static_cast<Pairs<uint32_t>*>(head)[place()] = pairs;
      return;
    }
    hadamard(values, kWholeWarp);
    float largest = 0;
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    const GroupScale group = GroupScale::of<kLanes>(largest, ScaleFormat::kPowerOfTwo);
    Pairs<__nv_fp8x2_e4m3> codes;
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) {
      codes.of[i] =
          __nv_fp8x2_e4m3(float2{values[2 * i] * group.inverse, values[2 * i + 1] * group.inverse});
    }
    static_cast<Pairs<__nv_fp8x2_e4m3>*>(head)[place()] = codes;
    if (place() == 0) *scale = group.scale;
  }
};

__device__ void prepare_queries(const NewTokens& tokens, int64_t row, Stamp stamp) {
  __shared__ Turns turns;
  const int thread = (blockIdx.y - 1) * kThreads + threadIdx.x;
  const int visible = visible_positions(tokens.step.batch, row, tokens.compressor.shift());
  if (visible <= tokens.top_k) {
    enter_op(stamp);
    for (int i = thread; i < tokens.top_k; i += (gridDim.y - 1) * kThreads) {
      tokens.selection[row * tokens.top_k + i] = i < visible ? i : -1;
    }
    return;
  }
  tokens.rope.tabulate(turns, tokens.step.batch.positions[row]);
  enter_op(stamp);
  // Spare lanes in the last warp repeat its last head.
  if (thread / kWarpSize * kWarpSize / kQueryLanes >= tokens.heads) return;
  const int64_t index = row * tokens.heads + min(thread / kQueryLanes, tokens.heads - 1);
  Head<kQueryLanes> query;
  query.load(tokens.q + index * kIndexDim);
  query.rotate(turns);
  __syncwarp();
  if (!tokens.cache.is_fp8()) return query.store(tokens.q + index * kIndexDim, nullptr);
  query.store(tokens.rounded.values + index * kIndexDim, tokens.rounded.scales + index);
}

// The first warps pool, and one finishes the key. The others keep the token for later steps.
__device__ void store_key(const NewTokens& tokens, int row, Stamp stamp) {
  __shared__ Compressor<kIndexDim>::Task task;
  __shared__ __align__(16) float2 pooled[kPoolThreads];
  if (tokens.step.batch.cache_rows[row] < 0) return enter_op(stamp);
  const Compressor<kIndexDim>& compressor = tokens.compressor;
  const TokenPlace token(tokens.step, row);
  const float4 weights = reinterpret_cast<const float4*>(compressor.norm())[lane()];
  const int64_t kept_row = threadIdx.x >= kPoolThreads ? compressor.kept_row(token) : -1;
  if (threadIdx.x < kWarpSize) compressor.plan(task, tokens.step, token, tokens.rope);
  __syncthreads();
  enter_op(stamp);
  if (threadIdx.x >= kPoolThreads)
    return compressor.keep(row, kept_row, threadIdx.x - kPoolThreads, kThreads - kPoolThreads);
  if (task.entry_row < 0) return;
  pooled[threadIdx.x] = compressor.pool(task, 2 * threadIdx.x);
  sync_threads(1, kPoolThreads);
  if (threadIdx.x >= kWarpSize) return;
  const float4 mean = reinterpret_cast<const float4*>(pooled)[lane()];
  const float squares = mean.x * mean.x + mean.y * mean.y + mean.z * mean.z + mean.w * mean.w;
  const float factor = rsqrtf(warp_sum(squares) / kIndexDim + tokens.epsilon);
  Head<kWarpSize> key{{mean.x * factor * weights.x, mean.y * factor * weights.y,
                       mean.z * factor * weights.z, mean.w * factor * weights.w}};
  key.rotate(task.turns);
  if (!tokens.cache.is_fp8()) return key.store(tokens.cache.at<bf16>(task.entry_row), nullptr);
  key.store(tokens.cache.at<fp8>(task.entry_row), tokens.cache.scale_at(task.entry_row));
}

// The grid is [rows, 1 + blocks for the queries].
__global__ __launch_bounds__(kThreads,
                             4) void store_entries_kernel(const __grid_constant__ NewTokens tokens,
                                                          Stamp stamp) {
  let_next_kernel_start();
  if (blockIdx.y > 0) return prepare_queries(tokens, blockIdx.x, stamp);
  store_key(tokens, blockIdx.x, stamp);
}

}  // namespace

void store_index_keys(const Context& context, const op::CompressedIndexer& op,
                      RoundedQueries rounded) {
  const NewTokens tokens{.step = StepRows(context),
                         .compressor = {context, op.keys},
                         .q = context.data<bf16>(op.q),
                         .rounded = rounded,
                         .cache = Plane::of(context, op.cache),
                         .selection = context.data<int32_t>(op.selection),
                         .rope = {context, op.rope},
                         .heads = op.heads,
                         .top_k = context.cols(op.selection),
                         .epsilon = op.epsilon};
  const int roles = 1 + ceil_div(op.heads * kQueryLanes, kThreads);
  launch(context, store_entries_kernel, {dim3(context.rows(op.q), roles), dim3(kThreads)}, tokens,
         context.stamp);
}

}  // namespace lockstep::cuda
