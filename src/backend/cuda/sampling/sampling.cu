#include <cfloat>
#include <cmath>
#include <numbers>

#include "backend/cuda/launch.cuh"
#include "backend/cuda/sampling/logits.cuh"
#include "backend/cuda/sampling/sampling.h"
#include "base/random.h"
#include "base/range.h"

// Samples a token for each row by the Gumbel-max trick, and finds its logprobs. Nothing is sorted.
// Top-k finds its threshold digit by digit. Top-p needs none: the noise picks a winner, and if the
// tokens above it already reach top_p, the draw is repeated among those alone.
//   Tiles: a cluster of eight blocks (one before Hopper) takes a row, and a thread seven logits at
//          a time. Each pass reads them anew, from L2.
//   Warps: 16 in a block, all alike. Each pass ends in one reduction over the cluster.
//   Bound: those reductions with few rows, and hashing the noise with many.
namespace lockstep::cuda {
namespace {

constexpr int kDigits = 4;
constexpr int kBins = 256;

// A token and its score, as a number that is larger for a higher score, then a lower token.
struct Ranked {
  uint64_t order = 0;  // 0 is below every token.

  static __device__ Ranked of(float score, Token token) {
    return {uint64_t{ordinal_of(score)} << 32 | ~static_cast<uint32_t>(token)};
  }
  __device__ float score() const { return from_ordinal(order >> 32); }
  __device__ Token token() const { return static_cast<Token>(~order); }
};

// -log(-log(unit)), to about 2e-6. Winners have a unit near 1, where the hardware's logarithm is
// too coarse and its series is short.
__device__ float gumbel(float unit) {
  const auto log2 = [](float value) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  };
  constexpr float kLn2 = std::numbers::ln2_v<float>;
  const float x = 1 - unit;
  const float series = x * (1 + x * (1.0F / 2 + x * (1.0F / 3 + x * (1.0F / 4 + x * (1.0F / 5)))));
  return -kLn2 * log2(x < 0.1F ? series : -kLn2 * log2(unit));
}

struct Shared {
  RowCluster::Mailboxes mailboxes;
  int counts[kDigits][kBins];  // Of this block's tokens.
  int cluster_counts[kBins];
};

class RowSampler {
 public:
  __device__ RowSampler(const SampleRow& row, const LogitSlice& slice, Shared& shared)
      : row_(row), slice_(slice), shared_(shared), cluster_(shared.mailboxes) {}

  // A NaN counts as plus infinity.
  __device__ Ranked best_of(const LogitSlice& slice) {
    float best = -INFINITY;
    Token best_token = kNoToken;
    slice.for_each([&](Token token, float logit) {
      logit = fminf(logit, INFINITY);
      if (logit > best) {
        best = logit;
        best_token = token;
      }
    });
    // If all are minus infinity, that is a tie.
    return {cluster_.max(Ranked::of(best, max(best_token, 0)).order)};
  }

  // What turns a logit into a logprob.
  __device__ float log_total(float largest) {
    float total = 0;
    slice_.without_edits().for_each([&](Token, float logit) { total += __expf(logit - largest); });
    return largest + logf(cluster_.sum({total, 0}).x);
  }

  // Only the thread whose token was just taken looks for another.
  __device__ void report_top(int count, float log_total, TokenValue* top) {
    Ranked own{UINT64_MAX};
    Ranked taken = own;
    for (int i = 0; i < count; ++i) {
      if (own.order == taken.order) {
        own = {};
        slice_.without_edits().for_each([&](Token token, float logit) {
          const Ranked ranked = Ranked::of(logit, token);
          if (ranked.order < taken.order && ranked.order > own.order) own = ranked;
        });
      }
      taken = {cluster_.max(own.order)};
      if (RowCluster::leads()) top[i] = {taken.token(), taken.score() - log_total};
    }
  }

  __device__ Token choose(Ranked unedited_best, int vocab_size) {
    const Ranked best = slice_.has_edits() ? best_of(slice_) : unedited_best;
    largest_ = best.score();
    if (row_.temperature == 0 || isinf(largest_)) return best.token();
    inverse_temperature_ = fminf(1 / row_.temperature, FLT_MAX);

    const float top_k_least =
        row_.top_k > 0 && row_.top_k < vocab_size ? kth_largest(row_.top_k) : -FLT_MAX;
    for (float least = fmaxf(top_k_least, -FLT_MAX);;) {
      const Ranked winner = draw(least);
      if (row_.top_p >= 1 || winner.score() == largest_) return winner.token();
      const float2 mass = masses(winner.score(), top_k_least);
      if (mass.x < row_.top_p * mass.y) return winner.token();
      least = nextafterf(winner.score(), INFINITY);
    }
  }

 private:
  __device__ float log_weight(float logit) const {
    return (logit - largest_) * inverse_temperature_;
  }

  __device__ float kth_largest(int rank) {
    for (int i = threadIdx.x; i < kDigits * kBins; i += RowCluster::kThreads) {
      shared_.counts[i / kBins][i % kBins] = 0;
    }
    __syncthreads();
    uint32_t prefix = 0;
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      const int shift = 8 * (kDigits - 1 - digit);
      int* counts = shared_.counts[digit];
      slice_.for_each(
          [&](Token, float logit) {
            const uint32_t leading = ordinal_of(logit) >> shift;
            if (leading / kBins == prefix) atomicAdd(&counts[leading % kBins], 1);
          },
          digit == 0 ? -INFINITY : from_ordinal(prefix * kBins << shift));
      sync_cluster();
      if (threadIdx.x < kBins) {
        int count = 0;
#pragma unroll
        for (int i = 0; i < RowCluster::kBlocks; ++i) count += in_block(counts[threadIdx.x], i);
        shared_.cluster_counts[threadIdx.x] = count;
      }
      __syncthreads();
      prefix = prefix * kBins + find_bin(rank);
    }
    return from_ordinal(prefix);
  }

