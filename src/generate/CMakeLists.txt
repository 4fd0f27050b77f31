lockstep_library(generate SOURCES batch_file.cc generate.cc resume_marker.cc USES lockstep_launch)
