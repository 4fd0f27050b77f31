find_package(GTest REQUIRED)
include(GoogleTest)

add_library(lockstep_test_support INTERFACE)
target_include_directories(lockstep_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(lockstep_test_support INTERFACE lockstep_base GTest::gtest)

# Tests run from the repository root and name their data by relative paths.
foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
add_subdirectory(fuzz)
