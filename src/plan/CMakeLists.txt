lockstep_library(plan SOURCES layout.cc progress.cc request.cc USES lockstep_base)
