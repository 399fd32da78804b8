// Whether a model can be laid out on the ranks as the settings ask, and which layouts are near.
#pragma once

#include "base/settings.h"
#include "formats/model_config.h"
#include "mesh/mesh.h"

// Sets the mesh's grid, or refuses. It needs no other rank.
bool layout_arrange(Mesh *mesh, const Settings *settings, const ModelConfig *config, Error *error);
// The blocks of a pipeline stage, in a layout that was accepted.
Span layout_blocks(const Settings *settings, const ModelConfig *config, Group stages);
void layout_describe(const Mesh *mesh, const Settings *settings, const ModelConfig *config);
