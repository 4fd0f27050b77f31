lockstep_library(net SOURCES acceptor.cc dialer.cc handshake.cc socket.cc USES lockstep_base)
