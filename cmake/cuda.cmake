# Resolves LOCKSTEP_CUDA to the boolean LOCKSTEP_WITH_CUDA and sets up the compiler.
find_program(NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ENV CUDA_HOME /usr/local/cuda
          PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ENV NCCL_HOME ENV CUDA_HOME /usr/local/cuda
             PATH_SUFFIXES lib lib64)

set(missing "")
if(NOT NVCC)
  set(missing "nvcc was not found; set CUDA_HOME")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(missing "NCCL was not found; install libnccl-dev or set NCCL_HOME")
endif()

if(NOT LOCKSTEP_CUDA STREQUAL "AUTO")
  set(LOCKSTEP_WITH_CUDA ${LOCKSTEP_CUDA})
  if(LOCKSTEP_WITH_CUDA AND missing)
    message(FATAL_ERROR "LOCKSTEP_CUDA is on, but ${missing}")
  endif()
elseif(NOT EXISTS /dev/nvidiactl)
  set(LOCKSTEP_WITH_CUDA OFF)
  message(STATUS "No GPU here: building for the CPU only (-DLOCKSTEP_CUDA=ON overrides this)")
elseif(missing)
  set(LOCKSTEP_WITH_CUDA OFF)
  message(WARNING "This machine has a GPU, but ${missing}. Building for the CPU only.")
else()
  set(LOCKSTEP_WITH_CUDA ON)
endif()

if(LOCKSTEP_WITH_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${NVCC})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 90a-real)
  endif()
  # CMake before 3.25.2 cannot name C++20 for nvcc, and 3.25 rejects the "a" in 90a when it
  # probes the compiler, so both go in as plain flags.
  set(cuda_flags -std=c++20 --expt-relaxed-constexpr
                 -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
  foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
    string(REPLACE "-real" "" architecture ${architecture})
    list(APPEND cuda_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  if(LOCKSTEP_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings)
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

  add_library(NCCL::nccl UNKNOWN IMPORTED)
  set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY}
                                              INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
endif()
