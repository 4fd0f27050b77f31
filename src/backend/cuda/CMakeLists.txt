lockstep_library(cuda_common SOURCES context.cc tensor_map.cc
  USES lockstep_program CUDA::cudart_static)

add_subdirectory(attention)
add_subdirectory(sampling)

add_library(lockstep_backend_cuda INTERFACE)
