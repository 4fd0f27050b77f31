# Resolves LOCKSTEP_CUDA to the boolean LOCKSTEP_WITH_CUDA and sets up the compiler.
# LOCKSTEP_GPU_CODE then lists what the kernels are compiled for, as in "sm_90a;compute_80".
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

set(LOCKSTEP_GPU_CODE "")
if(LOCKSTEP_WITH_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${NVCC})
  endif()
  # By default this machine's GPUs from Ampere on, or Hopper if it has none.
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE capabilities ERROR_QUIET TIMEOUT 30)
    string(REPLACE "." "" capabilities "${capabilities}")
    string(REPLACE "\n" ";" CMAKE_CUDA_ARCHITECTURES "${capabilities}")
    list(FILTER CMAKE_CUDA_ARCHITECTURES INCLUDE REGEX "^([89]|1[0-9])[0-9]$")
    list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  # CMake 3.25 rejects the "a" in 90a when it probes the compiler, so it goes in as a plain flag.
  set(cuda_flags --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
  foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
    string(REPLACE "-real" "" architecture ${architecture})
    # With "-virtual" the driver compiles the kernels, for any GPU from that one on.
    set(form sm)
    if(architecture MATCHES "^(.*)-virtual$")
      set(form compute)
      set(architecture ${CMAKE_MATCH_1})
    endif()
    # Hopper's kernels need the instructions that only it has.
    string(REGEX REPLACE "^90$" "90a" architecture ${architecture})
    list(APPEND cuda_flags -gencode=arch=compute_${architecture},code=${form}_${architecture})
    list(APPEND LOCKSTEP_GPU_CODE ${form}_${architecture})
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  if(LOCKSTEP_WERROR)
    list(APPEND cuda_flags -Werror=all-warnings)
  endif()
  enable_language(CUDA)
  # CMake before 3.25.2 does not know how to ask nvcc for C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA_STANDARD 20)
  find_package(CUDAToolkit REQUIRED)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

  add_library(NCCL::nccl UNKNOWN IMPORTED)
  set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY}
                                              INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
endif()
