#include <algorithm>
#include <bit>

#include "backend/cuda/attention/compressed.cuh"
#include "backend/cuda/cluster.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/sparse/stages.h"
#include "base/range.h"

// Radix selection of each token's top_k positions. A score and its place make up a rank that no
// other shares, and histograms raise a floor under the ranks, 12 bits at a time, until exactly
// top_k are left. After the first histogram, those still in doubt usually fit into shared memory.
// A token with many positions first selects top_k spans by their best scores. No other whole span
// can hold one of the top_k, so only their scores are ever read.
//   Tiles: a block takes one token, and a thread pieces of four scores. With few tokens and many
//          scores, up to eight blocks of a cluster share the passes over them, and the first does
//          the rest. Further blocks store the tokens of an op::CompressedAttention that follows.
//   Warps: 16, all alike.
//   Bound: latency, and with many scores the instructions for each.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;
constexpr int kOwnBins = kBins / kThreads;
constexpr int kMostInDoubt = 4096;
constexpr int kMostBlocks = 8;
constexpr int kMostPiecesAlone = 1536;  // More repay the barriers of a cluster.

using Rank = uint64_t;
using Piece = uint32_t[4];

__device__ Rank rank_of(uint32_t score, uint32_t place) {
  return Rank{score} << 32 | ~place;
}

// Room for top_k + 1 spans follows it, and then a byte for each piece.
struct Shared {
  Rank in_doubt[kMostInDoubt];
  alignas(16) int bins[kBins];  // Zero between histograms.
  int warp_totals[kThreads / kWarpSize];
  unsigned doubts;
  int cut_bin;
  int cut_count;
  int dropped;
};

// This is block `block` of the `blocks` that work on a token, which are a power of two.
struct Team {
  int block;
  int blocks;

  __device__ Team for_pieces(int pieces) const {
    return {block, pieces > kMostPiecesAlone ? blocks : 1};
  }
  __device__ void sync() const { blocks > 1 ? sync_cluster() : __syncthreads(); }
  // The same shared variable in the first block.
  template <class T>
  __device__ T* in_first(T* own) const {
    return block == 0 ? own : &in_block(*own, 0);
  }
};

// The scores to choose among. Their places count from 0, in the order of their positions.
struct Scores {
  const uint32_t* values;
  int visible;
  int pieces;
  const int32_t* spans = nullptr;  // Optional: only these.

  __device__ int first_position(int piece) const {
    constexpr unsigned kPieces = kSpanPositions / 4;
    if (spans == nullptr) return 4 * piece;
    return spans[piece / kPieces] * kSpanPositions + piece % kPieces * 4;
  }

  // Calls visit(piece, its scores) for each of this thread's. What is not visible is below all
  // else.
  template <class Visit>
  __device__ void for_each_piece(Team team, Visit visit) const {
    constexpr int kAtOnce = 4;
    const int step = team.blocks * kThreads;
#pragma unroll 1
    for (int first = team.block * kThreads + threadIdx.x; first - lane() < pieces;
         first += kAtOnce * step) {
      uint4 loaded[kAtOnce];
      int real[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int position = first_position(min(first + i * step, pieces - 1));
        loaded[i] = *reinterpret_cast<const uint4*>(values + position);
        real[i] = visible - position;
      }
      __syncwarp();  // Or the compiler puts each load off until its use.
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int piece = first + i * step;
        if (piece >= pieces) break;
        Piece four = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
        if (real[i] < 4) {
#pragma unroll
          for (int j = 0; j < 4; ++j) four[j] = j < real[i] ? four[j] : 0;
        }
        visit(piece, four);
      }
    }
  }
};

class Selector {
 public:
  // `chosen` gets a bit for each place, four to a byte.
  __device__ Selector(const Scores& scores, int top_k, Team team, Shared& shared, uint8_t* chosen)
      : scores_(scores),
        team_(team),
        shared_(shared),
        chosen_(chosen),
        excess_(4 * scores.pieces - top_k) {}

