if(LOCKSTEP_WITH_CUDA)
  set(cuda_sources cuda/copy.cu cuda/cuda_copier.cc cuda/cuda_tier.cc)
  set(cuda_libraries CUDA::cudart_static)
else()
  set(cuda_sources no_cuda/cuda_tier.cc)
endif()

lockstep_library(host_tier
  SOURCES host_tier.cc plane_copier.cc ${cuda_sources}
  USES lockstep_program
  PRIVATE lockstep_backend_cpu lockstep_backend_cuda ${cuda_libraries})
