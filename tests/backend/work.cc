#include "backend/work.h"

#include <algorithm>
#include <numeric>

#include "base/random.h"
#include "base/range.h"

namespace lockstep::test {

Work decodes(int32_t count, int32_t cached, int32_t stride) {
  Work work(count);
  for (int32_t i = 0; i < count; ++i) work[i].cached = cached + i * stride;
  return work;
}

std::vector<Work> steps_of(const std::vector<int32_t>& row_counts) {
  std::vector<Work> steps;
  steps.reserve(row_counts.size());
  for (const int32_t rows : row_counts) {
    steps.push_back(rows <= 64 ? decodes(rows) : Work{{.length = rows}});
  }
  return steps;
}

int64_t pages_of(const Work& work, int32_t page_size) {
  int64_t pages = 0;
  for (const Span& span : work) pages += ceil_div(span.context(), page_size);
  return pages;
}

Batch make_batch(const Work& work, int64_t step, int32_t page_size, int64_t pages) {
  Batch batch{.step = step, .shape_class = ShapeClass::kDecode};
  batch.pages.resize(pages);
  std::iota(batch.pages.begin(), batch.pages.end(), 0);
  std::ranges::sort(batch.pages, {}, [&](int32_t page) { return random_bits(step, page); });
  batch.pages.resize(pages_of(work, page_size));

  int32_t rows = 0;
  int32_t first_page = 0;
  for (const Span& span : work) {
    if (span.length > 1) batch.shape_class = ShapeClass::kMixed;
    batch.sequences.push_back({rows, span.length, span.context(), first_page});
    for (int32_t position = span.cached; position < span.context(); ++position) {
      batch.positions.push_back(std::max(position, 0));
      batch.cache_rows.push_back(
          position < 0 ? -1
                       : int64_t{batch.pages[first_page + position / page_size]} * page_size +
                             position % page_size);
    }
    rows += span.length;
    first_page += ceil_div(span.context(), page_size);
    batch.samples.push_back({.token_row = rows - 1});
  }
  batch.tokens.resize(rows);
  batch.extents = {rows, static_cast<int32_t>(work.size()), rows};
  return batch;
}

Batch make_chains(const Work& work, int32_t stride, int64_t step, int32_t page_size) {
  const Batch spans = make_batch(work, step, page_size, pages_of(work, page_size));
  Batch batch{.step = step, .shape_class = ShapeClass::kDecode, .pages = spans.pages};
  for (const Sequence& span : spans.sequences) {
    const auto first = static_cast<int32_t>(batch.tokens.size());
    const int32_t length = span.context == 0 ? 0 : span.length;
    batch.chains.push_back({first, first, length, first / stride, span.first_page, span.context});
    for (int32_t i = 0; i < stride; ++i) {
      const int32_t position = i < length ? spans.positions[span.first_row + i] : -1;
      batch.tokens.push_back(0);
      batch.positions.push_back(std::max(position, 0));
      batch.cache_rows.push_back(i < length ? spans.cache_rows[span.first_row + i] : -1);
      batch.sequences.push_back({first + i, 1, position + 1, span.first_page});
      batch.samples.push_back({.token_row = first + i});
    }
  }
  const auto rows = static_cast<int32_t>(batch.tokens.size());
  batch.extents = {rows, rows, rows};
  batch.extents.chains = static_cast<int32_t>(work.size());
  batch.chain_stride = stride;
  return batch;
}

Work room_for_chains(Work work, int32_t stride) {
  work.resize(work.size() * stride);
  return work;
}

}  // namespace lockstep::test
