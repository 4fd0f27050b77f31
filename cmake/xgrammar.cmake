# xgrammar has no system package, and the library in its wheels links with one GCC release only, so
# it is built from the source archive that its makers publish. pip fetches that, from whichever
# index it is set up to use.
set(xgrammar_version 0.2.5.post1)
set(xgrammar_sha256 bcb977d2e6801e51fc4d2b48b83820e6cef7a0a81894928b9df0e12bd801ba64)
set(XGRAMMAR_ARCHIVE "" CACHE FILEPATH "xgrammar-${xgrammar_version}.tar.gz, to build offline")
set(XGRAMMAR_LIBRARY "" CACHE FILEPATH "Another build's libxgrammar.a, to save compiling it again")

set(xgrammar_name xgrammar-${xgrammar_version})
set(xgrammar_folder ${PROJECT_BINARY_DIR}/${xgrammar_name})

function(download_xgrammar)
  set(requirement ${PROJECT_BINARY_DIR}/xgrammar.txt)
  file(WRITE ${requirement} "xgrammar==${xgrammar_version} --hash=sha256:${xgrammar_sha256}\n")
  message(STATUS "Downloading ${xgrammar_name}")
  execute_process(
    COMMAND python3 -m pip download --quiet --disable-pip-version-check --no-deps
            --no-binary xgrammar --requirement ${requirement} --dest ${PROJECT_BINARY_DIR}
    RESULT_VARIABLE status ERROR_VARIABLE errors)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "pip could not download ${xgrammar_name} (${status}):\n${errors}\n"
            "Install python3-pip, or get ${xgrammar_name}.tar.gz from PyPI on another machine and "
            "pass -DXGRAMMAR_ARCHIVE=<its path>.")
  endif()
endfunction()

if(NOT EXISTS ${xgrammar_folder}/include)
  set(archive ${XGRAMMAR_ARCHIVE})
  if(NOT archive)
    download_xgrammar()
    set(archive ${xgrammar_folder}.tar.gz)
  endif()
  file(SHA256 ${archive} sha256)
  if(NOT sha256 STREQUAL xgrammar_sha256)
    message(FATAL_ERROR "${archive} is not ${xgrammar_name}.tar.gz: its SHA-256 is ${sha256}")
  endif()
  set(parts cpp include 3rdparty/dlpack/include 3rdparty/picojson)
  list(TRANSFORM parts PREPEND ${xgrammar_name}/)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${PROJECT_BINARY_DIR} PATTERNS ${parts})
endif()

if(XGRAMMAR_LIBRARY)
  add_library(xgrammar STATIC IMPORTED)
  set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${XGRAMMAR_LIBRARY})
else()
  file(GLOB sources ${xgrammar_folder}/cpp/*.cc ${xgrammar_folder}/cpp/support/*.cc)
  list(FILTER sources EXCLUDE REGEX "/logging\\.cc$")
  add_library(xgrammar STATIC ${sources})
  set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS -w
                                            EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(xgrammar PRIVATE ${xgrammar_folder}/include
                             ${xgrammar_folder}/3rdparty/dlpack/include
                             ${xgrammar_folder}/3rdparty/picojson)
  # src/api/grammar/vocabulary.cc defines its logging functions.
  target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
                                              XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
endif()
target_include_directories(xgrammar SYSTEM INTERFACE ${xgrammar_folder}/include
                           ${xgrammar_folder}/3rdparty/dlpack/include)

# In C++20, Clang rejects a default argument in one header. Our own code gets a copy without it.
set(XGRAMMAR_MENDED_HEADERS ${xgrammar_folder}/mended)
file(READ ${xgrammar_folder}/include/xgrammar/grammar.h header)
string(REPLACE "tokenizer_info = std::nullopt,\n      const std::vector<NamedGrammar>& named_grammars = {}"
               "tokenizer_info,\n      const std::vector<NamedGrammar>& named_grammars" header "${header}")
file(CONFIGURE OUTPUT ${XGRAMMAR_MENDED_HEADERS}/xgrammar/grammar.h CONTENT "@header@" @ONLY)
