lockstep_test(preflight SOURCES checks_test.cc USES lockstep_preflight)
