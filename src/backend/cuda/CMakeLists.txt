lockstep_library(cuda_common SOURCES context.cc shared_memory.cc tensor_map.cc
  USES lockstep_program CUDA::cudart_static)

add_subdirectory(attention)
add_subdirectory(gemm/blackwell)
add_subdirectory(sampling)
add_subdirectory(sparse)

lockstep_library(backend_cuda
  SOURCES chains.cu cuda_backend.cc device.cc handles.cc launcher.cc op_scratch.cc rowwise.cu step_queue.cc
          illegal_access.cu streams/one_pass.cu streams/two_pass.cu uploader.cc utility.cu
          gemm/blackwell/check.cc gemm/blackwell/native.cu
          gemm/dense.cc gemm/gate.cu gemm/grouped.cc gemm/hopper.cu gemm/fp8/few_rows.cu gemm/fp8/hopper.cu gemm/irregular.cu
          gemm/four_bit/arrange.cu gemm/four_bit/mixing.cu gemm/four_bit/round_input.cu
          gemm/four_bit/row_peaks.cu gemm/four_bit/streaming.cu gemm/four_bit/tall.cu
          gemm/linear.cc gemm/portable.cu gemm/quantise.cu gemm/small/kernel.cu gemm/small/shape.cc
          gemm/streaming.cu gemm/thin.cu
          moe/exchange.cu moe/expert_table.cu moe/experts.cc moe/packets.cu moe/routing.cu
          weight_arena.cc weight_writer.cc
  USES lockstep_program
  PRIVATE lockstep_preflight
          lockstep_cuda_common lockstep_cuda_attention lockstep_cuda_sampling lockstep_cuda_sparse
          lockstep_cuda_fp4_kernel CUDA::cublasLt)
