#include "worker/slot_table.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/random.h"
#include "base/range.h"

namespace lockstep {
namespace {

// The tokens whose logits one request changes, kept up to date as its output grows.
class EditedTokens {
 public:
  explicit EditedTokens(const Admission& admission) {
    const SamplingParams& sampling = admission.sampling;
    if (sampling.repetition_penalty != 1) {
      // In ascending order, each insertion is at the end.
      std::vector<Token> sorted = admission.tokens;
      std::ranges::sort(sorted);
      for (const Token token : sorted) entry(token).seen = true;
    }
    for (const TokenValue& bias : sampling.logit_bias) entry(bias.token).bias += bias.value;
    if (sampling.min_tokens > 0) {
      for (const Token token : sampling.stop_tokens) entry(token).stops = true;
    }
    if (has_penalties(sampling)) {
      for (size_t i = admission.prompt_length; i < admission.tokens.size(); ++i) {
        count_output(admission.tokens[i]);
      }
    }
  }

  void count_output(Token token) {
    LOCKSTEP_CHECK(token != kNoToken);
    Entry& edited = entry(token);
    edited.seen = true;
    ++edited.outputs;
  }

  // The edits for choosing a token after `outputs` others.
  void append_edits(const SamplingParams& sampling, int32_t outputs,
                    std::vector<LogitEdit>& edits) const {
    for (const Entry& edited : entries_) {
      LogitEdit edit{edited.token, edited.seen ? sampling.repetition_penalty : 1, edited.bias};
      if (edited.outputs > 0) {
        edit.bias -= sampling.presence_penalty +
                     sampling.frequency_penalty * static_cast<float>(edited.outputs);
      }
      if (edited.stops && outputs < sampling.min_tokens) {
        edit.bias = -std::numeric_limits<float>::infinity();
      }
      if (edit.penalty != 1 || edit.bias != 0) edits.push_back(edit);
    }
  }

 private:
  struct Entry {
    Token token = 0;
    float bias = 0;
    int32_t outputs = 0;
    bool seen = false;  // In the prompt or the output.
    bool stops = false;
  };

  Entry& entry(Token token) {
    const auto place = std::ranges::lower_bound(entries_, token, {}, &Entry::token);
    if (place != entries_.end() && place->token == token) return *place;
    return *entries_.insert(place, {.token = token});
  }

  std::vector<Entry> entries_;  // Ascending.
};

// Empties the batch, but keeps its memory.
void begin_batch(Batch& batch, const StepShape& shape, int lane) {
  batch.step = shape.step;
  batch.shape_class = shape.shape_class;
  batch.extents = {.tokens = shape.lanes[lane].tokens, .samples = shape.lanes[lane].samples};
  batch.tokens.clear();
  batch.positions.clear();
  batch.cache_rows.clear();
  batch.sequences.clear();
  batch.pages.clear();
  batch.samples.clear();
  batch.edits.clear();
  batch.masks.clear();
}

// Returns its first word's place among the batch's masks.
int32_t add_mask(Batch& batch, const TokenMask& mask) {
  LOCKSTEP_CHECK(mask.size() % sizeof(uint32_t) == 0);
  const size_t first = batch.masks.size();
  batch.masks.resize(first + mask.size() / sizeof(uint32_t));
  std::memcpy(&batch.masks[first], mask.data(), mask.size());
  return static_cast<int32_t>(first);
}

}  // namespace

void pad(Batch& batch) {
  for (auto row = static_cast<int32_t>(batch.tokens.size()); row < batch.extents.tokens; ++row) {
    LOCKSTEP_CHECK(batch.shape_class == ShapeClass::kDecode);
    batch.tokens.push_back(0);
    batch.positions.push_back(0);
    batch.cache_rows.push_back(-1);
    batch.sequences.push_back({.first_row = row, .length = 1});
    batch.samples.push_back({.token_row = row});
  }
  LOCKSTEP_CHECK(std::ssize(batch.tokens) == batch.extents.tokens);
  LOCKSTEP_CHECK(std::ssize(batch.samples) == batch.extents.samples);
}

struct SlotTable::Slot {
  explicit Slot(const Admission& admission)
      : request(admission), edited(admission), cached(admission.cached + admission.imported) {}

