# Each NAME_fuzz.cc is a libFuzzer target; run.py runs them.
option(LOCKSTEP_FUZZ "Compile in the coverage counters that guide libFuzzer; it takes Clang" OFF)
set(fuzzed api base control model net plan router text)
list(TRANSFORM fuzzed PREPEND lockstep_)

# Every build has the targets, outside `all`, so that clang-tidy sees them.
add_custom_target(fuzzers)
file(GLOB sources CONFIGURE_DEPENDS *_fuzz.cc)
foreach(source IN LISTS sources)
  get_filename_component(target ${source} NAME_WE)
  add_executable(${target} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${target} PRIVATE ${fuzzed} lockstep_test_support)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${target})
  list(APPEND harnesses ${target})
endforeach()

if(LOCKSTEP_FUZZ)
  set_property(TARGET ${fuzzed} ${harnesses} APPEND PROPERTY COMPILE_OPTIONS
               -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
endif()
