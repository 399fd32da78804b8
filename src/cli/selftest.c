#include "cli/commands.h"

#include "deliver/selftest.h"

#include <stdio.h>

bool command_selftest(Settings *settings, Mesh *mesh, Error *error) {
    (void)mesh;
    json_t *result = selftest_run(settings, error);
    if (!result)
        return false;
    json_int_t failed = json_integer_value(json_object_get(result, "failed"));
    if (settings->json)
        command_print_json(json_incref(result));
    else
        printf("%lld passed, %lld failed\n", json_integer_value(json_object_get(result, "passed")),
               failed);
    json_decref(result);
    return failed == 0 || fail_runtime(error, "this device gives wrong results. Don't train on it, "
                                              "and please report the lines above.");
}
