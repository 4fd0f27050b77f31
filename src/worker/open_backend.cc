#include "worker/open_backend.h"

#include <sched.h>

#include <algorithm>

namespace lockstep {
namespace {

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

}  // namespace

std::unique_ptr<Backend> open_backend(const RankSetup& setup, const Program& program,
                                      Progress& progress) {
  const Layout& layout = setup.cell.layout;
  const Range local = layout.ranks_of_node(layout.node_of(setup.rank));
  const auto local_ranks = static_cast<int32_t>(local.size());
  const NodeSpec& node = setup.node;
  const BackendOptions options{
      .local_rank = node.first_gpu + setup.rank.value - static_cast<int32_t>(local.begin),
      .local_ranks = local_ranks,
      .threads = node.threads > 0 ? node.threads : std::max(1, usable_cores() / local_ranks),
      .progress = &progress};
  std::unique_ptr<Backend> backend =
      layout.device == Device::kCuda ? make_cuda_backend(options) : make_cpu_backend(options);
  check_weights_fit(program, backend->info());
  return backend;
}

}  // namespace lockstep
