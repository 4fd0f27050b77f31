# cmake -DSOURCE=FOLDER -DOUTPUT=FILE -P commit.cmake writes the folder's commit as a string literal.
# The file is touched only when that changes, so a commit recompiles just the file that includes it.
cmake_minimum_required(VERSION 3.22)
if(EXISTS ${SOURCE}/.git)
  execute_process(COMMAND git -C ${SOURCE} describe --always --abbrev=12 --dirty --exclude=*
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if("${commit}" STREQUAL "")
  set(commit unknown)
endif()
file(CONFIGURE OUTPUT ${OUTPUT} CONTENT "\"@commit@\"\n" @ONLY)
