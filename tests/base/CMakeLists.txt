lockstep_test(base SOURCES crypto_test.cc USES lockstep_base)
