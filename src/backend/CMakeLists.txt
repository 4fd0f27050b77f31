add_subdirectory(cpu)
if(LOCKSTEP_WITH_CUDA)
  add_subdirectory(cuda)
else()
  add_subdirectory(no_cuda)
endif()
add_subdirectory(tier)

add_library(lockstep_backend INTERFACE)
target_link_libraries(lockstep_backend
  INTERFACE lockstep_host_tier lockstep_backend_cpu lockstep_backend_cuda lockstep_program)
