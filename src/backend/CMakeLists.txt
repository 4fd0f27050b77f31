add_subdirectory(cpu)
# Unoptimised, the kernels are too slow to test a model with, under a sanitizer for instance.
target_compile_options(lockstep_backend_cpu PRIVATE $<$<NOT:$<CONFIG:Release>>:-O1>)
if(LOCKSTEP_WITH_CUDA)
  add_subdirectory(cuda)
else()
  add_subdirectory(no_cuda)
endif()
add_subdirectory(tier)

add_library(lockstep_backend INTERFACE)
target_link_libraries(lockstep_backend
  INTERFACE lockstep_tier lockstep_backend_cpu lockstep_backend_cuda lockstep_program)
