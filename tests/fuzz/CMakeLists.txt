# Each NAME_fuzz.cc is a libFuzzer target, which main.cc lists; run.py runs them.
option(LOCKSTEP_FUZZ "Compile in the coverage counters that guide libFuzzer; it takes Clang" OFF)
set(fuzzed api base control model net plan router text)
list(TRANSFORM fuzzed PREPEND lockstep_)

# Every build has the program, outside `all`, so that clang-tidy sees it.
file(GLOB sources CONFIGURE_DEPENDS *_fuzz.cc)
add_executable(fuzzers EXCLUDE_FROM_ALL main.cc ${sources})
target_link_libraries(fuzzers PRIVATE ${fuzzed} lockstep_test_support)
target_link_options(fuzzers PRIVATE -fsanitize=fuzzer)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_custom_command(TARGET fuzzers POST_BUILD WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                     COMMAND ${CMAKE_COMMAND} -E create_symlink fuzzers ${name})
endforeach()

if(LOCKSTEP_FUZZ)
  set_property(TARGET ${fuzzed} fuzzers APPEND PROPERTY COMPILE_OPTIONS
               -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
endif()
