#include "tpkit/compiled/training.hpp"

template class tpkit::Trainer<tpkit::AnyCommunicator<tpkit::cpu::Device>>;
