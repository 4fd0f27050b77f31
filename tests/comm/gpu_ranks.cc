#include "comm/gpu_ranks.h"

#include <array>
#include <filesystem>

#include "base/random.h"

namespace lockstep::test {
namespace {

constexpr std::array kMpsVariables = {"CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"};
constexpr int64_t kExpertWidth = 128;
constexpr int32_t kScaleBlock = 128;

int shell(const char* command) {
  return wait_status(fork_child([&] { execl("/bin/sh", "sh", "-c", command, nullptr); }));
}

class NoTransport : public Transport {
 public:
  std::string card() override { return {}; }
  void connect(std::span<const std::string> /*cards*/) override {}
  Ticket start(const Collective& collective) override {
    if (collective.counts[0] > 0) fail(ErrorKind::kSystem, "this rank has no NCCL");
    return 0;
  }
  void finish(Ticket /*ticket*/) override {}
  void check() override {}
};

class LayerBuilder {
 public:
  LayerBuilder(const Layout& layout, RankId rank, const MoeSizes& sizes)
      : layout_(layout), place_(layout.place_of(rank)), sizes_(sizes) {
    program().rank = rank;
    const bool counted = layout.exchange == ExpertExchange::kAllToAll;
    const Rows arriving = counted ? Rows::kReceived : Rows::kStageTokens;
    sent_ = parcel(Rows::kSent);
    received_ = parcel(arriving);
    layers.received = received_.in;
    results_ = activation(arriving, sizes.hidden, DType::kBF16);
    layers.norm = weight(DType::kF32, 1, sizes.hidden);
  }

  Layers layers;

  Program& program() { return layers.program; }

  Layers::Buffers begin_layer() {
    scope_ = fmt::format("layers.{}.moe.", layers.buffers.size());
    Layers::Buffers own = parcel(Rows::kTokens);
    own.out = activation(Rows::kTokens, sizes_.hidden, DType::kBF16);
    return layers.buffers.emplace_back(own);
  }

  void sum(BufferId out) {
    program().communicate(scope_ + "reduce",
                          {op::Pattern::kAllReduce, layout_.lane_group(place_), out, out});
  }

  void gather(const Layers::Buffers& own) {
    add("shared", op::Norm{own.in, layers.norm, own.out, 1e-6F});
    communicate("dispatch", op::Pattern::kAllGather, own.in, received_.in);
    add("experts", experts());
    communicate("combine", op::Pattern::kReduceScatter, results_, own.out);
  }

  void count(const Layers::Buffers& own) {
    using enum op::Pattern;
    const BufferId places = activation(Rows::kTokens, sizes_.top_k, DType::kI32);
    const BufferId counts = activation(Rows::kFixed, layout_.stage_width(), DType::kI32);
    add("clear", op::Zero{counts});
    add("pack", op::Pack{own.in, own.experts, own.weights, places, counts, sent_.in, sent_.experts,
                         sent_.weights, sizes_.experts, layout_.lane_width, place_.index});
    communicate("count", kCounts, counts,
                activation(Rows::kFixed, layout_.stage_width(), DType::kI32));
    communicate("dispatch.chosen", kDispatch, sent_.experts, received_.experts);
    communicate("dispatch.weights", kDispatch, sent_.weights, received_.weights);
    const op::Finish arrival{static_cast<int32_t>(program().ops.size())};
    add("dispatch", op::Start{kDispatch, layout_.stage_group(place_), sent_.in, received_.in});
    add("shared", op::Norm{own.in, layers.norm, own.out, 1e-6F});
    add("dispatch", arrival);
    add("experts", experts());
    communicate("combine", kReturn, results_, sent_.in);
    add("unpack", op::Unpack{sent_.in, places, own.out});
    sum(own.out);
  }

 private:
  void add(const char* name, const op::Any& body) { program().add(scope_ + name, body); }

  void communicate(const char* name, op::Pattern pattern, BufferId in, BufferId out) {
    program().communicate(scope_ + name, {pattern, layout_.stage_group(place_), in, out});
  }

  BufferId activation(Rows rows, int64_t cols, DType dtype) {
    Buffer buffer{"activation", Storage::kActivation, dtype, rows, 1, cols};
    buffer.capacity = largest_extents(layout_, sizes_.top_k).rows_of(buffer);
    return program().add(buffer);
  }

  Layers::Buffers parcel(Rows rows) {
    return {activation(rows, sizes_.hidden, DType::kBF16),
            activation(rows, sizes_.top_k, DType::kI32),
            activation(rows, sizes_.top_k, DType::kF32)};
  }

  BufferId weight(DType dtype, int64_t rows, int64_t cols) {
    Buffer buffer{"weight", Storage::kWeight, dtype, Rows::kFixed, rows, cols};
    if (dtype == DType::kF8E4M3) {
      buffer.scales = weight(DType::kF32, rows / kScaleBlock, cols / kScaleBlock);
      buffer.block_rows = buffer.block_cols = kScaleBlock;
    }
    return program().add(buffer);
  }

  op::Any experts() {
    if (!sizes_.weights) return op::Norm{received_.in, layers.norm, results_, 1e-6F};
    const Range held = split(sizes_.experts, layout_.stage_width(), program().rank.value);
    return op::Experts{
        .in = received_.in,
        .experts = received_.experts,
        .weights = received_.weights,
        .routed = {weight(*sizes_.weights, held.size() * 2 * kExpertWidth, sizes_.hidden),
                   weight(*sizes_.weights, held.size() * sizes_.hidden, kExpertWidth)},
        .out = results_,
        .first_expert = static_cast<int32_t>(held.begin),
        .count = static_cast<int32_t>(held.size())};
  }

