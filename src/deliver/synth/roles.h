// The roles file: who is asked, where, and with which prompt.
#pragma once

#include "base/settings.h"

#include <regex.h>

// In the order in which they speak. The student is never asked: its prompt goes into the record.
typedef enum { ROLE_ADVOCATE, ROLE_CRITIC, ROLE_TEACHER, ROLE_STUDENT, ROLES } RoleId;

typedef struct {
    const char *name; // NULL for a role that the file leaves out
    char *system, *user;
    char *model; // NULL if all its answers are stored
    char *base_url, *api_key_env, *column, *must_match;
    double temperature;
    int64_t max_tokens;
    bool keep_reasoning;

    StringList placeholders;
    json_t *fields; // of a request, but for its messages
    char *url;      // of the chat endpoint
    char *key;      // or NULL
    regex_t *pattern;
} Role;

typedef struct {
    Role items[ROLES];
    uint64_t hash; // of what shapes a record, so not of addresses and keys
} Roles;

// They must be freed even if this fails.
bool roles_read(Roles *roles, const Settings *settings, Error *error);
// Whether one of the roles before `speaker` has this name, so that its answer can be quoted.
bool roles_speaks_before(const Roles *roles, const char *name, RoleId speaker);
// The chat for a role: its system prompt or else the seed's, the seed's earlier turns, its
// question.
json_t *role_messages(const Role *role, json_t *history, const json_t *values);
void roles_free(Roles *roles);
