cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES CXX)

option(LOCKSTEP_TESTS "Build the tests" ON)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(LOCKSTEP_CUDA AUTO CACHE STRING "ON, OFF, or AUTO: on where nvcc and a GPU are both present")
set(LOCKSTEP_CUTLASS AUTO CACHE STRING "ON, OFF, or AUTO: on in a build for Blackwell that finds it")

include(cmake/toolchain.cmake)
include(cmake/cuda.cmake)
include(cmake/cutlass.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
include(cmake/embed.cmake)
include(cmake/precompile.cmake)

# A folder includes and links only those before it; scripts/check_includes.py holds them to that.
set(LOCKSTEP_FOLDERS base net plan preflight program model control sched backend comm worker cluster
                     text api router config launch generate bench loadgen doctor fleet planner cli)
foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  add_subdirectory(src/${folder})
endforeach()
include(cmake/packaging.cmake)

if(LOCKSTEP_WITH_CUDA)
  add_subdirectory(bench)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
