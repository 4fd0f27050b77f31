#include <algorithm>
#include <bit>

#include "backend/cuda/mailbox.cuh"
#include "backend/cuda/prefetch.cuh"
#include "backend/cuda/streams/mixing.cuh"
#include "base/range.h"

// op::MixStreams for many tokens, in one pass over the streams. From Hopper on.
//   Tiles: a cluster of 16 blocks takes 8 tokens at a time. A block keeps the projection's weights
//          for its part of the columns in shared memory.
//   Warps: one for each 32 columns, which lets the branch enter the streams and projects them, and
//          then writes the output of the tile before. The block's sums for a token go to the block
//          that owns the token. That has two more warps: one sends all blocks the streams' shares
//          in the output, and one works out the gates.
//   Bound: memory.
namespace lockstep::cuda {
namespace {

constexpr int kClusterBlocks = 16;
constexpr int kMostPartCols = kMaxStreamCols / kClusterBlocks;
constexpr int kOwnerThreads = 2 * kWarpSize;

// A warp's weights, as TileSums::project() wants them. All warps' TileSums follow theirs.
using WarpWeights = uint4[kStreams][2][kLogitBlocks][kWarpSize];

#if __CUDA_ARCH__ >= 900

// No delivery can overtake its readers. A block sends a tile's sums only once it has used the
// shares of the tile two before, and those come only once their sums have been read.
struct Mailboxes {
  Mailbox<StreamSums[kClusterBlocks]> sums;  // Of the token that this block owns.
  Mailbox<float4[kTileTokens]> shares[2];    // For the tiles in turn.
};

// The first row of the tile that a cluster takes in a turn.
__device__ int first_row(int turn) {
  return (turn * static_cast<int>(gridDim.y) + blockIdx.y) * kTileTokens;
}

__device__ void prefetch_token(const Mixing& mixing, int64_t row) {
  if (row >= mixing.rows) return;
  const int bytes = mixing.hidden * sizeof(bf16);
  prefetch(mixing.in + row * mixing.hidden, bytes);
  prefetch(mixing.stream(row, 0, 0), kStreams * bytes);
  prefetch(mixing.gates + row * kGates, kGates * sizeof(float));
}

// The halves of a cluster own its tiles in turn, which gives the gates the time of two tiles.
__device__ void own_tokens(const Mixing& mixing, Mailboxes& mail, Stamp stamp) {
  static_assert(kClusterBlocks == 2 * kTileTokens);
  const bool gating = threadIdx.x >= blockDim.x - kWarpSize;
  const int token = blockIdx.x % kTileTokens;
  const int half = blockIdx.x / kTileTokens;
  StreamLogits logits = mixing.make_logits();
  await_mailboxes();
  enter_op(stamp);
#pragma unroll 1
  for (int turn = half; first_row(turn) + token < mixing.rows; turn += 2) {
    if (gating && lane() == 0) mail.sums.expect(sizeof(mail.sums.contents));
    mail.sums.wait(turn / 2);
    logits.add_up(mail.sums.contents, kClusterBlocks);
    sync_threads(2, kOwnerThreads);
    if (!gating) {
      const float4 shares = logits.shares();
      auto& to = mail.shares[half];
      if (lane() < kClusterBlocks) to.send(shares, &to.contents[token], lane());
      if (lane() == 0) prefetch_token(mixing, first_row(turn + 2) + token);
    } else if (mixing.logits == kStreamLogits) {
      logits.write_gates(mixing.gates + int64_t{first_row(turn) + token} * kGates);
    }
  }
}

// A block's part of the columns, with a thread for each.
class Part {
 public:
  __device__ Part(const Mixing& mixing, Mailboxes& mail, void* memory)
      : mixing_(mixing),
        mail_(mail),
        weights_(static_cast<WarpWeights*>(memory)[warp()]),
        sums_(reinterpret_cast<TileSums*>(static_cast<WarpWeights*>(memory) + cols() / kWarpSize)) {
  }

  __device__ void run(Stamp stamp) {
    // For the output a thread has other columns, so that those of an FP8 scale are in one warp.
    const int own_token = threadIdx.x / (cols() / 8);
    const int own_col = blockIdx.x * cols() + threadIdx.x % (cols() / 8) * 8;
    if (has_columns()) load_weights();
    await_mailboxes();
    enter_op(stamp);
    load_tile(0);
#pragma unroll 1
    for (int turn = 0; first_row(turn - 1) < mixing_.rows; ++turn) {
      const int tokens = min(kTileTokens, mixing_.rows - first_row(turn));
      uint4 streams[kStreams];
      if (tokens > 0 && has_columns()) enter(first_row(turn) + lane() / 4, streams);
      const Collapse before(mixing_, first_row(turn - 1) + own_token, own_col);
      if (tokens > 0) project(turn, tokens, streams);
      load_tile(turn + 1);
      if (turn == 0) continue;
      alignas(16) rowwise::Piece weights;
      rowwise::load(mixing_.weight + min(own_col, mixing_.hidden - 8), weights);
      auto& shares = mail_.shares[(turn - 1) % 2];
      shares.wait((turn - 1) / 2);
      before.write(shares.contents[own_token], weights);
    }
  }