  // The bin that holds the token of this rank, which becomes its rank within the bin.
  __device__ int find_bin(int& rank) const {
    constexpr int kLaneBins = kBins / kWarpSize;
    const int* counts = &shared_.cluster_counts[kBins - (lane() + 1) * kLaneBins];
    int own = 0;
    for (int i = 0; i < kLaneBins; ++i) own += counts[i];
    int above = warp_running_sum(own) - own;
    int bins_passed = 0;
    int tokens_passed = 0;
    for (int i = kLaneBins - 1; i >= 0; --i) {
      above += counts[i];
      if (above < rank) {
        ++bins_passed;
        tokens_passed += counts[i];
      }
    }
    rank -= __reduce_add_sync(kWholeWarp, tokens_passed);
    return kBins - 1 - __reduce_add_sync(kWholeWarp, bins_passed);
  }

  // The noisy winner among the logits from `least` up that min_p keeps, and its logit.
  __device__ Ranked draw(float least) {
    // The noise spans less than this, so a token that far behind the best cannot win.
    constexpr float kNoiseSpan = 20;
    least = fmaxf(least, largest_ + fmaxf(logf(row_.min_p), -kNoiseSpan) * row_.temperature);
    float best = -INFINITY;
    float best_logit = 0;
    Token best_token = kFiller;
    slice_.for_each(
        [&](Token token, float logit) {
          const float noisy = log_weight(logit) + gumbel(random_unit(row_.noise_key, token));
          const bool better = (logit >= least) & (noisy > best);
          best = better ? noisy : best;
          best_logit = better ? logit : best_logit;
          best_token = better ? token : best_token;
        },
        least);
    const Ranked own = Ranked::of(best_logit, best_token);
    const Ranked noisy = Ranked::of(best, own.token());
    const Ranked winner{cluster_.max(noisy.order)};
    if (row_.top_p >= 1) return winner;  // Nobody will ask for the logit.
    return {cluster_.max(noisy.order == winner.order ? own.order : 0)};
  }

  // The weight of the logits above `logit`, and of those from `least` up.
  __device__ float2 masses(float above, float least) {
    float2 mass{0, 0};
    slice_.for_each(
        [&](Token, float logit) {
          const float weight = __expf(log_weight(logit));
          if (logit > above) mass.x += weight;
          if (logit >= least) mass.y += weight;
        },
        least);
    return cluster_.sum(mass);
  }

  const SampleRow& row_;
  const LogitSlice& slice_;
  Shared& shared_;
  RowCluster cluster_;
  float largest_ = 0;  // Of the edited logits.
  float inverse_temperature_ = 0;
};

__global__ __launch_bounds__(RowCluster::kThreads,
                             2) void sample_kernel(const Logits logits, const SampleRow* rows,
                                                   const LogitChanges changes, Token* out,
                                                   SampleResult* results, Stamp stamp) {
  extern __shared__ EditWord edit_words[];
  __shared__ Shared shared;
  const int index = blockIdx.x / RowCluster::kBlocks;
  const SampleRow row = rows[index];
  const uint32_t* allowed = row.first_mask_word < 0 ? nullptr : changes.masks + row.first_mask_word;
  const LogitSlice slice(logits, index, changes.edits + row.first_edit, row.edit_count, allowed,
                         edit_words);
  RowSampler sampler(row, slice, shared);
  enter_op(stamp);

  SampleResult& result = results[index];
  Token token = kNoToken;
  float logprob = 0;
  int top_count = 0;
  if (const Ranked best = sampler.best_of(slice.without_edits()); isfinite(best.score())) {
    token = row.given != kNoToken ? row.given : sampler.choose(best, logits.vocab_size);
    if (row.top_logprobs >= 0) {
      const float log_total = sampler.log_total(best.score());
      logprob = logits.at(index, token) - log_total;
      top_count = min(row.top_logprobs, logits.vocab_size);
      sampler.report_top(top_count, log_total, result.top);
    }
  }
  if (!RowCluster::leads()) return;
  out[index] = max(token, 0);
  result.token = token;
  result.logprob = logprob;
  result.top_count = top_count;
}

}  // namespace

void run(const Context& context, const op::Sample& op, SampleResult* results) {
  const int blocks = context.generation >= kHopper ? RowCluster::kClusterBlocks : 1;
  const Logits logits{
      .values = context.data<float>(op.logits),
      .rows = context.rows(op.logits),
      .width = context.cols(op.logits) / op.shards,
      .vocab_size = op.vocab_size,
      .block_tokens = static_cast<int>(round_up(ceil_div(op.vocab_size, blocks), 32)),
      .scale = op.logit_scale};
  const int edit_bytes = logits.block_tokens / 32 * sizeof(EditWord);
  ScratchLayout room(const_cast<LogitEdit*>(context.device_batch.edits));
  const LogitChanges changes(room, context.limits, op.vocab_size);
  launch(context, sample_kernel,
         {dim3(logits.rows * blocks), dim3(RowCluster::kThreads), edit_bytes, blocks}, logits,
         context.device_batch.samples, changes, context.data<Token>(op.out), results,
         context.stamp);
}

}  // namespace lockstep::cuda
