#pragma once

#include <memory>

#include "backend/cuda/context.h"
#include "backend/cuda/gemm/grouped.h"

namespace lockstep::cuda {

// Whether DenseGemm takes the streaming kernel for so many weights, unless it is deterministic or
// small::suits() the product.
bool streams_weights(int rows, int64_t weights);

// Dense matrix products, each on the kernel that is fastest for its number of rows.
class DenseGemm {
 public:
  DenseGemm();
  ~DenseGemm();

  void run(const Context& context, const Product& product, int rows, Epilogue epilogue);

 private:
  class Blas;
  std::unique_ptr<Blas> blas_;
};

}  // namespace lockstep::cuda
