lockstep_test(comm SOURCES ucx_test.cc USES lockstep_comm)
