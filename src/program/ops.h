#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "base/ids.h"
#include "program/attention_ops.h"
#include "program/buffer.h"
#include "program/communication_ops.h"
#include "program/expert_ops.h"

// The ops of a Program. Shapes are written [rows, cols], and sizes that an op does not state come
// from its buffers. "act" is the layout's activation type. Matrices are bfloat16 on CUDA and keep
// their stored type on the CPU; those of Linear, Mlp and Experts may have any WeightFormat.
// Sums accumulate in float32. An optional buffer is an invalid id when absent. No op has a width of
// zero, and none runs on zero rows.
namespace lockstep::op {

// out = 0. It stands in for the work of a rank whose shard is empty.
struct Zero {
  BufferId out;
};

// out[t] = scale * table[token[t] - first_token], or 0 where another rank holds that row. An int32
// table is copied as it is, to an int32 `out`.
struct Embed {
  BufferId table;        // [tokens held, hidden]
  BufferId last_tokens;  // int32 [slots, 1]; see Batch::tokens.
  BufferId out;          // act [tokens, hidden]
  int32_t first_token = 0;
  float scale = 1;
  bool next = false;  // Takes Batch::next_tokens instead; `last_tokens` is then Sample::out.
};

// residual = (accumulate ? residual : 0) + in_scale * in; out = rms_norm(residual) * weight.
struct AddNorm {
  BufferId in;        // act [rows, hidden]
  BufferId residual;  // float32 [rows, hidden]
  BufferId weight;    // float32 [1, hidden]
  BufferId out;       // act [rows, hidden]
  float epsilon = 0;
  float in_scale = 1;
  bool accumulate = true;
};

// How a branch's output enters the residual streams.
enum class StreamEntry : uint8_t {
  kCopy,  // X[j] = in.
  kAdd,   // X[j] += in.
  kMix,   // X[j] = b[j] * in + the sum of C[i][j] * X[i], with b and C from `gates`.
};

// Hyper-connections: AddNorm for a residual of n streams X. It lets `in` enter the streams, rounds
// them to act, and from those computes, in float32, with e = gate_epsilon:
//   z = scale[part] * (projection * rms_norm(all of X)) + base, in parts of n, n and n * n;
//   out = rms_norm(the sum of (sigmoid(z0[i]) + e) * X[i]) * weight;
//   b = 2 * sigmoid(z1), and C = the softmax of each row of z2, + e;
//   C's columns are divided by their sum + e, then `iterations` - 1 times its rows and its columns.
// Before the head there is only the first part, and `gates` is left as it is.
struct MixStreams {
  BufferId in;          // act [rows, hidden]
  BufferId streams;     // act [rows, n * hidden]
  BufferId gates;       // float32 [rows, n + n * n]: b, then C row by row.
  BufferId projection;  // float32 [2 * n + n * n, n * hidden], or [n, n * hidden] before the head.
  BufferId base;        // float32 [1, rows(projection)]
  BufferId scale;       // float32 [1, parts]
  BufferId weight;      // float32 [1, hidden]
  BufferId out;         // act [rows, hidden]
  StreamEntry entry = StreamEntry::kMix;
  int32_t iterations = 0;
  float epsilon = 0;
  float gate_epsilon = 0;
  // Optional; act [rows, ...]. From `mean_column` on, it gets the mean of the new streams.
  BufferId mean;
  int32_t mean_column = 0;
};

// out = rms_norm(in[:, :n]) * weight, or that for each of several groups of n columns.
struct Norm {
  BufferId in;      // act [rows, n or more]; with groups, as wide as `out`.
  BufferId weight;  // float32 [1, n]
  BufferId out;     // act [rows, groups * n]
  float epsilon = 0;
};

// out = in * weight^T. With several groups of k columns in `in`, each gives its own part of `out`:
// by its own n / groups rows of the weight, or by all rows if `out` has room for that.
struct Linear {
  BufferId in;              // act [rows, groups * k]
  BufferId weight;          // [n, k]
  BufferId out;             // act or float32 [rows, n], or [rows, groups * n]
  bool accumulate = false;  // Adds to a float32 `out`. Not with groups.
};

// out[s] = in[Batch::samples[s].token_row].
struct PickSamples {
  BufferId in;   // act or float32 [tokens, hidden]
  BufferId out;  // The same type, [samples, hidden]
};

// Chooses or scores a token for each of Batch::samples, and reports it in the step's output.
struct Sample {
  // float32 [samples, shards * width], but laid out as a gather leaves it:
  // [shards][samples][width]. Token t is column t % width of shard t / width; those from vocab_size
  // on are padding. May be overwritten.
  BufferId logits;
  BufferId out;  // int32 [samples, 1]; always in range, and 0 where the logits were not finite.
  int32_t shards = 1;
  int32_t vocab_size = 0;
  float logit_scale = 1;  // Part of the model: applied before anything else.
};

// last_tokens[Batch::samples[s].slot] = in[s], for the samples that have a slot.
struct KeepTokens {
  BufferId in;           // int32 [samples, 1]
  BufferId last_tokens;  // int32 [slots, 1]
};

// Moves each chain whose first token only the device knows to positions[its slot]. It rewrites the
// batch itself: the positions, cache rows, contexts and noise keys of those rows.
struct PlaceChains {
  BufferId positions;  // int32 [slots, 1]: where each slot's last token stands.
};

// Accepts each chain's drafts up to the first that differs from the sample before it, and reports
// their number in the step's output. It keeps the sample after the last accepted one as the slot's
// last token, with its position, and lays out Batch::draft_rounds to go on from there.
struct Accept {
  BufferId sampled;                       // From Sample.
  BufferId last_tokens;                   // int32 [(1 + rounds) * slots, 1]; see draft_slot().
  BufferId positions;                     // As in PlaceChains.
  std::optional<float> simulated_chance;  // As in Speculation.
  std::optional<Token> filler;  // If set, rounds are blocks: see ChainRules::lay_out_block().
};

using Any =
    std::variant<Zero, Embed, AddNorm, MixStreams, Norm, Linear, Mlp, GqaAttention, MlaAttention,
                 Indexer, CompressedIndexer, CompressedAttention, Route, MapExperts, Experts, Pack,
                 WritePackets, ReadPackets, Unpack, ExportExpert, ImportExpert, PickSamples, Sample,
                 KeepTokens, PlaceChains, Accept, Start, Dispatch, Combine, Finish>;

}  // namespace lockstep::op
