// What firn says about itself. The caller frees each text.
#pragma once

#include "cli/commands.h"

Text help_overview(void);
Text help_for_command(const Command *command);
Text help_version(void);
// False unless the topic is settings, man or bash.
bool help_write_page(const char *topic, Text *out);
