#include "backend/cuda/gemm/dense.h"

#include <cublasLt.h>

#include <map>
#include <tuple>

#include "backend/cuda/gemm/blackwell/native.h"
#include "backend/cuda/gemm/small/small.h"
#include "backend/cuda/handles.h"
#include "backend/cuda/utility.h"
#include "base/error.h"
#include "base/range.h"

namespace lockstep::cuda {
namespace {

// cuBLASLt has the first half of the workspace, and the second holds sums that wait for their gate.
constexpr size_t kWorkspaceBytes = Workspace::kBytes / 2;

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(ErrorKind::kSystem, "cuBLASLt failed: {}", cublasLtGetStatusString(status));
}

// With the same bits for a row, whatever the number of rows.
void run_deterministic(const Context& context, const GroupedGemm& gemm) {
  const Product& product = gemm.dense;
  if (context.generation != kHopper && product.n % 8 != 0) {
    return run_grouped(context, gemm, kStreamingTileRows);
  }
  const int64_t large_tiles = ceil_div(gemm.dense_rows, kHopperTileRows) * ceil_div(product.n, 256);
  if (context.generation == kHopper && product.format == Format::kBf16 && !gemm.gated() &&
      (gemm.epilogue == Epilogue::kStoreFloat || 2 * large_tiles < context.multiprocessors)) {
    return run_thin(context, gemm);
  }
  run_grouped(context, gemm, tall_tile_rows(context, product.format));
}

}  // namespace

// That kernel reads the weights once for each tile. Up to a point, it wins by starting early.
bool streams_weights(int rows, int64_t weights) {
  constexpr int64_t kMostStreamedWeights = int64_t{16} << 20;
  const int64_t tiles = ceil_div(rows, kStreamingTileRows);
  return tiles == 1 || tiles * weights <= kMostStreamedWeights;
}

// cuBLASLt is column-major, so it is asked for out^T = weights * in^T.
class DenseGemm::Blas {
 public:
  Blas() {
    cublasLtHandle_t handle = nullptr;
    check_blas(cublasLtCreate(&handle));
    handle_.reset(handle);
    check_blas(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const cublasOperation_t transposed = CUBLAS_OP_T;
    check_blas(cublasLtMatmulDescSetAttribute(&operation_, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                              sizeof(transposed)));
    check_blas(cublasLtMatmulPreferenceInit(&preference_));
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    // Partial sums of a split k stay in float32, and are added in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }

  void run(const Context& context, const Product& product, int rows, cudaDataType_t out_type) {
    const Shape shape{rows, product.n, product.k, out_type};
    auto found = plans_.find(shape);
    if (found == plans_.end()) found = plans_.emplace(shape, make_plan(shape)).first;
    Plan& plan = found->second;
    const float one = 1;
    const float zero = 0;
    check_blas(cublasLtMatmul(handle_.get(), &operation_, &one, product.weights, &plan.weights,
                              product.in, &plan.in, &zero, product.out, &plan.out, product.out,
                              &plan.out, &plan.algorithm, context.workspace.memory, kWorkspaceBytes,
                              context.stream));
  }

 private:
  using Shape = std::tuple<int, int, int, cudaDataType_t>;

  struct Plan {
    cublasLtMatrixLayoutOpaque_t weights;
    cublasLtMatrixLayoutOpaque_t in;
    cublasLtMatrixLayoutOpaque_t out;
    cublasLtMatmulAlgo_t algorithm;
  };

  template <class T>
  void prefer(cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(&preference_, attribute, &value, sizeof(T)));
  }

  Plan make_plan(const Shape& shape) {
    const auto [rows, n, k, out_type] = shape;
    Plan plan{};
    check_blas(cublasLtMatrixLayoutInit(&plan.weights, CUDA_R_16BF, k, n, k));
    check_blas(cublasLtMatrixLayoutInit(&plan.in, CUDA_R_16BF, k, rows, k));
    check_blas(cublasLtMatrixLayoutInit(&plan.out, out_type, n, rows, n));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle_.get(), &operation_, &plan.weights, &plan.in,
                                              &plan.out, &plan.out, &preference_, 1, &best,
                                              &found));
    if (found == 0) {
      fail(ErrorKind::kSystem, "cuBLASLt cannot multiply {} rows by {} x {} weights", rows, n, k);
    }
    plan.algorithm = best.algo;
    return plan;
  }

  Handle<cublasLtHandle_t, cublasLtDestroy> handle_;
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatmulPreferenceOpaque_t preference_{};
  std::map<Shape, Plan> plans_;
};

DenseGemm::DenseGemm() : blas_(std::make_unique<Blas>()) {}
DenseGemm::~DenseGemm() = default;

void DenseGemm::run(const Context& context, const Product& product, int rows, Epilogue epilogue) {
  const GroupedGemm gemm{.epilogue = epilogue, .dense = product, .dense_rows = rows};
  if (context.program.deterministic) return run_deterministic(context, gemm);
  if (takes_native_fp4(context, product, rows, epilogue)) return run_native_fp4(context, gemm);
  if (small::suits(context, {&gemm, 1})) {
    small::run(context, {&gemm, 1});
  } else if (streams_weights(rows, int64_t{product.n} * product.k * (gemm.gated() ? 2 : 1))) {
    run_grouped(context, gemm, kStreamingTileRows);
  } else if (gemm.gated() && product.format == Format::kBf16 &&
             sizeof(float) * rows * 2 * product.n <= kWorkspaceBytes / 2) {
    // So few tiles would leave most of the GPU idle in our own kernel, which cannot share k.
    Product both = product;
    both.n *= 2;
    both.out = context.workspace.memory + kWorkspaceBytes;
    stamp_op(context);
    blas_->run(context, both, rows, CUDA_R_32F);
    run_gate(context, gemm, static_cast<const float*>(both.out));
  } else if (gemm.gated() || product.format != Format::kBf16) {
    run_grouped(context, gemm, tall_tile_rows(context, product.format));
  } else if (context.generation == kHopper && rows <= 64 &&
             product.n >= 64 * context.multiprocessors) {
    run_thin(context, gemm);  // It reads a vocabulary's weights faster than cuBLASLt does.
  } else {
    stamp_op(context);
    blas_->run(context, product, rows,
               epilogue == Epilogue::kStoreFloat ? CUDA_R_32F : CUDA_R_16BF);
  }
}

}  // namespace lockstep::cuda
