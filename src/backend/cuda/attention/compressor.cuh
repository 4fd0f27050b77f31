#pragma once

#include <bit>

#include "backend/cuda/attention/rope.cuh"
#include "backend/cuda/attention/work.h"
#include "backend/cuda/prefetch.cuh"
#include "backend/window_table.h"

// What the first kernels of op::CompressedAttention and op::CompressedIndexer share.
namespace lockstep::cuda {

using Turns = float2[kRopeDim / 2];

// kDim values that a warp holds, each lane some consecutive ones.
template <int kDim>
struct WarpVector {
  static constexpr int kOwn = kDim / kWarpSize;

  alignas(16) float values[kOwn];

  __device__ void load(const bf16* vector) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      const uint2 four = *reinterpret_cast<const uint2*>(vector + kOwn * lane() + i);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const float2 pair = unpack_bf16(j == 0 ? four.x : four.y);
        values[i + j] = pair.x;
        values[i + j + 1] = pair.y;
      }
    }
  }

  __device__ void store(bf16* vector) const {
    if constexpr (kOwn == 4) {
      reinterpret_cast<uint2*>(vector)[lane()] = {pack_bf16(values[0], values[1]),
                                                  pack_bf16(values[2], values[3])};
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; i += 8) {
        *reinterpret_cast<uint4*>(vector + kOwn * lane() + i) =
            pack_bf16(reinterpret_cast<const float (&)[8]>(values[i]));
      }
    }
  }

  // `weight` is optional.
  __device__ void normalise(const float* weight, float epsilon) {
    float squares = 0;
    for (const float value : values) squares += value * value;
    const float factor = rsqrtf(warp_sum(squares) / kDim + epsilon);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      values[i] *= factor;
      if (weight != nullptr) values[i] *= weight[kOwn * lane() + i];
    }
  }

  // The last kRopeDim, in adjacent pairs.
  __device__ void rotate(const Turns& turns) {
    const int first = kOwn * lane() - (kDim - kRopeDim);
    if (first < 0) return;
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) Rope::turn(values[i], values[i + 1], turns[(first + i) / 2]);
  }
};

// The rows of a step, and how to find their sequences.
struct StepRows {
  DeviceBatch batch;
  int decoding;  // Row i of these is sequence i.
  int sequences;
  int block_rows = 0;  // Unless 0, every sequence has so many, as op::WindowUse::kBlock wants.

  __device__ bool is_padding(int row) const {
    return block_rows > 0 ? batch.sequences[row / block_rows].context == 0
                          : batch.cache_rows[row] < 0;
  }

  explicit StepRows(const Context& context)
      : batch(context.device_batch),
        decoding(decode_rows(context.batch)),
        sequences(static_cast<int>(context.batch.sequences.size())) {}
};

// Where a token stands. It may be made before enter_op(), for a row that is no padding.
struct TokenPlace {
  int row;
  int position;
  int earlier_rows;      // So many rows before it are the positions before it.
  const int32_t* pages;  // At its sequence's first_page.

  __device__ TokenPlace(const StepRows& rows, int row)
      : row(row), position(rows.batch.positions[row]) {
    const Sequence* sequences = rows.batch.sequences;
    int own = min(row, rows.decoding);
    for (int end = row < rows.decoding ? own : rows.sequences; end - own > 1;) {
      const int middle = (own + end) / 2;
      (sequences[middle].first_row <= row ? own : end) = middle;
    }
    earlier_rows = row < rows.decoding ? 0 : row - sequences[own].first_row;
    const int first_page = sequences[own].first_page;
    pages = rows.batch.pages + first_page;
    // A draft's earlier drafts are sequences of their own.
    for (--own; own >= 0; --own) {
      if (sequences[own].first_page != first_page || sequences[own].context == 0) break;
      earlier_rows += sequences[own].length;
    }
  }

