find_package(GTest REQUIRED)
include(GoogleTest)

add_library(lockstep_test_support INTERFACE)
target_include_directories(lockstep_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(lockstep_test_support INTERFACE lockstep_base GTest::gtest)
add_library(lockstep_test_main STATIC support/main.cc)
target_link_libraries(lockstep_test_main PUBLIC lockstep_test_support)
add_executable(planted_skips support/planted_skips.cc)
target_link_libraries(planted_skips PRIVATE lockstep_test_main)
target_compile_options(planted_skips PRIVATE -O0)

# Tests run from the repository root and name their data by relative paths.
foreach(folder IN LISTS LOCKSTEP_FOLDERS)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(fuzz)
endif()

# Two types of one name link without a word, and then share their implicit members and containers.
# They meet in this one file, which includes every header that is not for CUDA or a single target.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     ${PROJECT_SOURCE_DIR}/src/*.h)
list(FILTER headers EXCLUDE REGEX "/cuda/|-inl\\.h$|/narrow/tile\\.h$|/http_connection\\.h$")
list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" includes ${headers})
file(CONFIGURE OUTPUT all_headers.cc CONTENT "@includes@" @ONLY)
add_library(all_headers OBJECT ${CMAKE_CURRENT_BINARY_DIR}/all_headers.cc)
target_link_libraries(all_headers PRIVATE lockstep_base loaded_headers)
target_compile_options(all_headers PRIVATE -O0)
# A unity file would name the build's folder, so that builds could not share the object.
set_target_properties(all_headers PROPERTIES UNITY_BUILD OFF)
