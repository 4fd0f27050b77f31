if(LOCKSTEP_WITH_CUDA)
  set(nccl_folder nccl)
  set(nccl_libraries NCCL::nccl CUDA::cudart_static)
else()
  set(nccl_folder no_nccl)
endif()

lockstep_library(comm
  SOURCES common.cc interface.cc ucx/context.cc ucx/courier.cc ucx/messenger.cc ucx/schedule.cc
          ucx/ucx_transport.cc ${nccl_folder}/nccl_transport.cc
  USES lockstep_program
  PRIVATE PkgConfig::UCX Threads::Threads ${nccl_libraries})

# At -O2, GCC does not vectorise the loop that sums.
set_source_files_properties(ucx/schedule.cc PROPERTIES COMPILE_OPTIONS -O3)
