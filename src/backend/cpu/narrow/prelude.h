#pragma once

// What tile.h needs. A file includes this before it turns on an instruction set, or else the linker
// could pick its copy of a library function for callers on processors that lack that set.
#include <hwy/base.h>

#include <algorithm>
#include <cstring>

#include "backend/cpu/narrow/narrow.h"
#include "program/buffer.h"
