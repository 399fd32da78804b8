#include "train/checkpoints.h"

#include "base/alloc.h"
#include "base/console.h"
#include "base/files.h"
#include "train/manifest.h"

#include <inttypes.h>
#include <string.h>

#define PREFIX "checkpoint-"

typedef struct {
    int64_t *steps; // newest first
    int64_t count;
} Listing;

char *checkpoint_path(const char *run_folder, int64_t step) {
    return alloc_format("%s/" PREFIX "%" PRId64, run_folder, step);
}

static char *partial_path(const char *run_folder, int64_t step) {
    return alloc_format("%s/." PREFIX "%" PRId64 PARTIAL_SUFFIX, run_folder, step);
}

int64_t checkpoint_step(const char *name) {
    if (!string_starts_with(name, PREFIX))
        return 0;
    name += strlen(PREFIX);
    size_t digits = strspn(name, "0123456789");
    return name[digits] == '\0' && name[0] != '0' && digits < 18 ? strtoll(name, NULL, 10) : 0;
}

static int newest_first(const void *a, const void *b) {
    return (*(const int64_t *)a < *(const int64_t *)b) -
           (*(const int64_t *)a > *(const int64_t *)b);
}

static bool list(const char *run_folder, Listing *listing, Error *error) {
    StringList names = {0};
    bool ok = folder_list(run_folder, &names, error);
    *listing = (Listing){alloc_zeroed(names.count, sizeof(int64_t))};
    for (int64_t i = 0; i < names.count; i++)
        if (checkpoint_step(names.items[i]) > 0)
            listing->steps[listing->count++] = checkpoint_step(names.items[i]);
    qsort(listing->steps, listing->count, sizeof(int64_t), newest_first);
    string_list_free(&names);
    return ok;
}

static ManifestStatus read_checkpoint(Mesh *mesh, const char *run_folder, int64_t step,
                                      Checkpoint *found, Error *error) {
    char *path = checkpoint_path(run_folder, step);
    json_t *state = NULL;
    ManifestStatus status = manifest_read(mesh, path, &state, error);
    if (status == MANIFEST_WHOLE && json_integer_value(json_object_get(state, "step")) != step) {
        error_set(error, ERROR_INPUT, "it holds another step than its name says");
        status = MANIFEST_DAMAGED;
    }
    if (status == MANIFEST_WHOLE)
        *found = (Checkpoint){step, json_incref(state)};
    if (status == MANIFEST_DAMAGED)
        console_warning("%s is damaged: %s", path, error->message);
    json_decref(state);
    free(path);
    return status;
}

bool checkpoints_find(Mesh *mesh, const char *run_folder, Checkpoint *found, Error *error) {
    Listing listing = {0};
    bool ok = mesh_agree(mesh, !mesh_leads(mesh) || list(run_folder, &listing, error), error);
    mesh_broadcast(mesh, &listing.count, sizeof listing.count);
    listing.steps = listing.steps ? listing.steps : alloc_zeroed(listing.count, sizeof(int64_t));
    mesh_broadcast(mesh, listing.steps, listing.count * (int64_t)sizeof(int64_t));
    *found = (Checkpoint){0};
    for (int64_t i = 0; ok && i < listing.count && found->step == 0; i++) {
        ok = read_checkpoint(mesh, run_folder, listing.steps[i], found, error) != MANIFEST_NEWER;
        if (found->step > 0 && i > 0)
            console_warning("falling back to " PREFIX "%" PRId64 ".", found->step);
    }
    if (ok && listing.count > 0 && found->step == 0)
        ok = fail_input(error,
                        "%s: every checkpoint is damaged. Restore one from a copy, or remove them "
                        "to start again from step 0.",
                        run_folder);
    free(listing.steps);
    return ok;
}

bool checkpoints_set_aside(const char *run_folder, int64_t step, Error *error) {
    Listing listing;
    bool ok = list(run_folder, &listing, error);
    for (int64_t i = 0; ok && i < listing.count && listing.steps[i] > step; i++) {
        char *from = checkpoint_path(run_folder, listing.steps[i]);
        char *to = alloc_format("%s/damaged-" PREFIX "%" PRId64, run_folder, listing.steps[i]);
        ok = path_remove(to, error) && file_rename(from, to, error);
        free(from);
        free(to);
    }
    free(listing.steps);
    return ok;
}

bool checkpoints_prune(const char *run_folder, int64_t kept, Error *error) {
    Listing listing;
    bool ok = list(run_folder, &listing, error);
    for (int64_t i = kept; ok && kept > 0 && i < listing.count; i++) {
        char *path = checkpoint_path(run_folder, listing.steps[i]);
        char *doomed = partial_path(run_folder, listing.steps[i]); // a kill leaves no half of one
        ok = file_rename(path, doomed, error) && path_remove(doomed, error);
        free(path);
        free(doomed);
    }
    free(listing.steps);
    return ok;
}

bool checkpoint_write(Mesh *mesh, const char *run_folder, Checkpoint checkpoint,
                      CheckpointWriter *write, void *context, Error *error) {
    char *partial = partial_path(run_folder, checkpoint.step);
    char *path = checkpoint_path(run_folder, checkpoint.step);
    json_object_set_new(checkpoint.state, "step", json_integer(checkpoint.step));
    bool follows = !mesh_leads(mesh);
    bool ok = mesh_agree(mesh, follows || folder_create(partial, error), error) &&
              write(context, partial, error) &&
              manifest_write(mesh, partial, checkpoint.state, error) &&
              mesh_agree(mesh, follows || file_rename(partial, path, error), error);
    if (!ok && !follows)
        path_remove(partial, &(Error){0});
    free(partial);
    free(path);
    return ok;
}
