#pragma once

// tpkit.hpp, with checkpoints, the ready-made models, pipelines and training. These need
// nlohmann/json, and take as long again to compile.

#include "tpkit/comm/launcher.hpp"
#include "tpkit/decoder/engine.hpp"
#include "tpkit/decoder/fine_tuning.hpp"
#include "tpkit/io/facts.hpp"
#include "tpkit/io/folder_lock.hpp"
#include "tpkit/io/profile_file.hpp"
#include "tpkit/models/convert.hpp"
#include "tpkit/models/families.hpp"
#include "tpkit/pipeline/pipeline.hpp"
#include "tpkit/planning/cost_model.hpp"
#include "tpkit/testing/outputs.hpp"
#include "tpkit/tpkit.hpp"
#include "tpkit/train/weight_mover.hpp"

#if defined(TPKIT_COMPILED) && !defined(__NVCC__)
#include "tpkit/compiled/models.hpp"
#include "tpkit/compiled/training.hpp"
#endif
