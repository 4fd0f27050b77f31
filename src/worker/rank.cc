#include "worker/rank.h"

#include <sched.h>

#include <algorithm>

#include "model/checkpoint.h"
#include "worker/rehearsal.h"

namespace lockstep {
namespace {

// The leader's watchdog sees every rank and so explains a stall better: it must fire first.
constexpr Milliseconds kTransportGrace{30'000};

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void check_weights_fit(const Program& program, const DeviceInfo& device) {
  const int64_t weights = program.bytes_in(Storage::kWeight);
  if (weights * device.sharers <= device.total_bytes) return;
  fail_input(
      "the model does not fit: this rank's weights take {}, and {} has {} for {} rank(s); spread "
      "it over more GPUs or nodes with --tp and --nnodes",
      format_bytes(weights), device.name, format_bytes(device.total_bytes), device.sharers);
}

StepShape decode_shape(const Layout& layout, int32_t rows) {
  return {.shape_class = ShapeClass::kDecode,
          .lanes = std::vector(layout.lanes, LaneRows{rows, rows})};
}

}  // namespace

Rank::Rank(RankSetup setup, Progress& progress)
    : setup_(std::move(setup)),
      progress_(progress),
      shard_(Model(setup_.cell.model).build(layout(), setup_.rank)) {}

PhaseDone Rank::run_phase(const BeginPhase& begin) {
  PhaseDone done{.phase = begin.phase};
  switch (begin.phase) {
    case Phase::kPreflight:
      done.card = open_device();
      break;
    case Phase::kConnect:
      if (transport_) transport_->connect(begin.cards);
      break;
    case Phase::kRehearse:
      if (transport_) rehearse(layout(), shard_.program, *executor_, *backend_, *transport_);
      break;
    case Phase::kLoad:
      done.device = load_weights();
      break;
    case Phase::kCapture:
      prepare_steps(begin.pages);
      break;
    default:
      fail(ErrorKind::kPeer, "the leader asked for phase {} out of turn", name_of(begin.phase));
  }
  return done;
}

std::string Rank::open_device() {
  const Range local = layout().ranks_of_node(layout().node_of(setup_.rank));
  const auto local_ranks = static_cast<int32_t>(local.size());
  const NodeSpec& node = setup_.node;
  const BackendOptions options{
      .local_rank = node.first_gpu + setup_.rank.value - static_cast<int32_t>(local.begin),
      .local_ranks = local_ranks,
      .threads = node.threads > 0 ? node.threads : std::max(1, usable_cores() / local_ranks),
      .progress = &progress_};
  const bool cuda = layout().device == Device::kCuda;
  backend_ = cuda ? make_cuda_backend(options) : make_cpu_backend(options);
  const DeviceInfo device = backend_->info();
  check_weights_fit(shard_.program, device);
  backend_->bind(shard_.program, layout().limits);

  if (layout().world_size() > 1) {
    const TransportOptions link{.rank = setup_.rank,
                                .deadline = Milliseconds(setup_.cell.watchdog_ms) + kTransportGrace,
                                .local_address = node.address,
                                .stream = backend_->stream(),
                                .shares_gpu = cuda && device.sharers > 1};
    transport_ = cuda ? make_nccl_transport(layout(), link) : make_ucx_transport(layout(), link);
  }
  executor_.emplace(layout(), shard_.program, *backend_, transport_.get());
  return transport_ ? transport_->card() : "";
}

DeviceReport Rank::load_weights() {
  const double bandwidth = setup_.cell.measure_bandwidth ? backend_->measure_bandwidth() : 0;
  if (setup_.cell.dummy_weights) {
    load_dummy_weights(shard_.program, shard_.weights, *backend_, progress_);
  } else {
    Checkpoint(setup_.node.model_folder).load(shard_, *backend_, progress_);
  }
  backend_->finish_loading();
  const DeviceInfo device = backend_->info();
  return {device.name, device.total_bytes, device.free_bytes, device.sharers, bandwidth};
}

void Rank::prepare_steps(int32_t pages) {
  backend_->allocate_pages(pages);
  slots_.emplace(layout(), setup_.rank, pages);
  const int lane = layout().place_of(setup_.rank).lane;
  const auto finish = [&] {
    // The leader's watchdog bounds this wait.
    while (!wait_for_output(Milliseconds(100))) continue;
  };
  const StepShape trial = decode_shape(layout(), 1);
  Batch padding = padding_batch(trial, lane);
  executor_->launch(trial, padding);
  finish();
  for (const int32_t bucket : layout().graph_buckets) {
    StepShape shape = decode_shape(layout(), bucket);
    shape.graph_bucket = bucket;
    padding = padding_batch(shape, lane);
    executor_->capture(shape, padding);
    finish();
    executor_->launch(shape, padding);  // A graph's first launch is slow.
    finish();
  }
  backend_->set_profiling(setup_.cell.profile);
  progress_.op = kNoOp;
}

void Rank::launch(const RunStep& step) {
  LOCKSTEP_CHECK(slots_ && step.shape.epoch == setup_.cell.epoch && !full());
  executor_->launch(step.shape, slots_->begin_step(step.shape, step.delta));
  ++in_flight_;
}

std::optional<StepOutput> Rank::wait_for_output(Milliseconds wait) {
  std::optional<StepOutput> output = backend_->collect(wait);
  // A failed collective may never end, or end with garbage: check before trusting either outcome.
  if (transport_) transport_->check();
  return output;
}

std::optional<StepDone> Rank::collect(Milliseconds wait) {
  std::optional<StepOutput> output = wait_for_output(wait);
  if (!output) return {};
  --in_flight_;
  StepDone done{.op_microseconds = std::move(output->op_microseconds)};
  done.result = slots_->end_step(std::move(*output));
  progress_.steps_done = done.result.step;
  return done;
}

}  // namespace lockstep
