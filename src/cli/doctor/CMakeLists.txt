target_sources(lockstep PRIVATE doctor.cc)
