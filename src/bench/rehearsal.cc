#include "bench/rehearsal.h"

#include <algorithm>

#include "backend/cpu/cores.h"
#include "base/log.h"
#include "base/random.h"
#include "config/speculation.h"
#include "model/checkpoint.h"
#include "plan/page_pools.h"
#include "program/cache_size.h"
#include "program/native_fp4.h"
#include "worker/slot_table.h"
#include "worker/warm_up.h"
#include "worker/window_pages.h"

namespace lockstep {
namespace {

constexpr int kPromptSteps = 2;
constexpr double kMostSeconds = 2;  // For the timed steps of one shape.
constexpr int32_t kTokenIds = 100;  // In any vocabulary.

// Gives the router's rows for `experts` a slice of their own, whose random values are scaled.
void scale_router_rows(WeightTable& weights, BufferId router, Range experts, float gain) {
  const auto whole = std::ranges::find_if(
      weights.plain, [&](const WeightSlice& slice) { return slice.to.buffer == router; });
  const WeightSlice all = std::move(*whole);
  weights.plain.erase(whole);
  for (const Range rows : {Range{0, experts.begin}, experts, Range{experts.end, all.rows.end}}) {
    if (rows.empty()) continue;
    WeightSlice& slice = weights.plain.emplace_back(all);
    slice.rows = rows;
    slice.to = {router, rows.begin, rows.size(), all.to.cols};
    if (rows.begin == experts.begin) slice.deviation *= gain;
  }
}

}  // namespace

Rehearsal::Rehearsal(CellSpec cell, RankId rank, const CacheBudget& budget, double routing_skew)
    : cell_(std::move(cell)),
      shard_(Model(cell_.model).build(layout(), rank)),
      account_(memory_account(layout(), program())),
      injector_(cell_, program(), page_.progress),
      peers_(layout(), shard_.program, skew_routers(routing_skew),
             account_.nccl + account_.peer_memory) {
  const BackendOptions options{.threads = cpu::share_cores(cpu::allowed_processors(), 1, 0).threads,
                               .progress = &page_.progress,
                               .bf16_products = !cell_.float32};
  const bool cuda = layout().device == Device::kCuda;
  backend_ = cuda ? make_cuda_backend(options) : make_cpu_backend(options);
  if (wants_native_fp4(layout(), program())) choose_fp4_kernel();
  measured_.context = used_bytes();
  const double bandwidth = backend_->measure_bandwidth();
  const auto check_budget = [&](int64_t still_to_take) {
    const DeviceInfo info = backend_->info();
    device_ = {info.name, info.total_bytes, std::max<int64_t>(0, info.free_bytes - still_to_take),
               1, bandwidth};
    return budget.pools_for(layout(), program(), device_);
  };
  check_budget(bytes_after_loading(layout(), account_) - account_.context);

  backend_->bind(program(), layout().limits);
  load_dummy_weights(program(), shard_.weights, *backend_, page_.progress);
  peers_.fill_pools(*backend_);
  backend_->finish_loading();
  measured_.links = cuda ? peers_.pool_bytes() : 0;
  measured_.buffers = used_bytes() - measured_.total();
  pools_ = check_budget(0);
  backend_->allocate_pages(pools_);
  measured_.cache = used_bytes() - measured_.total();

  executor_.emplace(layout(), program(), *backend_, &peers_, &peers_, page_, injector_);
  peers_.begin_step(decode_shape(layout(), 0, 1));
  warm_up(layout(), rank, *executor_, page_.progress, [&] { collect(); });
}

void Rehearsal::choose_fp4_kernel() {
  const std::string obstacle = backend_->check_native_fp4();
  log::write(obstacle.empty() ? log::Level::kInfo : log::Level::kWarning,
             describe_fp4_choice(obstacle));
  if (obstacle.empty()) backend_->use_native_fp4();
  cell_.layout.native_fp4 = obstacle.empty();
  account_ = memory_account(layout(), program());
}

SyntheticRouting Rehearsal::skew_routers(double skew) {
  const std::span ops = std::span(program().ops).first(program().pass(0).end);
  OwnExperts own;
  for (const Op& op : ops) {
    const auto* experts = std::get_if<op::Experts>(&op.body);
    if (experts != nullptr)
      own.physical = {experts->first_expert, experts->first_expert + experts->count};
  }
  own.logical = own.physical;
  if (const auto& tables = shard_.weights.replicas.rows; !tables.empty()) {
    own.replicas = tables.front();
    own.logical = split(Model(cell_.model).facts().experts, layout().stage_width(),
                        program().rank.value % layout().stage_width());
  }
  SyntheticRouting routing;
  for (const Op& op : ops) {
    const auto* route = std::get_if<op::Route>(&op.body);
    if (route == nullptr) continue;
    if (op.round > 1) break;  // Later rounds have the same router.
    if (routing.choices.empty()) routing = make_routing(program(), *route, own, skew);
    scale_router_rows(shard_.weights, route->weight, own.logical, routing.gain);
  }
  routing_skew_ = routing.skew;
  return routing;
}

int64_t Rehearsal::used_bytes() const {
  const DeviceInfo info = backend_->info();
  return layout().device == Device::kCuda ? info.total_bytes - info.free_bytes : 0;
}

MeasuredMemory Rehearsal::measured_memory() const {
  MeasuredMemory measured = measured_;
  measured.graphs = used_bytes() - measured.total();
  return measured;
}

// The windows that a row reads and leaves behind. It takes two only if one is too small for both.
void Rehearsal::add_windows(Batch& batch, int32_t position, int32_t context) {
  const std::vector<WindowGroup>& groups = layout().limits.windows;
  const PagePools pools(layout().limits, pools_);
  WindowPages pages(groups.size());
  int64_t windows = 0;
  for (int32_t i = 0; i < std::ssize(groups); ++i) {
    const Range read = groups[i].pages_before(position);
    const Range kept = groups[i].pages_before(context);
    const bool decodes = batch.shape_class == ShapeClass::kDecode;
    auto page =
        static_cast<int32_t>(pools.pages_of(i + 1).begin) + taken_.windows * groups[i].run_pages;
    for (auto number = static_cast<int32_t>(read.begin); number < kept.end; ++number) {
      if (decodes || number < read.end || number >= kept.begin)
        pages[i].push_back({number, {page++}});
    }
    windows = std::max(windows, ceil_div(std::ssize(pages[i]), groups[i].run_pages));
  }
  taken_.windows += static_cast<int32_t>(windows);
  append_window_tables(groups, pools, pages, context, batch.pages);
}

void Rehearsal::add_sequence(Batch& batch, int32_t length, int32_t context) {
  add_windows(batch, context - length, context);
  const int32_t page_size = layout().limits.page_size;
  const auto first_row = static_cast<int32_t>(batch.tokens.size());
  const int64_t first_cache_row = int64_t{taken_.pages} * page_size;
  batch.sequences.push_back({first_row, length, context, static_cast<int32_t>(batch.pages.size())});
  for (int32_t page = 0; page < ceil_div(context, page_size); ++page) {
    batch.pages.push_back(taken_.pages++);
  }
  for (int32_t position = context - length; position < context; ++position) {
    batch.tokens.push_back(static_cast<Token>(random_bits(0, batch.tokens.size()) % kTokenIds));
    batch.positions.push_back(position);
    batch.cache_rows.push_back(first_cache_row + position);
  }
  batch.samples.push_back({.token_row = first_row + length - 1});
}

// Its drafts are the last tokens of the context, each a sequence of its own.
void Rehearsal::add_chain(Batch& batch, int32_t drafts, int32_t context) {
  add_sequence(batch, 1 + drafts, context);
  const Sequence whole = batch.sequences.back();
  batch.sequences.pop_back();
  batch.samples.pop_back();
  const auto slot = static_cast<int32_t>(batch.chains.size());
  batch.chains.push_back({whole.first_row, whole.first_row, whole.length, slot, whole.first_page,
                          context, static_cast<uint64_t>(slot)});
  for (int32_t i = 0; i <= drafts; ++i) {
    batch.sequences.push_back({whole.first_row + i, 1, context - drafts + i, whole.first_page});
    batch.samples.push_back({.token_row = whole.first_row + i});
    batch.next_tokens.push_back(batch.tokens[whole.first_row + i]);
  }
}

RehearsedStep Rehearsal::decode(int32_t rows, int32_t context, int steps, int32_t drafts) {
  const Limits& limits = layout().limits;
  rows = std::min({rows, pools_.pages, limits.windows.empty() ? rows : pools_.windows});
  context = std::min({std::max(context, 1 + drafts), limits.context_length,
                      static_cast<int32_t>(std::min<int64_t>(
                          int64_t{pools_.pages / rows} * limits.page_size, INT32_MAX))});
  const auto bucket = std::ranges::lower_bound(layout().graph_buckets, rows);
  const bool has_graph = bucket != layout().graph_buckets.end();
  StepShape shape = decode_shape(layout(), 0, has_graph ? *bucket : rows, drafts);
  shape.graph_bucket = has_graph ? *bucket : 0;
  Batch batch{.shape_class = ShapeClass::kDecode};
  batch.chain_stride = has_graph ? 1 + drafts : 1;
  for (int32_t row = 0; row < rows; ++row) {
    layout().speculation.on() ? add_chain(batch, drafts, context) : add_sequence(batch, 1, context);
  }
  batch.extents = extents_of(layout(), program().rank, shape);
  pad(batch);

  RehearsedStep step = time(shape, batch, steps);
  step.measurement.decodes = true;
  step.measurement.tokens = step.measurement.size = rows;
  step.context = context;
  step.drafts = drafts;
  step.row_tokens = acceptance_length(layout().speculation.simulated_chance.value_or(0), drafts);
  return step;
}

RehearsedStep Rehearsal::prefill(int32_t prompt_length) {
  const Limits& limits = layout().limits;
  const auto room = static_cast<int32_t>(std::min<int64_t>(cache_tokens(), limits.context_length));
  const auto fewest = static_cast<int32_t>(ceil_div(limits.max_prompt_tokens, limits.max_running));
  prompt_length = std::min(std::max(prompt_length, fewest), room);
  // A prompt that takes several steps is timed at its middle.
  const int32_t chunk = std::min(prompt_length, limits.max_prompt_tokens);
  const int32_t earlier = (prompt_length - chunk) / 2;
  Batch batch;
  for (int32_t left = limits.max_prompt_tokens; left > 1; left -= chunk) {
    const int32_t length = std::min(left, chunk);
    if (std::ssize(batch.sequences) == limits.max_running ||
        taken_.pages + ceil_div(earlier + length, limits.page_size) > pools_.pages ||
        (!limits.windows.empty() && taken_.windows + PoolSizes::kLeastWindows > pools_.windows)) {
      break;
    }
    add_sequence(batch, length, earlier + length);
  }
  const LaneRows rows{static_cast<int32_t>(batch.tokens.size()),
                      static_cast<int32_t>(batch.samples.size())};
  const StepShape shape{.lanes = std::vector(layout().lanes, rows),
                        .pass = choose_pass(layout().passes(), rows.tokens, false)};
  batch.extents = extents_of(layout(), program().rank, shape);

  RehearsedStep step = time(shape, batch, kPromptSteps);
  step.measurement.tokens = step.measurement.size = rows.tokens;
  step.context = earlier + chunk;
  return step;
}

StepOutput Rehearsal::collect() {
  std::optional<StepOutput> output = backend_->collect(from_seconds(cell_.policy.watchdog));
  if (!output) fail(ErrorKind::kSystem, "a step took longer than --watchdog-timeout");
  return std::move(*output);
}

// What the batch has taken, and no earlier one had.
void Rehearsal::fill_planes() {
  const PoolSizes taken = std::exchange(taken_, {});
  for (BufferId id{0}; id.value < std::ssize(program().buffers); ++id.value) {
    const Buffer& plane = program()[id];
    if (plane.storage != Storage::kPlane) continue;
    const int64_t first = plane_rows(plane, layout().limits, filled_);
    const int64_t fresh = plane_rows(plane, layout().limits, taken) - first;
    if (fresh <= 0) continue;
    backend_->fill_random({id, first, fresh, plane.cols},
                          {static_cast<uint64_t>(id.value), 0, plane.cols, 0, 1});
  }
  filled_ = {std::max(filled_.pages, taken.pages), std::max(filled_.windows, taken.windows)};
}

RehearsedStep Rehearsal::time(StepShape shape, Batch& batch, int steps) {
  fill_planes();
  const auto launch = [&](int32_t graph_bucket) {
    shape.graph_bucket = graph_bucket;
    batch.step = shape.step = ++steps_;
    peers_.begin_step(shape);
    executor_->launch(shape, batch);
  };

  // A graph does not call the peers, so the loads are those of a step without one.
  const int32_t bucket = shape.graph_bucket;
  launch(0);
  collect();
  RehearsedStep step{.loads = peers_.loads()};

  const Clock::time_point start = Clock::now();
  const bool overlaps = layout().limits.steps_in_flight > 1;
  int timed = 0;
  for (; timed < steps && seconds_since(start) < kMostSeconds; ++timed) {
    launch(bucket);
    if (timed > 0 || !overlaps) collect();
  }
  if (overlaps) collect();
  step.measurement.seconds = seconds_since(start) / timed;

  backend_->set_profiling(true);
  launch(bucket);
  StepOutput output = collect();
  backend_->set_profiling(false);
  StepRecord& record = step.measurement.steps.emplace_back(
      StepRecord{.pass = shape.pass,
                 .draft_rounds = shape.draft_rounds,
                 .experts_touched = std::move(output.experts_touched),
                 .op_microseconds = std::move(output.op_microseconds)});
  for (const Sequence& sequence : batch.sequences) record.context_tokens += sequence.context;
  record.context_tokens /= 1 + shape.draft_rounds;  // A chain needs its cache only once.
  return step;
}

}  // namespace lockstep
