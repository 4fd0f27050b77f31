#include "backend/cuda/attention/work.h"

#include <algorithm>
#include <span>

namespace lockstep::cuda {
namespace {

std::span<const Sequence> prompts(const Batch& batch) {
  if (batch.shape_class == ShapeClass::kDecode) return {};
  return std::span(batch.sequences).subspan(decode_rows(batch));
}

}  // namespace

int decode_rows(const Batch& batch) {
  if (batch.shape_class == ShapeClass::kDecode) return batch.extents.tokens;
  const auto end = std::find_if(batch.sequences.begin(), batch.sequences.end(),
                                [](const Sequence& sequence) { return sequence.length != 1; });
  return std::min(static_cast<int>(end - batch.sequences.begin()), batch.most_decodes);
}

// A part reads the queries again and writes a result, which with many heads costs as much as a
// hundred keys.
FixedParts FixedParts::of(const Program& program, const Limits& limits, int heads, int sharers,
                          int value_dim) {
  constexpr int64_t kBudgetBytes = int64_t{256} << 20;
  if (!program.deterministic) return {};
  FixedParts parts = sharers > kDecodeHeads ? FixedParts{9, 4} : FixedParts{7, 6};
  const int64_t row_bytes = int64_t{heads} * value_dim * size_of(DType::kBF16) << parts.most_shift;
  parts.rows_at_once =
      static_cast<int32_t>(std::clamp<int64_t>(kBudgetBytes / row_bytes, 1, limits.max_running));
  return parts;
}

std::vector<PromptLaunch> cut_into_pieces(const Batch& batch, int32_t max_key_rows, int32_t top_k) {
  std::vector<PromptLaunch> pieces;
  for (Sequence sequence : prompts(batch)) {
    const auto selecting = static_cast<int32_t>(selecting_rows(sequence, top_k).size());
    sequence.length -= selecting;
    sequence.context -= selecting;
    if (sequence.length == 0) continue;
    for (int32_t begin = 0; begin < sequence.context;) {
      const int32_t keys = std::min(sequence.context - begin, max_key_rows);
      if (pieces.empty() || pieces.back().count == PromptLaunch::kMaxSegments ||
          keys > max_key_rows - pieces.back().key_rows) {
        pieces.emplace_back();
      }
      PromptLaunch& piece = pieces.back();
      piece.segments[piece.count++] = {sequence, begin, begin + keys, piece.key_rows, piece.tiles};
      piece.key_rows += static_cast<int32_t>(round_up(keys, kPromptKeys));
      piece.tiles += static_cast<int32_t>(2 * ceil_div(sequence.length, 2 * kPromptTileRows));
      begin += keys;
    }
  }
  return pieces;
}

HeadPasses plan_passes(const Batch& batch, int32_t heads, int32_t key_rows, int32_t top_k,
                       int multiprocessors) {
  constexpr int kLeastWaves = 3;  // Of blocks, in a launch.
  const auto resumes = [](const PromptLaunch& piece) { return piece.segments[0].key_begin > 0; };
  HeadPasses passes{heads, cut_into_pieces(batch, key_rows, top_k)};
  while (passes.heads > 1 && std::ranges::any_of(passes.pieces, resumes)) {
    const auto fewer = static_cast<int32_t>(ceil_div(passes.heads, 2));
    const int64_t longer = int64_t{key_rows} * heads / fewer / kPromptTileRows * kPromptTileRows;
    std::vector<PromptLaunch> pieces = cut_into_pieces(batch, static_cast<int32_t>(longer), top_k);
    int64_t tiles = 0;
    for (const PromptLaunch& piece : pieces) tiles += piece.tiles;
    if (tiles * fewer < std::ssize(pieces) * kLeastWaves * multiprocessors) break;
    passes = {fewer, std::move(pieces)};
  }
  return passes;
}

Range selecting_rows(const Sequence& sequence, int32_t top_k) {
  const int32_t end = sequence.first_row + sequence.length;
  return {end - std::clamp(sequence.context - top_k, 0, sequence.length), end};
}

std::vector<Range> selecting_runs(const Batch& batch, int32_t top_k, int32_t max_rows) {
  std::vector<Range> joined;
  for (const Sequence& sequence : prompts(batch)) {
    const Range rows = selecting_rows(sequence, top_k);
    if (!joined.empty() && joined.back().end == rows.begin) {
      joined.back().end = rows.end;
    } else {
      joined.push_back(rows);
    }
  }
  std::vector<Range> runs;
  for (const Range rows : joined)
    std::ranges::copy(cut_evenly(rows, max_rows), std::back_inserter(runs));
  return runs;
}

std::vector<Range> cut_evenly(Range rows, int64_t max_rows) {
  std::vector<Range> runs(ceil_div(rows.size(), max_rows));
  for (int64_t i = 0; i < std::ssize(runs); ++i) {
    const Range run = split(rows.size(), std::ssize(runs), i);
    runs[i] = {rows.begin + run.begin, rows.begin + run.end};
  }
  return runs;
}

}  // namespace lockstep::cuda
