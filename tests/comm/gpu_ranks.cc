#include "comm/gpu_ranks.h"

#include <array>
#include <filesystem>

#include "base/random.h"

namespace lockstep::test {
namespace {

constexpr std::array kMpsVariables = {"CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"};
constexpr int64_t kExpertWidth = 128;

int shell(const char* command) {
  return wait_status(fork_child([&] { execl("/bin/sh", "sh", "-c", command, nullptr); }));
}

class NoTransport : public Transport {
 public:
  std::string address() override { return {}; }
  void connect(std::span<const std::string> /*addresses*/) override {}
  Ticket start(const Collective& /*collective*/) override {
    fail(ErrorKind::kSystem, "this rank has no NCCL");
  }
  void finish(Ticket /*ticket*/) override {}
  void check() override {}
};

class LayerBuilder {
 public:
  LayerBuilder(const Layout& layout, RankId rank, const MoeSizes& sizes, bool exchanges)
      : layout_(layout), place_(layout.place_of(rank)), sizes_(sizes) {
    program().rank = rank;
    layers.norm = weight(DType::kF32, 1, sizes.hidden);
    for (int layer = 0; layer < sizes.layers; ++layer) {
      const auto [in, experts, weights] = routed_rows(Rows::kTokens);
      layers.buffers.push_back(
          {in, experts, weights, activation(Rows::kTokens, sizes.hidden, DType::kBF16)});
      if (sizes.weights) expert_weights_.push_back(expert_weights());
    }
    program().pass_starts.clear();
    for (const PassSpec& pass : layout.passes()) {
      begin_pass(pass);
      for (layer_ = 0; layer_ < sizes.layers; ++layer_) {
        const Layers::Buffers own = layers.buffers[layer_];
        if (exchanges && pass.exchange == ExchangeForm::kGathered) {
          gathered(own);
          continue;
        }
        if (exchanges)
          pass.exchange == ExchangeForm::kCounted ? counted(own) : device_initiated(own);
        if (layout.lane_width == 1) continue;
        communicate("reduce", op::Start{op::Pattern::kAllReduce, layout_.lane_group(place_),
                                        own.out, own.out, pass.peer_all_reduce});
      }
    }
  }

  Layers layers;

 private:
  Program& program() { return layers.program; }

  void begin_pass(const PassSpec& pass) {
    program().pass_starts.push_back(static_cast<int32_t>(program().ops.size()));
    exchange_ = {pass.exchange, layout_.stage_group(place_),
                 static_cast<int32_t>(ceil_div(pass.max_tokens, layout_.lane_width)),
                 sizes_.experts};
    const Rows arriving =
        pass.exchange == ExchangeForm::kCounted ? Rows::kReceived : Rows::kStageTokens;
    sent_ = routed_rows(Rows::kSent);
    received_ = routed_rows(arriving);
    layers.received = received_.values;
    results_ = activation(arriving, sizes_.hidden, DType::kBF16);
  }

  void gathered(const Layers::Buffers& own) {
    round_trip(own, {exchange_, {own.in}, {received_.values}}, {exchange_, results_, own.out});
  }

  void counted(const Layers::Buffers& own) {
    const BufferId places = activation(Rows::kTokens, sizes_.top_k, DType::kI32);
    const BufferId counts = activation(Rows::kFixed, layout_.stage_width(), DType::kI32);
    const BufferId arrivals = activation(Rows::kFixed, layout_.stage_width(), DType::kI32);
    add("clear", op::Zero{counts});
    add("pack",
        op::Pack{own.in, own.experts, own.weights, places, counts, sent_.values, sent_.experts,
                 sent_.weights, sizes_.experts, layout_.lane_width, place_.index});
    round_trip(own, {exchange_, sent_, received_, counts, arrivals},
               {exchange_, results_, sent_.values});
    add("unpack", op::Unpack{sent_.values, places, own.out});
  }

  void device_initiated(const Layers::Buffers& own) {
    round_trip(
        own,
        {exchange_, {own.in, own.experts, own.weights}, received_, {}, {}, sizes_.fp8_dispatch},
        {exchange_, results_, own.out, own.experts, received_.experts});
  }

  void round_trip(const Layers::Buffers& own, const op::Dispatch& dispatch,
                  const op::Combine& combine) {
    const op::Finish arrival{static_cast<int32_t>(program().ops.size())};
    add("dispatch", dispatch);
    add("shared", op::Norm{own.in, layers.norm, own.out, 1e-6F});
    add("dispatch", arrival);
    add("experts", experts());
    communicate("combine", combine);
  }

  std::string scoped(const char* name) const {
    return fmt::format("layers.{}.moe.{}", layer_, name);
  }
  void add(const char* name, const op::Any& body) { program().add(scoped(name), body); }
  void communicate(const char* name, const op::Any& body) {
    program().communicate(scoped(name), body);
  }

  BufferId activation(Rows rows, int64_t cols, DType dtype) {
    Buffer buffer{"activation", Storage::kActivation, dtype, rows, 1, cols};
    buffer.capacity =
        largest_extents(layout_, layout_.limits.max_step_tokens, sizes_.top_k).rows_of(buffer);
    return program().add(buffer);
  }

