lockstep_library(commands SOURCES batch_file.cc generate.cc resume_marker.cc)
