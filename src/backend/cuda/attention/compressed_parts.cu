#include <algorithm>

#include "backend/cuda/attention/head_softmax.cuh"
#include "backend/cuda/attention/vector_list.cuh"
#include "backend/cuda/attention/vector_products.cuh"

// The kernel in which a token of op::CompressedAttention attends to a part of its list of vectors.
// It normalises and rotates the queries itself. When decoding without an indexer, the first part
// also stores the token.
//   Tiles: 8 or 16 heads by 32 vectors, or with wgmma 32 or 64 heads by 64. The vectors stay as
//          they are cached, in a cp.async ring of two or three rounds.
//   Warps: eight, each with 64 of the output's columns. Between the two products, all threads add
//          up the shares of the scores, and turn them into weights.
//   Bound: latency with few rows, and else the instructions that widen FP8.
namespace lockstep::cuda {
namespace {

struct Attending {
  CompressedLayer layer;
  SplitRows rows;
  SplitKvResults partials;
};

template <class Products>
struct Shared {
  typename Products::Shared products;
  union {
    typename Products::Tile tiles[Products::kStages][Products::kRoundTiles];
    NewVectors::Row new_rows[NewVectors::kMostRows];  // Before the first tile.
  };
  typename Products::Scores scores[Products::kShares];
  // What each head's output is multiplied by before a round's values are added, and after the last.
  float decays[Products::kHeads];
  float normalisers[Products::kHeads];
  float4 squares[Products::kHeads][kSlices / 4];  // Of the queries.
  Turns turns;
};

template <class Products>
class PartAttender {
 public:
  __device__ PartAttender(const Attending& attending, const ListPart& part,
                          Shared<Products>& shared)
      : layer_(attending.layer),
        partials_(attending.partials),
        part_(part),
        shared_(shared),
        products_(shared.products),
        list_(layer_, part.row, part.seen) {}

  __device__ void run(bool unstored, Stamp stamp) {
    const bool stores = unstored && part_.index == 0;
    const bool keeps = unstored && part_.index == part_.parts - 1 && first_head() == 0;
    const int64_t kept_row = keeps ? layer_.compressor.kept_row(list_.token) : -1;
    const bool known = !list_.is_selected(own_place(0));
    if (known) look_up(0);
    if (layer_.decoding) prefetch_vector();
    if (part_.parts == 1) sink_ = base2_scale(layer_.sinks[own_head(Softmax::head())]);
    // This warp has nothing to do for the new vectors, unless the chain is long.
    if (own_slice() == kSlices / 2)
      shared_.turns[lane()] = layer_.rope.turn_of(lane(), layer_.step.batch.positions[part_.row]);
    const NewVectors fresh(layer_, list_.token, shared_.new_rows,
                           stores ? min(1 + list_.token.earlier_rows, NewVectors::kMostRows) : 0);
    enter_op(stamp);
    if (stores) {
      fresh.store();
      __syncthreads();
    }
    Queries<kBlocks> queries;
    load(queries);
    if (!known) look_up(0);
#pragma unroll 1
    for (int round = 0; round < kStages - 1; ++round) request(round);
    layer_.compressor.keep(part_.row, kept_row, threadIdx.x, kVectorThreads);
    prepare(queries);
    attend();
    store_output();
  }

 private:
  static constexpr int kStages = Products::kStages;
  static constexpr int kRoundTiles = Products::kRoundTiles;
  static constexpr int kBlocks = Products::kHeads / 8;

  using Tile = typename Products::Tile;
  using Cached = typename Tile::Cached;
  using Softmax = HeadSoftmax<Products::kHeads, kRoundTiles * kTileKeys>;

  static __device__ int first_head() { return blockIdx.y * Products::kHeads; }
  // Past the last head, the block repeats that.
  __device__ int own_head(int head) const { return min(first_head() + head, layer_.heads - 1); }

  // The threads of a key look up its handles in kKeyThreads tiles at a time.
  __device__ int own_place(int first_tile) const {
    return (part_.first_tile + first_tile + threadIdx.x % kKeyThreads) * kTileKeys +
           threadIdx.x / kKeyThreads;
  }
  __device__ void look_up(int first_tile) {
    if (first_tile + threadIdx.x % kKeyThreads < part_.tiles)
      handle_ = list_.look_up(own_place(first_tile));
  }

  __device__ void prefetch_vector() const {
    if (handle_ == VectorSources::kNone) return;
    const VectorPlanes& planes = layer_.vectors[handle_];
    const int64_t row = VectorSources::row(handle_);
    constexpr int kCols = Tile::kFp8 ? kUnrotatedDim : kVectorDim;
    constexpr int kStride = 64;
#pragma unroll
    for (int col = 0; col < kCols; col += kStride / sizeof(Cached))
      prefetch_line(static_cast<const Cached*>(planes.values) + row * kCols + col);
    if constexpr (Tile::kFp8) {
      for (int col = 0; col < kRopeDim; col += kStride / sizeof(bf16))
        prefetch_line(planes.rotated + row * kRopeDim + col);
      prefetch_line(planes.scales + row * kVectorScales);
    }
  }

