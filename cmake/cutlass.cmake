# Resolves LOCKSTEP_CUTLASS to the boolean LOCKSTEP_WITH_CUTLASS. CUTLASS has the one kernel that uses
# Blackwell's FP4 tensor cores, and scripts/install-cutlass puts its headers where this looks.
set(LOCKSTEP_WITH_CUTLASS OFF)
if(NOT LOCKSTEP_WITH_CUDA OR NOT LOCKSTEP_CUTLASS)
  return()
endif()
if(LOCKSTEP_CUTLASS STREQUAL "AUTO" AND NOT LOCKSTEP_GPU_CODE MATCHES "_10[0-9]")
  return()
endif()

find_path(CUTLASS_INCLUDE_DIR cutlass/detail/sm100_blockscaled_layout.hpp
          HINTS ENV CUTLASS_HOME ${PROJECT_SOURCE_DIR}/build-cutlass/cutlass_library/source
          PATH_SUFFIXES include)
set(missing "CUTLASS was not found; run scripts/install-cutlass, or set CUTLASS_HOME")
if(CUTLASS_INCLUDE_DIR)
  set(LOCKSTEP_WITH_CUTLASS ON)
elseif(LOCKSTEP_CUTLASS STREQUAL "AUTO")
  message(WARNING "${missing}. Building without FP4 products for Blackwell.")
else()
  message(FATAL_ERROR "LOCKSTEP_CUTLASS is on, but ${missing}")
endif()
