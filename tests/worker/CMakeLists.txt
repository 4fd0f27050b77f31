lockstep_test(slot_table SOURCES slot_table_test.cc USES lockstep_worker)
