target_sources(lockstep PRIVATE bench.cc load.cc report.cc runner.cc)
