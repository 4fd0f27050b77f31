lockstep_library(plan SOURCES identity.cc layout.cc mailbox.cc prefill_allowlist.cc progress.cc request.cc USES lockstep_base)
