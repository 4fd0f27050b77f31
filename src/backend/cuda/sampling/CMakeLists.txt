lockstep_library(cuda_sampling SOURCES host.cc sampling.cu USES lockstep_cuda_common)
