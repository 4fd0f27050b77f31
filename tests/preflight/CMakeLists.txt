lockstep_test(preflight SOURCES checks_test.cc links_test.cc USES lockstep_commands)

# The fake drivers need only CUDA's header, so a build for the CPU has them too.
get_filename_component(nvcc_folder "${NVCC}" DIRECTORY)
find_path(CUDA_HEADER_DIR cuda.h HINTS ${nvcc_folder}/.. ENV CUDA_HOME /usr/local/cuda
          PATH_SUFFIXES include)
if(CUDA_HEADER_DIR)
  # Once under each library's name: dlopen takes a loaded library before it searches.
  set(folder fake_drivers)  # Beside the test program.
  add_library(fake_drivers OBJECT fake_drivers.cc)
  target_include_directories(fake_drivers SYSTEM PRIVATE ${CUDA_HEADER_DIR})
  set_target_properties(fake_drivers PROPERTIES POSITION_INDEPENDENT_CODE ON)
  foreach(name cuda nvidia-ml ibverbs)
    add_library(fake_${name} SHARED $<TARGET_OBJECTS:fake_drivers>)
    set_target_properties(fake_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION 1
                                                  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
    add_dependencies(preflight_test fake_${name})
  endforeach()
  target_compile_definitions(preflight_test PRIVATE FAKE_DRIVERS="${folder}")
else()
  target_compile_definitions(preflight_test PRIVATE FAKE_DRIVERS="")
endif()
