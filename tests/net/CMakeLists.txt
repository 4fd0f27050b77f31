lockstep_test(net SOURCES handshake_test.cc connection_test.cc USES lockstep_net)
