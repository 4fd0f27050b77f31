lockstep_library(program
  SOURCES access.cc cache_size.cc cost.cc cuda_checks.cc diagnosis.cc exchange.cc expert_parts.cc inbox.cc listing.cc memory.cc
          micro_batches.cc native_fp4.cc program.cc verify_communication.cc verify_rank.cc weight_format.cc
  USES lockstep_plan)
