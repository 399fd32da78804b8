// Makes a failed allocation in a library end the program as one in firn does: with a message.
#pragma once

void allocations_guard(void);