 private:
  static __device__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ int cols() { return blockDim.x - kOwnerThreads; }
  static __device__ int warp_col() { return blockIdx.x * cols() + warp() * kWarpSize; }
  static __device__ int lane_col() { return warp_col() + lane() % 4 * 8; }
  __device__ bool has_columns() const { return warp_col() < mixing_.hidden; }

  __device__ void load_weights() const {
#pragma unroll 1
    for (int stream = 0; stream < kStreams; ++stream) {
#pragma unroll
      for (int i = 0; i < 2 * kLogitBlocks; ++i) {
        // A quad copies 64 bytes in one piece, for two of its lanes.
        const int piece = i % 2 * 4 + lane() % 4;
        copy_async(shared_address(&weights_[stream][piece % 2][i / 2][lane() / 4 * 4 + piece / 2]),
                   mixing_.weights(i / 2 * 8 + lane() / 4, stream, warp_col() + 4 * piece));
      }
    }
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
#pragma unroll 1
    for (auto& of_stream : weights_) {
#pragma unroll
      for (int i = 0; i < 2 * kLogitBlocks; ++i) {
        uint4& own = of_stream[i % 2][i / 2][lane()];
        own = split_weights(std::bit_cast<float4>(own));
      }
    }
  }

  __device__ void load_tile(int turn) {
    terms_.load(mixing_, first_row(turn) + lane() / 4, min(lane_col(), mixing_.hidden - 8),
                lane() % 4);
  }

  __device__ void enter(int row, uint4 (&streams)[kStreams]) const {
    terms_.mix(streams);
    if (row >= mixing_.rows) return;
#pragma unroll
    for (int i = 0; i < kStreams; ++i) *mixing_.stream(row, i, lane_col()) = streams[i];
  }

  // All the part's threads call it. It sends each token's sums to its owner.
  __device__ void project(int turn, int tokens, const uint4 (&streams)[kStreams]) const {
    if (threadIdx.x == 0) mail_.shares[turn % 2].expect(tokens * sizeof(float4));
    sync_threads(1, cols());
    if (has_columns()) {
      TileSums& own = sums_[warp()];
      own.project(streams, [&](int stream, int half, int block) {
        return weights_[stream][half][block][lane()];
      });
#pragma unroll
      for (int pair = 0; pair < StreamSums::kPairs; pair += 2) {
        own.multiply(pair, streams[StreamSums::left_of(pair)],
                     streams[StreamSums::left_of(pair + 1)], streams[StreamSums::right_of(pair)]);
      }
    }
    sync_threads(1, cols());
    if (threadIdx.x >= tokens * kSumPieces) return;
    const int warps =
        min(cols(), mixing_.hidden - static_cast<int>(blockIdx.x) * cols()) / kWarpSize;
    mail_.sums.send(
        sum_pieces(sums_, warps, threadIdx.x),
        reinterpret_cast<float4*>(&mail_.sums.contents[blockIdx.x]) + threadIdx.x % kSumPieces,
        turn % 2 * kTileTokens + threadIdx.x / kSumPieces);
  }

  const Mixing& mixing_;
  Mailboxes& mail_;
  WarpWeights& weights_;
  TileSums* sums_;
  StreamTerms terms_;
};

#endif

// The grid is [a cluster, clusters that share the tiles].
__global__ __launch_bounds__(kMostPartCols +
                             kOwnerThreads) void mix_streams(const __grid_constant__ Mixing mixing,
                                                             Stamp stamp) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(16) std::byte memory[];
  __shared__ Mailboxes mail;
  open_mailboxes(mail.sums, mail.shares[0], mail.shares[1]);
  if (threadIdx.x >= blockDim.x - kOwnerThreads) return own_tokens(mixing, mail, stamp);
  Part(mixing, mail, memory).run(stamp);
#endif
}

// How many clusters the GPU runs at once. It may be none.
int resident_clusters(const LaunchDims& dims) {
  cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {kClusterBlocks, 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dims.grid,
                                  .blockDim = dims.block,
                                  .dynamicSmemBytes = static_cast<size_t>(dims.shared_bytes),
                                  .attrs = &cluster,
                                  .numAttrs = 1};
  const auto* kernel = reinterpret_cast<const void*>(mix_streams);
  int clusters = 0;
  if (cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ==
          cudaSuccess &&
      reserve_shared_memory(kernel, dims.shared_bytes) == cudaSuccess &&
      cudaOccupancyMaxActiveClusters(&clusters, mix_streams, &config) == cudaSuccess) {
    return clusters;
  }
  cudaGetLastError();  // The refusal is no fault.
  return 0;
}

}  // namespace

bool mix_in_one_pass(const Context& context, const Mixing& mixing) {
  if (context.generation < kHopper) return false;
  const int cols = round_up(mixing.hidden / kClusterBlocks, kScaleCols);
  const int shared_bytes = cols / kWarpSize * (sizeof(WarpWeights) + sizeof(TileSums));
  LaunchDims dims{dim3(kClusterBlocks), dim3(cols + kOwnerThreads), shared_bytes, kClusterBlocks};
  dims.grid.y = std::min<int>({resident_clusters(dims), context.multiprocessors,
                               static_cast<int>(ceil_div(mixing.rows, kTileTokens))});
  if (dims.grid.y > 0) launch(context, mix_streams, dims, mixing, context.stamp);
  return dims.grid.y > 0;
}

}  // namespace lockstep::cuda
