#pragma once

#include "tpkit/compiled/layers.hpp"
#include "tpkit/train/trainer.hpp"

// tpkit::compiled holds the trainer.
extern template class tpkit::Trainer<tpkit::AnyCommunicator<tpkit::cpu::Device>>;
