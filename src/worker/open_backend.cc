#include "worker/open_backend.h"

#include "backend/cpu/cores.h"
#include "model/model.h"

namespace lockstep {
namespace {

// Returns how many threads to use.
int take_cores(const NodeSpec& node, int local_ranks, int index) {
  const cpu::CoreShare share = cpu::share_cores(cpu::allowed_processors(), local_ranks, index);
  // More threads than its nodes have processors can only be meant to spread over the machine.
  if (node.threads <= std::ssize(share.processors)) cpu::move_to(share);
  return node.threads > 0 ? node.threads : share.threads;
}

std::string remedy(const RankSetup& setup, int64_t room) {
  Layout layout = setup.cell.layout;
  if (layout.device == Device::kCuda) {
    return "spread it over more GPUs or nodes with --tp and --nnodes";
  }
  const Model model(setup.cell.model);
  for (const auto& [quantization, name] :
       {std::pair(Quantization::kInt8, "int8"), std::pair(Quantization::kInt4, "int4")}) {
    layout.quantization = quantization;
    const int64_t weights = model.build(layout, setup.rank).program.bytes_in(Storage::kWeight);
    // A setting worth naming also leaves room for a KV cache.
    if (weights <= room / 8 * 7) {
      return fmt::format("use --quantization {}, with which they take {}", name,
                         format_bytes(weights));
    }
  }
  return "spread it over more nodes with --tp and --nnodes, and see --quantization";
}

void check_weights_fit(const RankSetup& setup, const Program& program, const DeviceInfo& device) {
  // A GPU refuses what it cannot hold. The CPU's memory runs out only once loading is under way.
  const int64_t bytes =
      setup.cell.layout.device == Device::kCuda ? device.total_bytes : device.free_bytes;
  const int64_t weights = program.bytes_in(Storage::kWeight);
  if (weights * device.sharers <= bytes) return;
  fail_input(
      "the model does not fit: this rank's weights take {}, and {} has {} for {} rank(s); {}",
      format_bytes(weights), device.name, format_bytes(bytes), device.sharers,
      remedy(setup, bytes / device.sharers));
}

}  // namespace

std::unique_ptr<Backend> open_backend(const RankSetup& setup, const Program& program,
                                      Progress& progress,
                                      std::function<WeightMemory(int64_t)> weight_memory) {
  const Layout& layout = setup.cell.layout;
  const Range local = layout.ranks_of_node(layout.node_of(setup.rank));
  const auto local_ranks = static_cast<int32_t>(local.size());
  const NodeSpec& node = setup.node;
  const int32_t index = setup.rank.value - static_cast<int32_t>(local.begin);
  const bool cuda = layout.device == Device::kCuda;
  const BackendOptions options{.first_gpu = node.first_gpu,
                               .local_rank = index,
                               .local_ranks = local_ranks,
                               .share_gpus = setup.cell.share_gpus,
                               .threads = cuda ? 1 : take_cores(node, local_ranks, index),
                               .progress = &progress,
                               .bf16_products = !setup.cell.float32,
                               .weight_memory = std::move(weight_memory)};
  std::unique_ptr<Backend> backend = cuda ? make_cuda_backend(options) : make_cpu_backend(options);
  // Kept weights have fitted, and would be counted twice.
  if (!setup.node_holds_weights) check_weights_fit(setup, program, backend->info());
  return backend;
}

}  // namespace lockstep
