lockstep_library(bench SOURCES bench.cc report.cc runner.cc USES lockstep_launch)
