lockstep_library(cuda_common SOURCES context.cc tensor_map.cc
  USES lockstep_program CUDA::cudart_static)

add_library(lockstep_backend_cuda INTERFACE)