  op::RoutedRows routed_rows(Rows rows) {
    return {activation(rows, sizes_.hidden, DType::kBF16),
            activation(rows, sizes_.top_k, DType::kI32),
            activation(rows, sizes_.top_k, DType::kF32)};
  }

  BufferId weight(DType dtype, int64_t rows, int64_t cols) {
    Buffer buffer{"weight", Storage::kWeight, dtype, Rows::kFixed, rows, cols};
    if (dtype == DType::kF8E4M3) {
      buffer.scales = weight(DType::kF32, rows / kScaleBlock, cols / kScaleBlock);
      buffer.format = kBlockFp8;
      buffer.format.input_scale_format = sizes_.fp8_dispatch.value_or(ScaleFormat::kFloat32);
    }
    return program().add(buffer);
  }

  Range held() const {
    return split(sizes_.experts, layout_.stage_width(), layers.program.rank.value);
  }

  op::MlpWeights expert_weights() {
    return {weight(*sizes_.weights, held().size() * 2 * kExpertWidth, sizes_.hidden),
            weight(*sizes_.weights, held().size() * sizes_.hidden, kExpertWidth)};
  }

  op::Any experts() const {
    if (!sizes_.weights) return op::Norm{received_.values, layers.norm, results_, 1e-6F};
    return op::Experts{.in = received_.values,
                       .experts = received_.experts,
                       .weights = received_.weights,
                       .routed = expert_weights_[layer_],
                       .out = results_,
                       .first_expert = static_cast<int32_t>(held().begin),
                       .count = static_cast<int32_t>(held().size())};
  }

  const Layout& layout_;
  Place place_;
  MoeSizes sizes_;
  std::vector<op::MlpWeights> expert_weights_;  // By layer.
  int layer_ = 0;
  // Of the pass at hand.
  op::Exchange exchange_;
  op::RoutedRows sent_;
  op::RoutedRows received_;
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

Layout gpu_layout(int lanes, int lane_width, int32_t tokens, ExchangeForm exchange,
                  bool peer_memory) {
  const bool exchanges = peer_memory && exchange == ExchangeForm::kCounted;
  return {.device = Device::kCuda,
          .activation_dtype = DType::kBF16,
          .lanes = lanes,
          .lane_width = lane_width,
          .expert_sets = lanes * lane_width,
          .exchange = exchange,
          .peer_paths = {peer_memory && lane_width > 1 ? tokens : 0, exchanges ? tokens : 0},
          .stage_layers = {{0, 1}},
          .limits = {.page_size = 64,
                     .context_length = 64,
                     .max_running = 1,
                     .max_step_tokens = tokens,
                     .max_samples = 1}};
}

Layers exchange_layers(const Layout& layout, RankId rank, const MoeSizes& sizes) {
  return LayerBuilder(layout, rank, sizes, /*exchanges=*/true).layers;
}

Layers sum_layers(const Layout& layout, RankId rank, int layers, int64_t hidden) {
  return LayerBuilder(layout, rank, {.layers = layers, .hidden = hidden}, /*exchanges=*/false)
      .layers;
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
                        .counters = &page.counters,
                        .point_to_point = point_to_point_patterns(program)};
  transport = options.nccl ? make_nccl_transport(layout_, link) : std::make_unique<NoTransport>();
  transport->connect(ranks.swap_addresses(rank.value, transport->address()));
  link.deadline = options.deadline;
  link.shares_gpu = !options.as_if_alone;
  peers = make_cuda_peer_links(layout_, program, link, page.progress);
  const std::string obstacle =
      peers->map_inboxes(ranks.swap_addresses(rank.value, peers->address()));
  if (!obstacle.empty()) fail(ErrorKind::kSystem, "{}", obstacle);

  executor_.emplace(layout_, program, *backend, transport.get(), peers.get(), page, *injector_);
  ranks.meet();
}

StepShape GpuRank::graph_shape(int32_t tokens) const {
  return {.graph_bucket = tokens, .lanes = std::vector(layout_.lanes, LaneRows{tokens})};
}

void GpuRank::capture(int32_t pass, int32_t tokens) {
  StepShape shape = graph_shape(tokens);
  shape.pass = captured_pass_ = pass;
  Batch batch{.step = ++steps_, .extents = extents_of(layout_, program_.rank, shape)};
  executor_->capture(shape, batch);
  while (!poll()) continue;
}

void GpuRank::launch(int32_t pass, StepShape shape) {
  shape.step = ++steps_;
  shape.pass = pass;
  if (pass != captured_pass_) shape.graph_bucket = 0;
  Batch batch{.step = shape.step, .extents = extents_of(layout_, program_.rank, shape)};
  executor_->launch(shape, batch);
}

bool GpuRank::poll() {
  const bool ended = backend->collect(Milliseconds(20)).has_value();
  transport->check();
  if (peers) peers->show_waits();
  return ended;
}

void GpuRank::run(int32_t pass, const StepShape& shape) {
  launch(pass, shape);
  while (!poll()) continue;
}

std::vector<uint16_t> GpuRank::read(BufferId buffer, int64_t rows) const {
  std::vector<uint16_t> values(rows * program_[buffer].cols);
  if (rows > 0) backend->read({buffer, 0, rows, program_[buffer].cols}, values.data());
  return values;
}

}  // namespace lockstep::test