  // Of a sequence's last token.
  __device__ TokenPlace(const DeviceBatch& batch, const Sequence& sequence)
      : row(sequence.first_row + sequence.length - 1),
        position(sequence.context - 1),
        earlier_rows(sequence.length - 1),
        pages(batch.pages + sequence.first_page) {}

  // The step's row for a position up to its own, or -1 if an earlier step had it.
  __device__ int row_of(int earlier) const {
    return position - earlier <= earlier_rows ? row - (position - earlier) : -1;
  }
};

// An op::Compressor with its buffers resolved, for entries of kDim values.
template <int kDim>
class Compressor {
 public:
  Compressor() = default;
  Compressor(const Context& context, const op::Compressor& op)
      : in_(context.data<float>(op.in) + op.column),
        bias_(context.data<float>(op.bias)),
        norm_(context.data<float>(op.norm)),
        pending_(context.data<float>(op.pending)),
        table_(WindowTable::of(context.limits, context.program[op.pending].cache_group)),
        in_cols_(context.cols(op.in)),
        width_(context.cols(op.bias)),
        shift_(std::countr_zero<uint64_t>(context.program[op.bias].capacity)) {}

  constexpr bool exists() const { return in_ != nullptr; }
  constexpr int shift() const { return shift_; }  // The logarithm of the ratio.

  // A whole block calls it for a token, in place of enter_op(). It keeps the token's values and
  // gates for later steps. If the token ends a block, the first warp then calls store(entry's row,
  // entry).
  template <class Store>
  __device__ void run(const StepRows& rows, int row, const Rope& rope, float epsilon, Stamp stamp,
                      Store store) const {
    __shared__ Turns turns;
    __shared__ Pool pools[kGroups][kPieces];
    __shared__ __align__(16) float pooled[kDim];
    const int64_t cache_row = rows.batch.cache_rows[row];
    if (cache_row < 0) return enter_op(stamp);
    const TokenPlace token(rows, row);
    const int64_t kept = table_.row(token.pages, token.position);
    const bool ends_block = ((token.position + 1) & (ratio() - 1)) == 0;
    if (ends_block) {
      prefetch_slots(token);
      rope.tabulate(turns, token.position + 1 - ratio());
    }
    enter_op(stamp);
    for (int col = 4 * threadIdx.x; kept >= 0 && col < 2 * width_; col += 4 * blockDim.x) {
      *reinterpret_cast<float4*>(pending_ + kept * 2 * width_ + col) =
          four_at(in_ + int64_t{row} * in_cols_ + col);
    }
    if (!ends_block) return;
    for (int i = threadIdx.x; i < kGroups * kPieces; i += blockDim.x) {
      pools[i / kPieces][i % kPieces] = pool(token, i / kPieces, i % kPieces * 4);
    }
    __syncthreads();
    for (int col = threadIdx.x; col < kDim; col += blockDim.x) pooled[col] = merge(pools, col);
    __syncthreads();
    if (threadIdx.x >= kWarpSize) return;
    WarpVector<kDim> entry;
#pragma unroll
    for (int i = 0; i < entry.kOwn; i += 4) {
      reinterpret_cast<float4&>(entry.values[i]) = four_at(pooled + entry.kOwn * lane() + i);
    }
    entry.normalise(norm_, epsilon);
    entry.rotate(turns);
    store(cache_row >> shift_, entry);
  }

 private:
  static constexpr int kGroups = 4;  // Of slots, which are pooled apart and then in a fixed order.
  static constexpr int kPieces = kDim / 4;

  // A running softmax for each of four channels.
  struct Pool {
    float top[4];
    float total[4];
    float sum[4];

    static __device__ Pool none() { return {{-1e30F, -1e30F, -1e30F, -1e30F}, {}, {}}; }

