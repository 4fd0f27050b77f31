#include <cute/tensor.hpp>

// These need CuTe before them.
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "backend/cuda/context.h"
#include "backend/cuda/gemm/blackwell/kernel.h"
#include "backend/cuda/scratch.h"

// CUTLASS's grouped product of NVFP4 by NVFP4, for compute capabilities 10.x. No other file is
// compiled for those alone, or includes CUTLASS.
//
// It is persistent, with a block on each multiprocessor and tiles of 128 x 256 x 256. One warp
// drives the copy engine, one issues tcgen05.mma, and four scale and store the sums. The groups'
// sizes are known only on the device.
namespace lockstep::cuda {
namespace {

using Code = cutlass::float_e2m1_t;
using Scale = cutlass::float_ue4m3_t;
using Out = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;
using TileShape = cute::Shape<cute::_128, cute::_256, cute::_256>;
using ClusterShape = cute::Shape<cute::_1, cute::_1, cute::_1>;
using Sizes = cute::Shape<int, int, int>;
using BatchSizes = cute::Shape<int, int, int, int>;  // The scales' layouts count batches too.

// In elements: 16 bytes of each.
constexpr int kCodeAlignment = 32;
constexpr int kOutAlignment = 8;

// Nothing is added to the product, so the matrix C is void.
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, TileShape, ClusterShape,
    cute::Shape<cute::_128, cute::_64>, float, float, void, RowMajor*, kOutAlignment, Out,
    RowMajor*, kOutAlignment, cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm100, cutlass::arch::OpClassBlockScaledTensorOp, cutlass::nv_float4_t<Code>,
    RowMajor*, kCodeAlignment, cutlass::nv_float4_t<Code>, cutlass::layout::ColumnMajor*,
    kCodeAlignment, float, TileShape, ClusterShape,
    cutlass::gemm::collective::StageCountAutoCarveout<int{sizeof(Epilogue::SharedStorage)}>,
    cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Sizes>,
                                                    Mainloop, Epilogue>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
using ScaleTiles = Mainloop::Sm1xxBlkScaledConfig;

constexpr bool tiles_scales_as_cutlass_does() {
  constexpr int kRows = 300;
  constexpr int kScales = 12;
  constexpr BatchSizes kSizes{kRows, kRows, 16 * kScales, 1};
  for (int row = 0; row < kRows; row += 7) {
    const int scale = row % kScales;
    const int64_t place = tiled_place(row, scale, kScales);
    if (ScaleTiles::tile_atom_to_shape_SFA(kSizes)(row, 16 * scale, 0) != place) return false;
    if (ScaleTiles::tile_atom_to_shape_SFB(kSizes)(row, 16 * scale, 0) != place) return false;
  }
  return true;
}
static_assert(tiles_scales_as_cutlass_does());
static_assert(Mainloop::DispatchPolicy::Stages >= 3, "too few stages to hide the copies");

// CUTLASS takes each part of the groups as an array of its own.
struct GroupArrays {
  Sizes* sizes;
  const Code** in;
  const Code** weights;
  const Scale** in_scales;
  const Scale** weight_scales;
  Out** out;
  const float** factors;
  Kernel::InternalStrideA* in_strides;
  Kernel::InternalStrideB* weight_strides;
  Kernel::InternalStrideD* out_strides;
  Mainloop::InternalLayoutSFA* in_scale_layouts;
  Mainloop::InternalLayoutSFB* weight_scale_layouts;

  GroupArrays(ScratchLayout& layout, int count) {
    const auto take = [&]<class... T>(T*&... arrays) { ((arrays = layout.take<T>(count)), ...); };
    take(sizes, in, weights, in_scales, weight_scales, out, factors, in_strides, weight_strides,
         out_strides, in_scale_layouts, weight_scale_layouts);
  }
};

__global__ void spread_groups(const Fp4Group* groups, int count, GroupArrays arrays) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const Fp4Group group = groups[i];
  const BatchSizes sizes{group.rows, group.n, group.k, 1};
  arrays.sizes[i] = {group.rows, group.n, group.k};
  arrays.in[i] = reinterpret_cast<const Code*>(group.in.codes);
  arrays.weights[i] = reinterpret_cast<const Code*>(group.weights.codes);
  arrays.in_scales[i] = reinterpret_cast<const Scale*>(group.in.scales);
  arrays.weight_scales[i] = reinterpret_cast<const Scale*>(group.weights.scales);
  arrays.out[i] = reinterpret_cast<Out*>(group.out);
  arrays.factors[i] = &groups[i].factor;
  // Strides count elements. The other two of each are constants.
  arrays.in_strides[i] = {int64_t{group.k}, {}, {}};
  arrays.weight_strides[i] = {int64_t{group.k}, {}, {}};
  arrays.out_strides[i] = {int64_t{group.out_stride}, {}, {}};
  arrays.in_scale_layouts[i] = ScaleTiles::tile_atom_to_shape_SFA(sizes);
  arrays.weight_scale_layouts[i] = ScaleTiles::tile_atom_to_shape_SFB(sizes);
}

const char* obstacle() {
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, spread_groups) == cudaSuccess) return nullptr;
  cudaGetLastError();
  return "lockstep has its FP4 kernel only for compute capabilities 10.x";
}

void check_status(cutlass::Status status, const char* action) {
  if (status == cutlass::Status::kSuccess) return;
  check(cudaGetLastError(), action);
  check(cudaErrorInvalidValue, action);
}

void multiply(const Fp4Launch& launch) {
  constexpr int kThreads = 128;
  ScratchLayout layout(launch.workspace.data());
  const GroupArrays arrays(layout, launch.count);
  Gemm::Arguments arguments{
      .mode = cutlass::gemm::GemmUniversalMode::kGrouped,
      .problem_shape = {launch.count, arrays.sizes, nullptr},
      .mainloop = {arrays.in, arrays.in_strides, arrays.weights, arrays.weight_strides,
                   arrays.in_scales, arrays.in_scale_layouts, arrays.weight_scales,
                   arrays.weight_scale_layouts},
      .epilogue = {{}, nullptr, nullptr, arrays.out, arrays.out_strides}};
  arguments.epilogue.thread.alpha_ptr_array = arrays.factors;
  arguments.epilogue.thread.dAlpha = {{}, {}, 1};
  arguments.hw_info.sm_count = launch.multiprocessors;
  check(cudaGetDevice(&arguments.hw_info.device_id), "cannot open the GPU");
  std::byte* tensor_maps = layout.take<std::byte>(Gemm::get_workspace_size(arguments));
  if (layout.bytes() > std::ssize(launch.workspace)) {
    check(cudaErrorMemoryAllocation, "the workspace is too small for CUTLASS's FP4 product");
  }

  spread_groups<<<ceil_div(launch.count, kThreads), kThreads, 0, launch.stream>>>(
      launch.groups, launch.count, arrays);
  check(cudaGetLastError(), "cannot launch a kernel");
  Gemm gemm;
  check_status(Gemm::can_implement(arguments), "CUTLASS refuses the FP4 product");
  check_status(gemm.initialize(arguments, tensor_maps, launch.stream),
               "cannot prepare CUTLASS's FP4 product");
  check_status(gemm.run(launch.stream), "cannot launch CUTLASS's FP4 product");
}

}  // namespace

const Fp4Kernel& library_fp4_kernel() {
  static constexpr Fp4Kernel kKernel{obstacle, multiply};
  return kKernel;
}

}  // namespace lockstep::cuda
