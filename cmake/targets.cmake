# lockstep_library(name SOURCES ... [USES public dependencies] [PRIVATE private dependencies])
# Several folders may add to a library of one name.
function(lockstep_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;PRIVATE" ${ARGN})
  if(NOT TARGET lockstep_${name})
    add_library(lockstep_${name} STATIC)
    target_include_directories(lockstep_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  endif()
  target_sources(lockstep_${name} PRIVATE ${ARG_SOURCES})
  target_link_libraries(lockstep_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
endfunction()

# lockstep_test(name SOURCES ... USES ...) builds <name>_test and registers each of its cases.
# Folders with few tests add them to another's program, since each program takes seconds to compile.
function(lockstep_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  if(NOT TARGET ${name}_test)
    add_executable(${name}_test)
    target_link_libraries(${name}_test PRIVATE lockstep_test_main)
    # Optimising test bodies triples their compile time and buys nothing.
    target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
    gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                         WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES TIMEOUT 600)
  endif()
  target_sources(${name}_test PRIVATE ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_USES})
endfunction()
