#include "cli/commands.h"

#include "train/trainer.h"

#include <stdio.h>

bool command_train(Settings *settings, Mesh *mesh, Error *error) {
    json_t *result = NULL;
    bool ok = train_run(settings, mesh, &result, error);
    if (result && settings->json && mesh_leads(mesh)) {
        command_print_json(result);
        return ok;
    }
    if (ok && mesh_leads(mesh) && !settings->is_trial)
        printf("Trained %lld steps to a loss of %.4f. The result is in %s\n",
               json_integer_value(json_object_get(result, "steps")), json_number_at(result, "loss"),
               settings->output_dir);
    json_decref(result);
    return ok;
}
