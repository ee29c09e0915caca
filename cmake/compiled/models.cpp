#include "tpkit/compiled/models.hpp"
#include "tpkit/compiled/training.hpp"

TPKIT_LAYER_INSTANCES()
TPKIT_MODEL_INSTANCES()
template class tpkit::Trainer<tpkit::AnyCommunicator<tpkit::cpu::Device>>;
