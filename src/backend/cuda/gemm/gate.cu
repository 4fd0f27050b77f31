#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/launch.cuh"

// silu(gate) * up, for sums that cuBLASLt has written. A thread takes one value.
namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void gate_rows(const __grid_constant__ WorkList list,
                                                      const float* sums, Stamp stamp) {
  enter_op(stamp);
  const int n = list.gemm.dense.n;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= n) return;
  const float* row = sums + int64_t{blockIdx.x} * 2 * n;
  list.store({}, blockIdx.x, col, list.gate({}, row[col], row[n + col]));
}

}  // namespace

void run_gate(const Context& context, const GroupedGemm& gemm, const float* sums) {
  launch(context, gate_rows,
         {dim3(gemm.dense_rows, ceil_div(gemm.dense.n, kThreads)), dim3(kThreads)},
         WorkList(gemm, kStreamingTileRows, kThreads), sums, context.stamp);
}

}  // namespace lockstep::cuda