  // Writes the positions in ascending order.
  __device__ void select(int32_t* selection) {
    const auto every_score = [&](auto visit) {
      scores_.for_each_piece(team_, [&](int piece, const Piece& four) {
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(rank_of(four[i], 4 * piece + i));
      });
      if (team_.blocks > 1) pool_bins();
    };
    if (threadIdx.x == 0) shared_.doubts = 0;
    // Apart from the loop, the first digit takes much less arithmetic.
    raise_floor(every_score);
    while (doubts_ > kMostInDoubt) raise_floor(every_score);
    sort_out();
    team_.sync();
    if (team_.block > 0) return;
    const auto each_in_doubt = [&, count = doubts_](auto visit) {
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += kThreads) visit(shared_.in_doubt[i]);
    };
    while (excess_ > 0) raise_floor(each_in_doubt);
    each_in_doubt([&](Rank rank) {
      const uint32_t place = ~static_cast<uint32_t>(rank);
      if (rank < floor_) return;
      atomicOr(reinterpret_cast<uint32_t*>(chosen_) + place / 16,
               1U << (place / 4 % 4 * 8 + place % 4));
    });
    __syncthreads();
    list(selection);
  }

 private:
  // The sum of `own` over the threads before this one. A barrier must lie between two calls.
  __device__ int sum_before(int own) const {
    const int warp = threadIdx.x / kWarpSize;
    const int running = warp_running_sum(own);
    if (lane() == kWarpSize - 1) shared_.warp_totals[warp] = running;
    __syncthreads();
    return running - own +
           __reduce_add_sync(kWholeWarp, lane() < warp ? shared_.warp_totals[lane()] : 0);
  }

  // Gives every block the sum of all their histograms. Most bins are empty.
  __device__ void pool_bins() const {
    __syncthreads();
    int counts[kOwnBins];
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) counts[i] = shared_.bins[i * kThreads + threadIdx.x];
    sync_cluster();
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
#pragma unroll 1
      for (int other = 1; counts[i] > 0 && other < team_.blocks; ++other) {
        int& bin = shared_.bins[i * kThreads + threadIdx.x];
        atomicAdd(&in_block(bin, team_.block ^ other), counts[i]);
      }
    }
    sync_cluster();
  }

  // Settles the floor's next digit: it drops as many whole bins as the excess allows.
  template <class ForEach>
  __device__ void raise_floor(ForEach for_each) {
    shift_ = max(shift_ - kDigitBits, 0);
    for_each([&](Rank rank) {
      const Rank bin = (rank - floor_) >> shift_;
      if (rank >= floor_ && bin < kBins) atomicAdd(&shared_.bins[bin], 1);
    });
    __syncthreads();

    struct alignas(16) Counts {
      int of[kOwnBins];
    };
    const Counts counts = reinterpret_cast<Counts*>(shared_.bins)[threadIdx.x];
    reinterpret_cast<Counts*>(shared_.bins)[threadIdx.x] = {};
    int total = 0;
    for (const int count : counts.of) total += count;
    int below = sum_before(total);
    if (below <= excess_ && below + total > excess_) {
#pragma unroll
      for (int i = 0; i < kOwnBins; below += counts.of[i++]) {
        if (below > excess_) continue;
        shared_.cut_bin = threadIdx.x * kOwnBins + i;
        shared_.cut_count = counts.of[i];
        shared_.dropped = below;
      }
    }
    __syncthreads();
    floor_ += static_cast<Rank>(shared_.cut_bin) << shift_;
    doubts_ = shared_.cut_count;
    excess_ -= shared_.dropped;
  }

  // Chooses the ranks above the floor's bin, and collects those in it, both in the first block.
  __device__ void sort_out() const {
    Shared& first = *team_.in_first(&shared_);
    uint8_t* chosen = team_.in_first(chosen_);
    const Rank last_in_doubt = floor_ + ((Rank{1} << shift_) - 1);
    const auto least = static_cast<uint32_t>(floor_ >> 32);
    const auto most = static_cast<uint32_t>(last_in_doubt >> 32);
    scores_.for_each_piece(team_, [&](int piece, const Piece& four) {
      // The scores alone settle most.
      int bits = 0;
      int close = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (four[i] > most) bits |= 1 << i;
        if (four[i] >= least) close |= 1 << i;
      }
#pragma unroll 1
      for (close ^= bits; close != 0; close &= close - 1) {
        const int i = __ffs(close) - 1;
        const uint32_t score = i < 1 ? four[0] : i < 2 ? four[1] : i < 3 ? four[2] : four[3];
        const Rank rank = rank_of(score, 4 * piece + i);
        if (rank > last_in_doubt) {
          bits |= 1 << i;
        } else if (rank >= floor_) {
          // An addition would be shared over the warp, which few lanes do not repay.
          first.in_doubt[atomicInc(&first.doubts, kMostInDoubt)] = rank;
        }
      }
      chosen[piece] = bits;
    });
  }

  __device__ void list(int32_t* selection) const {
    // With many pieces, a thread takes the bits of four at a time.
    const int width = scores_.pieces > 2 * kThreads ? 4 : 1;
    const auto bits_from = [&](int piece) -> uint32_t {
      if (width == 1) return chosen_[piece];
      const int spare = max(0, piece + 4 - scores_.pieces);
      return *reinterpret_cast<const uint32_t*>(chosen_ + piece) & ~0U >> 8 * spare;
    };
    const int each = ((scores_.pieces + kThreads - 1) / kThreads + width - 1) & -width;
    const int begin = threadIdx.x * each;
    const int end = min(begin + each, scores_.pieces);
    int count = 0;
#pragma unroll 1
    for (int piece = begin; piece < end; piece += width) count += __popc(bits_from(piece));
    selection += sum_before(count);
#pragma unroll 1
    for (int piece = begin; piece < end; piece += width) {
      // Those four have consecutive positions, since a span is no fewer.
      const int first = scores_.first_position(piece);
      for (uint32_t bits = bits_from(piece); bits != 0; bits &= bits - 1) {
        const int bit = __ffs(bits) - 1;
        *selection++ = first + bit / 8 * 4 + bit % 8;
      }
    }
  }

  const Scores& scores_;
  Team team_;
  Shared& shared_;
  uint8_t* chosen_;
  Rank floor_ = 0;
  int shift_ = 64;  // How many of the floor's bits are still open.
  int excess_;      // The ranks from the floor up, less top_k.
  int doubts_ = 0;  // Those of them that have the floor's settled bits.
};

