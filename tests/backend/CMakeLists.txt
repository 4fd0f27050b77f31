# The reference does billions of multiplications, so unlike the cases it is always optimised.
add_library(lockstep_op_bench STATIC
  bench.cc compare.cc reference.cc reference_compression.cc reference_sampling.cc reference_streams.cc
  work.cc)
target_link_libraries(lockstep_op_bench
  PUBLIC lockstep_backend lockstep_test_support PkgConfig::HWY)
target_compile_options(lockstep_op_bench PRIVATE -O2)
set_source_files_properties(reference.cc reference_compression.cc
  PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

lockstep_test(backend
  SOURCES attention_split_test.cc attention_test.cc chains_test.cc cpu_test.cc cuda_test.cc dense_test.cc
          divisor_test.cc exchange_test.cc expert_table_test.cc experts_test.cc fp8_test.cc latent_split_test.cc narrow_test.cc
          compressed_test.cc four_bit_test.cc limit_test.cc persistent_test.cc streams_test.cc w4a8_test.cc
          platforms.cc sampling_test.cc sparse_test.cc step_test.cc
  USES lockstep_op_bench)
if(LOCKSTEP_WITH_CUDA)
  # A target of their own, so that the other cases compile as in a build without CUDA.
  add_library(cuda_only_cases OBJECT native_fp4_test.cc plain_fp4_kernel.cu small_test.cc)
  target_link_libraries(cuda_only_cases PRIVATE lockstep_op_bench CUDA::cudart_static)
  target_compile_options(cuda_only_cases PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  target_sources(backend_test PRIVATE $<TARGET_OBJECTS:cuda_only_cases>)
endif()
lockstep_test(gpu_placement SOURCES gpu_placement_test.cc USES lockstep_program)
