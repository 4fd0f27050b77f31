lockstep_library(backend_cpu
  SOURCES attention.cc context.cc cpu_backend.cc exchange.cc experts.cc indexer.cc kernels.cc
          linear.cc machine.cc packed_matrix.cc paged_attention.cc pages.cc planes.cc route.cc
          row_ops.cc sample.cc thread_pool.cc
  USES lockstep_program
  PRIVATE PkgConfig::HWY)
# Plain loops over a row are left to the compiler, which at -O2 would not vectorise them.
target_compile_options(lockstep_backend_cpu PRIVATE -ftree-vectorize)
