lockstep_test(worker SOURCES slot_table_test.cc transfer_test.cc USES lockstep_worker)
