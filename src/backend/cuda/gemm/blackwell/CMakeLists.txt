if(LOCKSTEP_WITH_CUTLASS)
  lockstep_library(cuda_fp4_kernel SOURCES cutlass.cu PRIVATE lockstep_cuda_common)
  target_include_directories(lockstep_cuda_fp4_kernel SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # Whatever the other kernels are compiled for, this one runs on the family of 10.0 alone.
  get_target_property(options lockstep_cuda_fp4_kernel COMPILE_OPTIONS)
  string(REGEX REPLACE "-gencode=[a-z0-9_=,]+" "-gencode=arch=compute_100f,code=sm_100f" options "${options}")
  set_target_properties(lockstep_cuda_fp4_kernel PROPERTIES COMPILE_OPTIONS "${options}")
  # Unoptimised, its templates take three times as long to compile, and then outgrow the stack.
  string(REGEX REPLACE "--Ofast-compile=[a-z]+" "-O3" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
else()
  lockstep_library(cuda_fp4_kernel SOURCES no_cutlass.cc PRIVATE lockstep_cuda_common)
endif()
