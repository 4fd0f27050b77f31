lockstep_library(commands
  SOURCES launch.cc membership.cc replacement.cc route.cc serve.cc version.cc
  USES lockstep_router
  PRIVATE lockstep_backend lockstep_preflight)

# What --version says. The commit is looked up now, for tools that do not build, and in every build.
set(commit_file ${CMAKE_CURRENT_BINARY_DIR}/commit/commit.inc)
set(note_commit ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${commit_file}
                -P ${PROJECT_SOURCE_DIR}/cmake/commit.cmake)
execute_process(COMMAND ${note_commit})
add_custom_target(lockstep_commit COMMAND ${note_commit} BYPRODUCTS ${commit_file} VERBATIM)
add_dependencies(lockstep_commands lockstep_commit)

set(built_with "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(LOCKSTEP_WITH_CUDA)
  string(APPEND built_with ", CUDA ${CUDAToolkit_VERSION}")
endif()
string(APPEND built_with ", UCX ${UCX_VERSION}, Highway ${HWY_VERSION}, PCRE2 ${PCRE2_VERSION}"
                         ", utf8proc ${UTF8PROC_VERSION}, curl ${CURL_VERSION_STRING}"
                         ", yaml-cpp ${YAML_VERSION}")
set_source_files_properties(version.cc TARGET_DIRECTORY lockstep_commands PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/commit
  COMPILE_DEFINITIONS "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\";LOCKSTEP_BUILT_WITH=\"${built_with}\"")