  Admission request;
  EditedTokens edited;
  std::vector<PageId> pages;
  int32_t cached;  // Positions that its pages hold.
};

SlotTable::SlotTable(const Layout& layout, RankId rank, int32_t pages)
    : page_size_(layout.limits.page_size),
      lane_(layout.place_of(rank).lane),
      samples_(layout.samples(rank)),
      deterministic_(layout.deterministic()),
      slots_(layout.limits.max_running),
      generations_(pages) {}

SlotTable::SlotTable(SlotTable&&) noexcept = default;
SlotTable::~SlotTable() = default;

Batch& SlotTable::begin_step(const StepShape& shape, const LaneDelta& delta) {
  apply(delta);
  begin_batch(batch_, shape, lane_);
  // Rows that decode go first, but samples keep the order of the rows, which is the result's.
  std::vector<int32_t> first_rows(delta.rows.size());
  for (const bool decoding : {true, false}) {
    for (size_t i = 0; i < delta.rows.size(); ++i) {
      if (decodes(delta.rows[i]) == decoding) first_rows[i] = add_tokens(delta.rows[i]);
    }
    if (decoding) batch_.most_decodes = static_cast<int32_t>(batch_.sequences.size());
  }
  for (size_t i = 0; i < delta.rows.size(); ++i) add_samples(delta.rows[i], first_rows[i]);
  open_steps_.push_back({shape.epoch, shape.step, samples_ ? batch_.samples.size() : 0});
  pad(batch_);
  return batch_;
}

StepResult SlotTable::end_step(StepOutput output) {
  LOCKSTEP_CHECK(!open_steps_.empty());
  const OpenStep open = open_steps_.front();
  open_steps_.pop_front();
  LOCKSTEP_CHECK(output.samples.size() >= open.samples);
  output.samples.resize(open.samples);
  return {open.epoch, open.step, lane_, std::move(output.samples),
          std::move(output.experts_touched)};
}

SlotTable::Slot& SlotTable::slot(SlotId id) {
  LOCKSTEP_CHECK(id.valid() && id.value < std::ssize(slots_) && slots_[id.value]);
  return *slots_[id.value];
}

void SlotTable::apply(const LaneDelta& delta) {
  for (const SlotId id : delta.releases) {
    slot(id);
    slots_[id.value].reset();
  }
  for (const PageCopy& store : delta.stores) see(store.page, false);
  for (const PageCopy& load : delta.loads) see(load.page, true);
  for (const Admission& admission : delta.admissions) {
    const SlotId id = admission.slot;
    LOCKSTEP_CHECK(id.valid() && id.value < std::ssize(slots_) && !slots_[id.value]);
    slots_[id.value] = std::make_unique<Slot>(admission);
  }
  for (const PageAppend& append : delta.appends) {
    Slot& state = slot(append.slot);
    for (const PageId page : append.pages) {
      see(page, std::ssize(state.pages) >= state.request.cached / page_size_);
      state.pages.push_back(page);
    }
  }
  for (const PageClone& clone : delta.clones) {
    for (const PageId page : {clone.from, clone.to}) see(page, false);
  }
  for (const Pull& pull : delta.pulls) {
    for (const PageId page : pull.to) see(page, false);
  }
}

// Every rank of a lane sees every page that the lane hands out.
void SlotTable::see(PageId page, bool is_new) {
  LOCKSTEP_CHECK(page.index >= 0 && page.index < std::ssize(generations_));
  LOCKSTEP_CHECK(page.generation == generations_[page.index] + (is_new ? 1 : 0));
  generations_[page.index] = page.generation;
}

// Output that is computed again, after a restart or a retraction, comes in chunks like a prompt.
bool SlotTable::decodes(const StepRow& row) {
  return deterministic_ ? row.position >= slot(row.slot).request.prompt_length : row.length == 1;
}

int32_t SlotTable::add_tokens(const StepRow& row) {
  Slot& state = slot(row.slot);
  const int64_t pages = ceil_div(row.end(), page_size_);
  LOCKSTEP_CHECK(row.length > 0 && row.position == state.cached);
  LOCKSTEP_CHECK(pages <= std::ssize(state.pages));
  state.cached = row.end();

  const auto first_row = static_cast<int32_t>(batch_.tokens.size());
  const int32_t length = decodes(row) ? 1 : row.length;
  for (int32_t done = 0; done < row.length; done += length) {
    batch_.sequences.push_back({first_row + done, length, row.position + done + length,
                                static_cast<int32_t>(batch_.pages.size())});
  }
  for (int64_t i = 0; i < pages; ++i) {
    const PageId page = state.pages[i];
    LOCKSTEP_CHECK(page.generation == generations_[page.index]);
    batch_.pages.push_back(page.index);
  }
  for (int32_t position = row.position; position < row.end(); ++position) {
    const int64_t page = state.pages[position / page_size_].index;
    batch_.positions.push_back(position);
    batch_.cache_rows.push_back(page * page_size_ + position % page_size_);
  }

  const std::vector<Token>& admitted = state.request.tokens;
  if (row.end() <= std::ssize(admitted)) {
    batch_.tokens.insert(batch_.tokens.end(), admitted.begin() + row.position,
                         admitted.begin() + row.end());
  } else {
    LOCKSTEP_CHECK(row.length == 1);
    batch_.tokens.push_back(row.token == kNoToken ? ~row.slot.value : row.token);
    if (has_penalties(state.request.sampling)) state.edited.count_output(row.token);
  }
  return first_row;
}

void SlotTable::add_samples(const StepRow& row, int32_t first_row) {
  const Slot& state = slot(row.slot);
  const Admission& request = state.request;
  const SamplingParams& sampling = request.sampling;
  const auto row_before = [&](int32_t position) { return first_row + position - 1 - row.position; };

  const int32_t last_score = std::min(row.end(), request.prompt_length - 1);
  for (int32_t position = last_score - row.scores + 1; position <= last_score; ++position) {
    LOCKSTEP_CHECK(position > row.position);
    batch_.samples.push_back({.token_row = row_before(position),
                              .given = request.tokens[position],
                              .top_logprobs = sampling.top_logprobs});
  }
  if (!row.sample) return;

  SampleRow& sample =
      batch_.samples.emplace_back(SampleRow{.token_row = row_before(row.end()),
                                            .slot = row.slot.value,
                                            .top_logprobs = sampling.top_logprobs,
                                            .temperature = sampling.temperature,
                                            .top_k = sampling.top_k,
                                            .top_p = sampling.top_p,
                                            .min_p = sampling.min_p,
                                            .noise_key = sampling_key(sampling.seed, row.end())});
  // Only the rank that samples reads the rest, which can be as large as a prompt or a vocabulary.
  if (!samples_) return;
  sample.first_edit = static_cast<int32_t>(batch_.edits.size());
  state.edited.append_edits(sampling, row.end() - request.prompt_length, batch_.edits);
  sample.edit_count = static_cast<int32_t>(batch_.edits.size()) - sample.first_edit;
  if (!row.allowed.empty()) sample.first_mask_word = add_mask(batch_, row.allowed);
}

Batch padding_batch(const StepShape& shape, int lane) {
  Batch batch;
  begin_batch(batch, shape, lane);
  pad(batch);
  return batch;
}

}  // namespace lockstep
