lockstep_test(net SOURCES crypto_test.cc USES lockstep_base)
