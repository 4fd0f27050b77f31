set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# Parsing the standard library is most of what a file costs, so a target's files are compiled as one.
# Their private names must therefore differ. Turn it off to recompile less after a small change.
option(CMAKE_UNITY_BUILD "Compile the C++ files of each target together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# Messages name a file from the repository's root, and so checkouts can share a compiler cache.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)

# Designated initialisers leave members at their defaults on purpose.
set(warnings -Wall -Wextra -Wshadow=local -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 reports overlap inside std::string's own operators (GCC bug 105651).
  list(APPEND warnings -Wno-restrict)
  # In a unity build it takes every source for a header.
  list(APPEND warnings -Wno-subobject-linkage)
else()
  list(REMOVE_ITEM warnings -Wshadow=local)
endif()
if(LOCKSTEP_WERROR)
  list(APPEND warnings -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

find_program(CCACHE ccache)
if(CCACHE)
  # Relative paths let checkouts in different folders share one cache.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

find_program(MOLD mold)
if(MOLD AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12.1)
  add_link_options(-fuse-ld=mold)
endif()
