lockstep_library(generate SOURCES batch_file.cc generate.cc USES lockstep_launch)
