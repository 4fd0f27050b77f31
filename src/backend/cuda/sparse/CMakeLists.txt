lockstep_library(cuda_sparse SOURCES sparse.cc USES lockstep_cuda_common)
