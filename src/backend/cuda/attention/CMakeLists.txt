lockstep_library(cuda_attention
  SOURCES compressed.cu compressed_parts.cu decode.cu decode_wide.cu expand.cu gqa.cu mla.cu
          mla_projections.cu prompt.cu prompt_hopper.cu tall_projections.cu work.cc
  USES lockstep_cuda_common)
