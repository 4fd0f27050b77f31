lockstep_test(cluster SOURCES verifier_test.cc USES lockstep_model)