  __device__ void request(int round) {
    const int first = round * kRoundTiles;
#pragma unroll
    for (int i = 0; i < kRoundTiles; ++i) {
      if (first >= part_.tiles) break;
      const auto handle = __shfl_sync(kWholeWarp, handle_, first + i, kKeyThreads);
      shared_.tiles[round % kStages][i].request(
          layer_.vectors, first + i < part_.tiles ? handle : VectorSources::kNone);
    }
    commit_copies();
  }

  __device__ void load(Queries<kBlocks>& queries) const {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int64_t head = int64_t{part_.row} * layer_.heads + own_head(i / 2 * 8 + lane() / 4);
      reinterpret_cast<uint4&>(queries.words[i / 2][i % 2 * 4]) = *reinterpret_cast<const uint4*>(
          layer_.q + head * kVectorDim + own_slice() * kSliceCols + Tile::scored_column(i % 2));
    }
  }

  // Normalises and rotates them. They also take the softmax's scale.
  __device__ void prepare(Queries<kBlocks>& queries) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float squares = 0;
#pragma unroll
      for (const uint32_t word : queries.words[block]) {
        const float2 pair = unpack_bf16(word);
        squares = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares));
      }
      squares = warp_sum<4>(squares);
      if (lane() % 4 == 0)
        reinterpret_cast<float*>(shared_.squares[8 * block + lane() / 4])[own_slice()] = squares;
    }
    __syncthreads();
    if (has_rotated_slice()) {
      finish<typename Products::RotatedOperand, true>(queries);
    } else {
      finish<LatentOperand<Cached>, false>(queries);
    }
    products_.take(queries);
  }

  template <class Operand, bool kRotated>
  __device__ void finish(Queries<kBlocks>& queries) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const float factor =
          layer_.scale * norm_factor(shared_.squares[8 * block + lane() / 4], layer_.epsilon);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float2 pair = unpack_bf16(queries.words[block][i]);
        if (kRotated)
          Rope::turn(pair.x, pair.y, shared_.turns[Tile::scored_column(i / 4) / 2 + i % 4]);
        queries.words[block][i] = pack_as<Operand>(pair.x * factor, pair.y * factor);
      }
    }
  }

  __device__ void attend() {
    Softmax softmax;
#pragma unroll 1
    for (int round = 0; round * kRoundTiles < part_.tiles; ++round) {
      const auto& tiles = shared_.tiles[round % kStages];
      wait_for_copies<kStages - 2>();
      __syncthreads();
      request(round + kStages - 1);
      products_.score(tiles, shared_.scores);
      const int unrequested = (round + kStages) * kRoundTiles;
      if (unrequested % kKeyThreads == 0) look_up(unrequested);
      __syncthreads();
      const float decay = softmax.weigh(shared_.scores, [&](int key, const auto& weights) {
        products_.store_weights(Softmax::head(), key, weights);
      });
      if (Softmax::leads()) shared_.decays[Softmax::head()] = decay;
      if ((round + 1) * kRoundTiles >= part_.tiles) publish(softmax.finish(sink_));
      products_.publish_weights();
      if (round > 0) scale_output(shared_.decays);
      products_.add(tiles, out_);
    }
    scale_output(shared_.normalisers);
  }

  __device__ void publish(float2 finished) const {
    const int head = Softmax::head();
    if (!Softmax::leads()) return;
    shared_.normalisers[head] = finished.x;
    if (part_.parts > 1 && first_head() + head < layer_.heads)
      partials_.log_weights[int64_t{part_.slot} * layer_.heads + first_head() + head] = finished.y;
  }

  __device__ void scale_output(const float* factors) {
    float2 own[kBlocks];
    bool ones = true;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      own[block] = reinterpret_cast<const float2*>(factors)[4 * block + lane() % 4];
      ones &= own[block].x == 1 && own[block].y == 1;
    }
    if (__all_sync(kWholeWarp, ones)) return;
#pragma unroll
    for (int i = 0; i < 16 * kBlocks; ++i) {
      out_[i / 4 % 4][i / 16][i % 4] *= i % 2 == 0 ? own[i / 16].x : own[i / 16].y;
    }
  }

  __device__ void store_output() {
    const bool whole = part_.parts == 1;
    bf16* first = whole ? layer_.out + int64_t{part_.row} * layer_.heads * kVectorDim
                        : partials_.outputs + int64_t{part_.slot} * layer_.heads * kVectorDim;
    if (whole && has_rotated_slice()) {
#pragma unroll
      for (int i = 0; i < 8 * kBlocks; ++i) {
        float (&sums)[4] = out_[i % 4][i / 8];
        Rope::turn_back(sums[i / 4 % 2], sums[2 + i / 4 % 2],
                        shared_.turns[lane() / 4 * 4 + i % 4]);
      }
    }
    const int own = first_head() + lane() % 4 * 2;
    first += own * kVectorDim + own_slice() * kSliceCols + lane() / 4 * 8;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const auto pair = [&](int j) {
        return pack_bf16(out_[j][i / 2][i % 2], out_[j][i / 2][2 + i % 2]);
      };
      const int head = i / 2 * 8 + i % 2;
      if (own + head < layer_.heads)
        *reinterpret_cast<uint4*>(first + head * kVectorDim) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

  const CompressedLayer& layer_;
  const SplitKvResults& partials_;
  const ListPart& part_;
  Shared<Products>& shared_;
  Products products_;
  VectorList list_;
  float sink_ = -INFINITY;
  VectorSources::Handle handle_ = VectorSources::kNone;
  SliceSums<kBlocks> out_ = {};
};

