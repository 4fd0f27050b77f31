lockstep_library(backend_cpu SOURCES cpu_backend.cc USES lockstep_program)
