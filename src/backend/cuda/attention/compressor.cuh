#pragma once

#include <bit>

#include "backend/cuda/attention/rope.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/attention/work.h"
#include "backend/cuda/prefetch.cuh"
#include "backend/window_table.h"

// What op::CompressedAttention and op::CompressedIndexer share.
namespace lockstep::cuda {

using Turns = float2[kRopeDim / 2];

// A WindowTable whose pages are a power of two, which spares the divisions.
class WindowRows {
 public:
  WindowRows() = default;
  WindowRows(const Context& context, BufferId plane)
      : table_(WindowTable::of(context.limits, context.program[plane].cache_group)),
        shift_(std::countr_zero<uint32_t>(table_.page_size)) {}

  __device__ int row(const int32_t* pages, int position) const {
    __builtin_assume(position >= 0);
    return WindowTable{table_.offset, 1 << (shift_ & 15), table_.run_pages}.row(pages, position);
  }

 private:
  WindowTable table_;
  int shift_ = 0;
};

// The rows of a step, and how to find their sequences.
struct StepRows {
  DeviceBatch batch;
  int decoding;  // Row i of these is sequence i.
  int sequences;
  int block_rows = 0;  // Unless 0, every sequence has so many, as op::WindowUse::kBlock wants.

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

  // Of a token that is not cached.
  __device__ TokenPlace(const DeviceBatch& batch, int row)
      : row(row), position(batch.positions[row]), earlier_rows(0), pages(nullptr) {}

  // Of a sequence's last token.
  __device__ TokenPlace(const DeviceBatch& batch, const Sequence& sequence)
      : row(sequence.first_row + sequence.length - 1),
        position(sequence.context - 1),
        earlier_rows(sequence.length - 1),
        pages(batch.pages + sequence.first_page) {}

  // The token so many of those rows before it.
  __device__ TokenPlace earlier(int back) const {
    TokenPlace other = *this;
    other.row -= back;
    other.position -= back;
    other.earlier_rows -= back;
    return other;
  }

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
        table_(context, op.pending),
        in_cols_(context.cols(op.in)),
        width_(context.cols(op.bias)),
        shift_(std::countr_zero<uint64_t>(context.program[op.bias].capacity)) {}

  constexpr bool exists() const { return in_ != nullptr; }
  constexpr int shift() const { return shift_; }  // The logarithm of the ratio.

  // What a token is to do. It lives in shared memory.
  struct Task {
    struct alignas(16) Slot {
      const float* values;  // Its gates lie the compressor's width further on.
      const float* bias;
    };

    int64_t entry_row;             // -1 unless the token ends a block.
    int slot_count;                // The rest is for the entry.
    Slot slots[kMostPooledSlots];  // From the token's own back. The last fills a batch.
    Turns turns;
  };

  // One warp calls it, and may do so before enter_op().
  __device__ void plan(Task& task, const StepRows& rows, const TokenPlace& token,
                       const Rope& rope) const {
    const bool ends_block = ((token.position + 1) & (ratio() - 1)) == 0;
    const int slots = min(overlaps() ? 2 * ratio() : ratio(), token.position + 1);
    if (lane() == 0) {
      task.entry_row = ends_block ? rows.batch.cache_rows[token.row] >> shift_ : -1;
      task.slot_count = slots;
    }
    if (!ends_block) return;
    task.turns[lane()] = rope.turn_of(lane(), token.position + 1 - ratio());
#pragma unroll 1
    for (int i = lane(); i < (slots + kBatch - 1) / kBatch * kBatch; i += kWarpSize) {
      const int back = min(i, slots - 1);
      const int64_t own = token.row_of(token.position - back);
      const float* values =
          own >= 0 ? in_ + own * in_cols_ : pending_ + kept_row(token, back) * 2 * width_;
      const int half = overlaps() && back < ratio() ? kDim : 0;
      const typename Task::Slot slot{values + half,
                                     bias_ + (~back & (ratio() - 1)) * width_ + half};
      task.slots[i] = slot;
      // What earlier steps have kept, and the weights, are seldom in L2.
      if (token.earlier_rows >= slots + ratio()) continue;
      prefetch(slot.bias, kDim * sizeof(float));
      if (own < 0) prefetch(slot.values, (width_ + kDim) * sizeof(float));
    }
  }

  // Of the values and gates of the position so far before the token's; -1 if no later step needs
  // them. It may be looked up before enter_op().
  __device__ int64_t kept_row(const TokenPlace& token, int back = 0) const {
    return exists() ? table_.row(token.pages, token.position - back) : -1;
  }

  // So many threads, of which this is `thread`, keep a token's values and gates for later steps.
  __device__ void keep(int64_t row, int64_t kept_row, int thread, int threads) const {
    if (kept_row < 0) return;
    const auto* from = reinterpret_cast<const float4*>(in_ + row * in_cols_);
    auto* to = reinterpret_cast<float4*>(pending_ + kept_row * 2 * width_);
#pragma unroll 1
    for (int i = thread; i < width_ / 2; i += 2 * threads) {
      const int second = i + threads < width_ / 2 ? i + threads : i;
      const float4 both[] = {from[i], from[second]};
      to[i] = both[0];
      to[second] = both[1];
    }
  }

  // Two channels of the entry that the token ends, before its norm.
  __device__ float2 pool(const Task& task, int col) const {
    Pool pools[2];
#pragma unroll 1
    for (int first = 0; first < task.slot_count; first += kBatch) {
      float values[2][kBatch];
      float gates[2][kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const typename Task::Slot slot = task.slots[first + i];
        const float2 value = pair_at(slot.values + col);
        const float2 gate = pair_at(slot.values + (width_ + col));
        const float2 bias = pair_at(slot.bias + col);
        const float mask = first + i < task.slot_count ? 0 : -INFINITY;
        values[0][i] = value.x;
        values[1][i] = value.y;
        gates[0][i] = gate.x + bias.x + mask;
        gates[1][i] = gate.y + bias.y + mask;
      }
      for (int i = 0; i < 2; ++i) pools[i].add(values[i], gates[i]);
    }
    return {pools[0].mean(), pools[1].mean()};
  }

  __device__ const float* norm() const { return norm_; }

 private:
  static constexpr int kBatch = 8;  // The slots whose loads are in flight together.

  // A running softmax for one channel.
  struct Pool {
    float top = -1e30F;
    float total = 0;
    float sum = 0;

    template <int kCount>
    __device__ void add(const float (&values)[kCount], const float (&gates)[kCount]) {
      float best = top;
      for (const float gate : gates) best = fmaxf(best, gate);
      const float decay = power_of_two(base2_scale(top - best));
      top = best;
      total *= decay;
      sum *= decay;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float weight = power_of_two(base2_scale(gates[i] - best));
        total += weight;
        sum += weight * values[i];
      }
    }

    __device__ float mean() const { return __fdividef(sum, total); }
  };

  static __device__ float2 pair_at(const float* first) {
    return __ldcg(reinterpret_cast<const float2*>(first));
  }
  __device__ int ratio() const { return 1 << shift_; }
  __device__ bool overlaps() const { return width_ > kDim; }

  const float* in_ = nullptr;
  const float* bias_ = nullptr;
  const float* norm_ = nullptr;
  float* pending_ = nullptr;
  WindowRows table_;
  int in_cols_ = 0;
  int width_ = 0;  // Of the values, and of the gates.
  int shift_ = 0;
};

}  // namespace lockstep::cuda