  const Layout& layout_;
  Place place_;
  MoeSizes sizes_;
  std::string scope_;
  Layers::Buffers sent_;
  Layers::Buffers received_;
  BufferId results_;
};

}  // namespace

bool has_gpu() {
  return built_with_cuda() && std::filesystem::exists("/dev/nvidiactl");
}

SharedGpu::SharedGpu() {
  if (mkdtemp(folder_.data()) == nullptr) fail_errno("cannot make a folder for MPS");
  for (const char* variable : kMpsVariables) setenv(variable, folder_.c_str(), 1);
  EXPECT_EQ(shell("nvidia-cuda-mps-control -d"), 0);
}

SharedGpu::~SharedGpu() {
  EXPECT_EQ(shell("echo quit | nvidia-cuda-mps-control"), 0);
  for (const char* variable : kMpsVariables) unsetenv(variable);
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

Layout gpu_layout(int lanes, int lane_width, int32_t tokens, ExpertExchange exchange) {
  return {.device = Device::kCuda,
          .activation_dtype = DType::kBF16,
          .lanes = lanes,
          .lane_width = lane_width,
          .expert_sets = lanes * lane_width,
          .exchange = exchange,
          .stage_layers = {{0, 1}},
          .limits = {.page_size = 64,
                     .context_length = 64,
                     .max_running = 1,
                     .max_step_tokens = tokens,
                     .max_samples = 1}};
}

Layers exchange_layers(const Layout& layout, RankId rank, const MoeSizes& sizes) {
  LayerBuilder builder(layout, rank, sizes);
  for (int layer = 0; layer < sizes.layers; ++layer) {
    if (layout.exchange == ExpertExchange::kAllToAll) {
      builder.count(builder.begin_layer());
    } else {
      builder.gather(builder.begin_layer());
    }
  }
  return builder.layers;
}

Layers sum_layers(const Layout& layout, RankId rank, int layers, int64_t hidden) {
  LayerBuilder builder(layout, rank, {.hidden = hidden});
  for (int layer = 0; layer < layers; ++layer) builder.sum(builder.begin_layer().out);
  return builder.layers;
}

GpuRank::GpuRank(ForkedRanks& ranks, const Program& program, const GpuOptions& options)
    : layout_(ranks.layout), program_(program) {
  const RankId rank = program.rank;
  CellSpec cell{.layout = layout_};
  if (!options.injection.empty()) cell.injections = {parse_injection(options.injection)};
  injector_.emplace(cell, program, page.progress).begin_phase(Phase::kReady);

  backend = make_cuda_backend(
      {.local_ranks = layout_.world_size(), .share_gpus = true, .progress = &page.progress});
  backend->bind(program, layout_.limits);
  for (BufferId id{0}; id.value < std::ssize(program.buffers); ++id.value) {
    const Buffer& buffer = program[id];
    if (buffer.storage != Storage::kWeight) continue;
    backend->fill_random({id, 0, buffer.capacity, buffer.cols},
                         {random_bits(rank.value, id.value), 0, buffer.cols, 0, 0.25F});
  }
  backend->finish_loading();

  TransportOptions link{.rank = rank,
                        .deadline = ranks.deadline,
                        .stream = backend->stream(),
                        .shares_gpu = true,
                        .vitals = &page.vitals};
  transport = options.nccl ? make_nccl_transport(layout_, link) : std::make_unique<NoTransport>();
  transport->connect(ranks.swap_cards(rank.value, transport->card()));
  link.deadline = options.deadline;
  link.shares_gpu = !options.as_if_alone;
  peers = make_peer_links(layout_, program, options.paths, link, page.progress);
  const std::string obstacle = peers->connect(ranks.swap_cards(rank.value, peers->card()));
  if (!obstacle.empty()) fail(ErrorKind::kSystem, "{}", obstacle);

  over_nccl.emplace(layout_, program, *backend, transport.get(), page, *injector_);
  over_peers.emplace(*over_nccl).use_peer_memory(*peers, options.paths);
  ranks.meet();
}

StepShape GpuRank::graph_shape(int32_t tokens) const {
  return {.graph_bucket = tokens, .lanes = std::vector(layout_.lanes, LaneRows{tokens})};
}

void GpuRank::capture(Executor& executor, int32_t tokens) {
  const StepShape shape = graph_shape(tokens);
  Batch batch{.step = ++steps_, .extents = extents_of(layout_, program_.rank, shape)};
  executor.capture(shape, batch);
  while (!poll()) continue;
}

void GpuRank::launch(Executor& executor, StepShape shape) {
  shape.step = ++steps_;
  Batch batch{.step = shape.step, .extents = extents_of(layout_, program_.rank, shape)};
  executor.launch(shape, batch);
}

bool GpuRank::poll() {
  const bool ended = backend->collect(Milliseconds(20)).has_value();
  transport->check();
  if (peers) peers->show_waits();
  return ended;
}

void GpuRank::run(Executor& executor, const StepShape& shape) {
  launch(executor, shape);
  while (!poll()) continue;
}

std::vector<uint16_t> GpuRank::read(BufferId buffer, int64_t rows) const {
  std::vector<uint16_t> values(rows * program_[buffer].cols);
  if (rows > 0) backend->read({buffer, 0, rows, program_[buffer].cols}, values.data());
  return values;
}

}  // namespace lockstep::test
