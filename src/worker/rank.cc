#include "worker/rank.h"

#include "program/inbox.h"
#include "program/native_fp4.h"
#include "worker/comm_self_test.h"
#include "worker/load_weights.h"
#include "worker/open_backend.h"
#include "worker/transfer/nearest_adapter.h"
#include "worker/warm_up.h"

namespace lockstep {
namespace {

// The leader's watchdog sees every rank and so explains a stall better: it must fire first.
constexpr Milliseconds kTransportGrace{30'000};

struct RankAddresses {
  std::string transport;
  std::string peer_memory;

  LOCKSTEP_WIRE_FIELDS(transport, peer_memory)
};

DeviceReport report_of(const DeviceInfo& device, double bandwidth = 0) {
  return {device.name, device.total_bytes, device.free_bytes, device.sharers, bandwidth};
}

}  // namespace

Rank::Rank(RankSetup setup, RankPage& page, UniqueFd keeper,
           std::function<void(SelfTestCall)> announce)
    : setup_(std::move(setup)),
      page_(page),
      announce_(std::move(announce)),
      shard_(Model(setup_.cell.model).build(layout(), setup_.rank, setup_.cell.placement)),
      injector_(setup_.cell, shard_.program, page.progress),
      kept_(std::move(keeper), setup_, shard_, page) {}

PhaseDone Rank::run_phase(const BeginPhase& begin) {
  PhaseDone done{.phase = begin.phase};
  injector_.begin_phase(begin.phase);
  switch (begin.phase) {
    case Phase::kVerify:
      backend_ = open_backend(setup_, shard_.program, page_.progress, [this](int64_t bytes) {
        return kept_.open(backend_->info().ordinal, bytes);
      });
      if (setup_.cell.checks_files) check_weight_files(setup_);
      done.fp4_obstacle = check_native_fp4();
      kept_.keep_fallback_if_room(setup_, backend_->info());
      done.gpu = backend_->info().uuid;
      done.device = report_of(backend_->info());
      break;
    case Phase::kPreflight:
      setup_.cell.layout.native_fp4 = begin.native_fp4;
      if (begin.native_fp4) backend_->use_native_fp4();
      backend_->bind(shard_.program, layout().limits);
      if (layout().world_size() > 1) done.address = open_transport(begin.shared_gpus);
      break;
    case Phase::kConnect:
      if (transport_) done.peer_obstacle = connect(begin.addresses);
      if (layout().overlap_tokens > 0) done.overlap_obstacle = transport_->overlap_obstacle();
      break;
    case Phase::kRehearse:
      if (!begin.peer_obstacle.empty()) {
        peers_.reset();
        setup_.cell.layout.give_up_peer_memory();
      }
      if (!begin.overlap_obstacle.empty()) setup_.cell.layout.overlap_tokens = 0;
      executor_.emplace(layout(), shard_.program, *backend_, transport_.get(), peers_.get(), page_,
                        injector_);
      if (transport_) rehearse();
      break;
    case Phase::kLoad:
      done.device = load();
      break;
    case Phase::kCapture:
      kept_.drop_fallback();
      prepare_steps(begin.pools);
      done.host_tier_epoch = kept_.label_host_tier(mover_->outlasts_rank(), setup_.cell.epoch);
      done.address = open_transfers(begin.pools);
      injector_.begin_phase(Phase::kReady);
      break;
    default:
      fail(ErrorKind::kPeer, "the leader asked for phase {} out of turn", name_of(begin.phase));
  }
  return done;
}

// Returns the obstacle. Until the leader has decided, the account of memory goes by this rank's
// result.
std::string Rank::check_native_fp4() {
  if (!wants_native_fp4(layout(), shard_.program)) return {};
  std::string obstacle = backend_->check_native_fp4();
  setup_.cell.layout.native_fp4 = obstacle.empty();
  return obstacle;
}

std::string Rank::open_transport(bool shared_gpus) {
  const TransportOptions link{
      .rank = setup_.rank,
      .deadline = from_seconds(setup_.cell.policy.watchdog) + kTransportGrace,
      .local_address = setup_.node.address,
      .stream = backend_->stream(),
      .shares_gpu = shared_gpus,
      .counters = &page_.counters,
      .point_to_point = point_to_point_patterns(shard_.program),
      .rail_bytes = device_initiated_rail_bytes(shard_.program),
      .progress = &page_.progress,
      .ordered_sum_bytes = ordered_sum_bytes(layout(), shard_.program)};
  const bool cuda = layout().device == Device::kCuda;
  transport_ = cuda ? make_nccl_transport(layout(), link) : make_ucx_transport(layout(), link);
  if (inbox_bytes(layout(), shard_.program) > 0) {
    peers_ = cuda ? make_cuda_peer_links(layout(), shard_.program, link, page_.progress)
                  : make_cpu_peer_links(layout(), shard_.program, link);
  }
  return wire::encode(RankAddresses{transport_->address(), peers_ ? peers_->address() : ""});
}

// Returns what keeps it from using peer memory.
std::string Rank::connect(std::span<const std::string> addresses) {
  std::vector<std::string> for_transport;
  std::vector<std::string> for_peers;
  for (const std::string& bytes : addresses) {
    auto address = wire::decode<RankAddresses>(bytes);
    for_transport.push_back(std::move(address.transport));
    for_peers.push_back(std::move(address.peer_memory));
  }
  transport_->connect(for_transport);
  return peers_ ? peers_->map_inboxes(for_peers) : "";
}

void Rank::rehearse() {
  CommSelfTest{layout(),     shard_.program, *executor_, *backend_, *transport_,
               peers_.get(), page_,          injector_,  announce_}
      .run();
}

DeviceReport Rank::load() {
  const double bandwidth = setup_.cell.measure_bandwidth ? backend_->measure_bandwidth() : 0;
  load_weights(setup_, shard_, kept_.label(), *backend_, page_, injector_);
  if (layout().balancing.interval == 0) kept_.protect();  // Otherwise steps move experts.
  return report_of(backend_->info(), bandwidth);
}

void Rank::prepare_steps(PoolSizes sizes) {
  backend_->allocate_pages(sizes);
  mover_ = make_page_mover(layout(), shard_.program, *backend_, sizes, page_.progress,
                           [this](int64_t bytes) { return kept_.open_host_tier(bytes); });
  slots_.emplace(layout(), setup_.rank, sizes);
  if (layout().reports_experts(layout().place_of(setup_.rank))) experts_.emplace(layout(), shard_);
  warm_up(layout(), setup_.rank, *executor_, page_.progress, [&] {
    // The leader's watchdog bounds this wait.
    while (!wait_for_output(Milliseconds(100))) continue;
  });
  warm_up_loads_ = expert_loads();
  backend_->set_profiling(setup_.cell.profile);
}

// After the captures, which another thread's calls to CUDA would spoil.
std::string Rank::open_transfers(PoolSizes sizes) {
  if (layout().role == CellRole::kWhole) return {};
  PlaneMap planes(shard_.program, layout().limits, sizes,
                  [&](BufferId plane) { return backend_->address(plane); });
  const DeviceInfo device = backend_->info();
  const Range local = layout().ranks_of_node(layout().node_of(setup_.rank));
  const auto local_rank = static_cast<int32_t>(setup_.rank.value - local.begin);
  const int32_t gpu =
      layout().device == Device::kCuda ? device.ordinal : setup_.node.first_gpu + local_rank;
  const std::string adapter = nearest_adapter({device.pci_address, gpu, setup_.node.ib_devices});
  if (layout().role == CellRole::kDecode) {
    fetcher_.emplace(std::move(planes), setup_, adapter, injector_);
    return {};
  }
  return server_.emplace(std::move(planes), setup_, adapter, injector_).address();
}

void Rank::launch(const RunStep& step) {
  LOCKSTEP_CHECK(slots_ && step.shape.epoch == setup_.cell.epoch && !full());
  if (!busy()) step_began_ = Clock::now();
  Batch& batch = slots_->begin_step(step.shape, step.delta);
  if (experts_) experts_->begin_step(step.shape, batch);
  if (server_) server_->begin_step(step.delta);
  mover_->move(step.delta);
  for (const Pull& pull : step.delta.pulls) fetcher_.value().post(pull);
  if (step.shape.move && kept_.label() != nullptr) {
    kept_.label()->begin_move(*step.shape.move);
    open_moves_.emplace_back(step.shape.step, *step.shape.move);
  }
  executor_->launch(step.shape, batch);
  if (server_) server_->synchronise();
  ++in_flight_;
}

ExpertLoads Rank::expert_loads() {
  for (const Op& op : shard_.program.ops) {
    const auto* map = std::get_if<op::MapExperts>(&op.body);
    if (map == nullptr || !map->loads.valid()) continue;
    const ActivityScope waiting(page_.counters, Activity::kIdle);
    const Buffer& buffer = shard_.program[map->loads];
    ExpertLoads loads{std::vector<uint32_t>(buffer.capacity * buffer.cols)};
    backend_->read({map->loads, 0, buffer.capacity, buffer.cols}, loads.counts.data());
    for (size_t i = 0; i < warm_up_loads_.counts.size(); ++i)
      loads.counts[i] -= warm_up_loads_.counts[i];
    return loads;
  }
  return {};
}

std::optional<StepOutput> Rank::wait_for_output(Milliseconds wait) {
  const ActivityScope waiting(page_.counters, Activity::kIdle);
  ++page_.counters.heartbeat;
  std::optional<StepOutput> output = backend_->collect(wait);
  // A failed collective may never end, or end with garbage: check before trusting either outcome.
  if (transport_) transport_->check();
  if (peers_) peers_->show_waits();
  return output;
}

Fault Rank::explain(ErrorKind kind, const std::string& message) const {
  // The damaged memory may be the arena's, and would fault again in every epoch.
  if (message.find("uncorrectable ECC") != std::string::npos) page_.distrusts_keeper = true;
  std::optional<std::string> wait = peers_ ? peers_->overdue_wait() : std::nullopt;
  if (!wait && transport_) wait = transport_->overdue_wait();
  if (wait) return {ErrorKind::kPeer, std::move(*wait)};
  return {kind, message, backend_ && backend_->faulted()};
}

std::optional<StepDone> Rank::collect(Milliseconds wait) {
  std::optional<StepOutput> output = wait_for_output(wait);
  if (!output) return {};
  --in_flight_;
  StepDone done{.op_microseconds = std::move(output->op_microseconds)};
  std::string routed_experts = experts_ ? experts_->end_step(*output) : "";
  done.result = slots_->end_step(std::move(*output));
  done.result.routed_experts = std::move(routed_experts);
  done.result.seconds = static_cast<float>(seconds_since(std::exchange(step_began_, Clock::now())));
  if (!open_moves_.empty() && open_moves_.front().first == done.result.step) {
    kept_.label()->end_move(open_moves_.front().second);
    open_moves_.pop_front();
  }
  page_.progress.steps_done = done.result.step;
  return done;
}

}  // namespace lockstep