__device__ void select_row(const ScoredRun& run, const DeviceBatch& batch, int32_t* selection,
                           int top_k, int64_t row, Team cluster, Stamp stamp) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  auto* spans = reinterpret_cast<int32_t*>(&shared + 1);
  const int visible = visible_positions(batch, run.first_row + row, run.shift);
  const int whole_spans = visible / kSpanPositions;
  if (cluster.block >= cluster.for_pieces((visible + 3) / 4).blocks) return;
  for (int i = threadIdx.x; i < kBins; i += kThreads) shared.bins[i] = 0;
  // The rest of the positions have no best score, and are always searched.
  if (threadIdx.x == 0) spans[top_k] = whole_spans;
  __syncthreads();
  enter_op(stamp);
  if (visible <= top_k) return;

  const uint32_t* values = run.scores + row * run.stride();
  bool choosing_spans = searches_spans(visible, top_k);
  Scores scores = choosing_spans
                      ? Scores{values + run.positions, whole_spans, (whole_spans + 3) / 4}
                      : Scores{values, visible, (visible + 3) / 4};
#pragma unroll 1
  for (;; choosing_spans = false) {
    if (const Team team = cluster.for_pieces(scores.pieces); team.block < team.blocks) {
      Selector(scores, top_k, team, shared, reinterpret_cast<uint8_t*>(spans + top_k + 1))
          .select(choosing_spans ? spans : selection + (run.first_row + row) * top_k);
    }
    if (!choosing_spans) return;
    scores = {values, visible, (top_k + 1) * kSpanPositions / 4, cluster.in_first(spans)};
    cluster.for_pieces(scores.pieces).sync();
  }
}

// The grid is [rows * cluster_blocks, 2 if there is an `attention`].
__global__ __launch_bounds__(kThreads, 2) void select_kernel(
    const ScoredRun run, const DeviceBatch batch, int32_t* selection, int top_k, int cluster_blocks,
    const __grid_constant__ std::optional<CompressedLayer> attention, Stamp stamp) {
  let_next_kernel_start();
  const int row = blockIdx.x / cluster_blocks;
  const Team cluster{static_cast<int>(blockIdx.x % cluster_blocks), cluster_blocks};
  if (blockIdx.y == 0) return select_row(run, batch, selection, top_k, row, cluster, stamp);
  if (cluster.block == 0 && threadIdx.x < kVectorThreads)
    store_token(*attention, run.first_row + row, stamp);
}

}  // namespace

void select_positions(const Context& context, const Search& search, const ScoredRun& run) {
  const int top_k = context.cols(search.selection);
  const int most_scores =
      std::max(std::min(run.positions, kMostWithoutSpans * top_k), run.positions / kSpanPositions);
  const int shared_bytes = sizeof(Shared) + (top_k + 1) * sizeof(int32_t) + most_scores / 4;
  const std::optional<CompressedLayer> attention = attention_stored_by_indexer(context);
  int blocks = 1;
  if (context.generation >= kHopper && most_scores > 4 * kMostPiecesAlone) {
    blocks =
        std::bit_floor<unsigned>(std::clamp(context.multiprocessors / run.rows, 1, kMostBlocks));
  }
  launch(context, select_kernel,
         {dim3(blocks * run.rows, attention ? 2 : 1), dim3(kThreads), shared_bytes, blocks}, run,
         context.device_batch, context.data<int32_t>(search.selection), top_k, blocks, attention,
         context.stamp);
}

}  // namespace lockstep::cuda
