# Reading flags needs no backend or server, so it is a library of its own.
lockstep_library(options
  SOURCES batch_file.cc completion.cc config_file.cc help.cc invocation.cc option.cc
          option_index.cc peer_choice.cc resolve.cc
          options/commands.cc options/common.cc options/route.cc options/sglang.cc
          options/trtllm.cc options/variables.cc options/vllm.cc
  USES lockstep_cluster
  PRIVATE PkgConfig::YAML)

add_executable(lockstep
  generate.cc launch.cc main.cc membership.cc route.cc serve.cc status.cc version.cc
  fleet/child_cell.cc fleet/fleet.cc fleet/placement.cc fleet/slurm.cc
  plan/assessment.cc plan/plan.cc)
target_link_libraries(lockstep PRIVATE lockstep_options lockstep_preflight lockstep_router lockstep_worker)
add_subdirectory(bench)
add_subdirectory(doctor)

# What --version says. The commit is looked up now, for tools that do not build, and in every build.
set(commit_file ${CMAKE_CURRENT_BINARY_DIR}/commit/commit.inc)
set(note_commit ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${commit_file}
                -P ${PROJECT_SOURCE_DIR}/cmake/commit.cmake)
execute_process(COMMAND ${note_commit})
add_custom_target(lockstep_commit COMMAND ${note_commit} BYPRODUCTS ${commit_file} VERBATIM)
add_dependencies(lockstep lockstep_commit)

set(built_with "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
if(LOCKSTEP_WITH_CUDA)
  string(APPEND built_with ", CUDA ${CUDAToolkit_VERSION}")
endif()
string(APPEND built_with ", UCX ${UCX_VERSION}, Highway ${HWY_VERSION}, PCRE2 ${PCRE2_VERSION}"
                         ", utf8proc ${UTF8PROC_VERSION}, curl ${CURL_VERSION_STRING}"
                         ", yaml-cpp ${YAML_VERSION}, xgrammar ${xgrammar_version}")
set_source_files_properties(version.cc PROPERTIES
  INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/commit
  COMPILE_DEFINITIONS "LOCKSTEP_VERSION=\"${PROJECT_VERSION}\";LOCKSTEP_BUILT_WITH=\"${built_with}\"")
