lockstep_library(backend_cuda SOURCES cuda_backend.cc USES lockstep_program)
