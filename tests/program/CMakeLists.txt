lockstep_test(program SOURCES verifier_test.cc USES lockstep_model)