// What Hopper has room for. The system and the static variables each take 1 KiB of a block.
template <class Products>
constexpr int kBlocksPerMultiprocessor =
    std::min<int>(3, (kMostSharedBytes + 1024) / (sizeof(Shared<Products>) + 2 * 1024));

__device__ void clear_output(const CompressedLayer& layer, int64_t row) {
  auto* out = reinterpret_cast<uint4*>(layer.out + row * layer.heads * kVectorDim);
#pragma unroll 1
  for (int i = threadIdx.x; i < layer.heads * kVectorDim / 8; i += kVectorThreads) out[i] = {};
}

// The grid is [slots, runs of heads].
template <class Products>
__global__ __launch_bounds__(kVectorThreads, kBlocksPerMultiprocessor<Products>) void attend_part(
    const __grid_constant__ Attending attending, Stamp stamp) {
  extern __shared__ __align__(kTileAlignment) std::byte memory[];
  let_next_kernel_start();
  const SplitRows& rows = attending.rows;
  const ListPart part(attending.layer, rows, blockIdx.x);
  if (part.index >= part.parts) return;
  if (part.seen == 0) {
    enter_op(stamp);
    if (blockIdx.y == 0) clear_output(attending.layer, part.row);
  } else if constexpr (Products::kCompiled) {
    PartAttender<Products>(attending, part, *reinterpret_cast<Shared<Products>*>(memory))
        .run(rows.stores, stamp);
  }
  if (rows.splits() && part.index == 0 && (blockIdx.y | threadIdx.x) == 0)
    attending.partials.slots[part.row - rows.first] = {part.slot, part.slot + part.parts - 1};
}

template <class Products>
SplitRows attend(const Context& context, const CompressedLayer& layer, SplitRows rows,
                 bool may_share, const SplitKvResults& partials) {
  constexpr int kMostParts = 72;  // On average. More would take longer to merge than they save.
  const int head_runs = ceil_div(layer.heads, Products::kHeads);
  const int room = context.multiprocessors * kBlocksPerMultiprocessor<Products> / head_runs;
  const int most_tiles = ceil_div(layer.most_vectors(), kTileKeys);
  if (may_share && (2 * rows.count <= room || layer.has_long_lists())) {
    // Even if the rows fill the GPU, one long list must not keep all others waiting.
    const int wanted = std::max(room - rows.count, room / 8);
    rows.shared_slots = std::min(
        {wanted, rows.count * (std::min(most_tiles, kMostParts) - 1), partials.max_workers});
    // With many rows, a part of one tile would not repay its queries and its result.
    if (rows.count * head_runs >= 32) ++rows.least_shift;
  }
  launch(context, attend_part<Products>,
         {dim3(rows.slots(), head_runs), dim3(kVectorThreads), sizeof(Shared<Products>)},
         Attending{layer, rows, partials}, context.stamp);
  return rows;
}

template <class Cached>
auto kernel_for(const Context& context, const CompressedLayer& layer, int rows) {
  const int heads = layer.heads;
  // Few heads a block spread few rows over more of the GPU. But each block widens the vectors anew,
  // and long lists fill the GPU by themselves.
  const int most_queries = !layer.has_long_lists() ? 512 : heads < 32 ? 128 : 0;
  const bool few = rows * heads <= most_queries && !context.program.deterministic;
  if (heads <= 8 || few) return attend<WarpProducts<Cached, 8>>;
  if (heads <= 16 || context.generation != kHopper) return attend<WarpProducts<Cached, 16>>;
  if constexpr (std::is_same_v<Cached, fp8>) {
    // Twice the heads halve the widening, once blocks of 32 are more than the GPU holds.
    const bool plenty = rows * heads > 32 * context.multiprocessors;
    if (heads >= 64 && plenty && !context.program.deterministic)
      return attend<WarpgroupProducts<Cached, 64>>;
  }
  return attend<WarpgroupProducts<Cached, 32>>;
}

}  // namespace

SplitRows attend_parts(const Context& context, const CompressedLayer& layer, SplitRows rows,
                       bool may_share, const SplitKvResults& partials) {
  const auto choose = layer.vectors.is_fp8() ? kernel_for<fp8> : kernel_for<bf16>;
  return choose(context, layer, rows.count)(context, layer, rows, may_share, partials);
}

}  // namespace lockstep::cuda
