if(LOCKSTEP_WITH_CUDA)
  set(cuda_sources cuda/copy.cu cuda/cuda_copier.cc cuda/cuda_mover.cc)
  set(cuda_libraries CUDA::cudart_static)
else()
  set(cuda_sources no_cuda/cuda_mover.cc)
endif()

lockstep_library(tier
  SOURCES page_mover.cc plane_copier.cc ${cuda_sources}
  USES lockstep_program
  PRIVATE lockstep_backend_cpu lockstep_backend_cuda ${cuda_libraries})
