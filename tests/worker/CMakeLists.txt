lockstep_test(worker SOURCES arena_label_test.cc draft_layer_test.cc executor_test.cc
                      nearest_adapter_test.cc slot_table_test.cc transfer_test.cc
              USES lockstep_sched lockstep_worker)
