# The op suite and no more, for scripts/test-aarch64: few of lockstep's libraries are needed.
cmake_minimum_required(VERSION 3.22)
project(lockstep_op_suite LANGUAGES CXX)
get_filename_component(PROJECT_SOURCE_DIR ../../.. ABSOLUTE)

include(${PROJECT_SOURCE_DIR}/cmake/toolchain.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/targets.cmake)
foreach(package IN ITEMS Threads PkgConfig fmt spdlog nlohmann_json)
  find_package(${package} REQUIRED)
endforeach()
pkg_check_modules(HWY REQUIRED IMPORTED_TARGET libhwy)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

foreach(folder IN ITEMS base plan program backend)
  add_subdirectory(${PROJECT_SOURCE_DIR}/src/${folder} src/${folder})
endforeach()
set(LOCKSTEP_FOLDERS backend)
enable_testing()
add_subdirectory(${PROJECT_SOURCE_DIR}/tests tests)