    __device__ void add(const Pool& other) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float best = fmaxf(top[i], other.top[i]);
        const float own_decay = __expf(top[i] - best);
        const float other_decay = __expf(other.top[i] - best);
        top[i] = best;
        total[i] = total[i] * own_decay + other.total[i] * other_decay;
        sum[i] = sum[i] * own_decay + other.sum[i] * other_decay;
      }
    }
  };

  // One channel of the entry.
  static __device__ float merge(const Pool (&pools)[kGroups][kPieces], int col) {
    float top = pools[0][col / 4].top[col % 4];
    for (const auto& group : pools) top = fmaxf(top, group[col / 4].top[col % 4]);
    float total = 0;
    float sum = 0;
    for (const auto& group : pools) {
      const Pool& pool = group[col / 4];
      const float decay = __expf(pool.top[col % 4] - top);
      total += pool.total[col % 4] * decay;
      sum += pool.sum[col % 4] * decay;
    }
    return __fdividef(sum, total);
  }

  static __device__ float4 four_at(const float* first) {
    return *reinterpret_cast<const float4*>(first);
  }
  __device__ int ratio() const { return 1 << shift_; }

  __device__ bool overlaps() const { return width_ > kDim; }
  __device__ int slots(const TokenPlace& token) const {
    return min(overlaps() ? 2 * ratio() : ratio(), token.position + 1);
  }

  // What earlier steps have kept, and the weights, are seldom in L2.
  __device__ void prefetch_slots(const TokenPlace& token) const {
    if (token.earlier_rows >= ratio()) return;
    for (int back = threadIdx.x; back < slots(token); back += blockDim.x) {
      if (token.row_of(token.position - back) < 0)
        prefetch(source_of(token, back), 2 * width_ * sizeof(float));
      if (back < ratio()) prefetch(bias_ + back * width_, width_ * sizeof(float));
    }
    if (threadIdx.x == blockDim.x - 1) prefetch(norm_, kDim * sizeof(float));
  }

  // Every kGroups-th slot of the entry that `token` ends, from the last one back. The whole warp
  // has the same group, so each lane finds the source of one slot for all.
  __device__ Pool pool(const TokenPlace& token, int group, int col) const {
    constexpr int kAtOnce = 4;
    const int slots = this->slots(token);
    Pool all = Pool::none();
#pragma unroll 1
    for (int first = group; first < slots; first += kGroups * kWarpSize) {
      const float* found = source_of(token, min(first + kGroups * lane(), slots - 1));
#pragma unroll 1
      for (int i = 0; i < kWarpSize && first + kGroups * i < slots; i += kAtOnce) {
        Pool own[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          const int back = first + kGroups * (i + j);
          const int own_col = col + (overlaps() && back < ratio() ? kDim : 0);
          const auto* source = reinterpret_cast<const float*>(
              __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(found), i + j));
          const float4 v = four_at(source + own_col);
          const float4 g = four_at(source + width_ + own_col);
          const float4 b = four_at(bias_ + (~back & (ratio() - 1)) * width_ + own_col);
          own[j] = {
              {g.x + b.x, g.y + b.y, g.z + b.z, g.w + b.w}, {1, 1, 1, 1}, {v.x, v.y, v.z, v.w}};
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) {
          if (first + kGroups * (i + j) < slots) all.add(own[j]);
        }
      }
    }
    return all;
  }

  // The values and gates of the position so far before the token's.
  __device__ const float* source_of(const TokenPlace& token, int back) const {
    const int64_t row = token.row_of(token.position - back);
    if (row >= 0) return in_ + row * in_cols_;
    return pending_ + int64_t{table_.row(token.pages, token.position - back)} * 2 * width_;
  }

  const float* in_ = nullptr;
  const float* bias_ = nullptr;
  const float* norm_ = nullptr;
  float* pending_ = nullptr;
  WindowTable table_;
  int in_cols_ = 0;
  int width_ = 0;  // Of the values, and of the gates.
  int shift_ = 0;
};

// With few tokens, more threads shorten the wait for an entry; with many, most would idle.
inline int threads_for_tokens(const Context& context, int tokens) {
  return tokens <= context.multiprocessors ? 512 : 128;
}

}  // namespace lockstep::cuda
