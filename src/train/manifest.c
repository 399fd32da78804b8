#include "train/manifest.h"

#include "base/alloc.h"
#include "base/files.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

enum { FORMAT = 1 };

static json_t *hex(uint64_t hash) {
    return json_sprintf("%016" PRIx64, hash);
}

static json_t *checksum_of(const json_t *manifest) {
    char *text = json_dumps(manifest, JSON_SORT_KEYS | JSON_COMPACT | JSON_REAL_PRECISION(17));
    json_t *checksum = hex(text ? XXH3_64bits(text, strlen(text)) : 0);
    free(text);
    return checksum;
}

// Gives each key of `files` the size and the hash of the file with that name.
static bool describe_files(Mesh *mesh, const char *folder, json_t *files, Error *error) {
    enum { BYTES, HIGH_HALF, LOW_HALF, FIGURES }; // each is exact in a double
    double(*figures)[FIGURES] = alloc_zeroed((int64_t)json_object_size(files), sizeof *figures);
    const char *name = NULL;
    json_t *value = NULL;
    int64_t count = 0;
    bool ok = true;
    json_object_foreach(files, name, value) {
        char *path = path_join(folder, name);
        uint64_t hash = 0;
        int64_t size = 0;
        if (ok && count % mesh->ranks == mesh->rank)
            ok = (path_is_file(path) || fail_input(error, "%s is missing", path)) &&
                 file_hash(path, &hash, &size, error);
        figures[count][BYTES] = (double)size;
        figures[count][HIGH_HALF] = (uint32_t)(hash >> 32);
        figures[count++][LOW_HALF] = (uint32_t)hash;
        free(path);
    }
    ok = mesh_agree(mesh, ok, error);
    mesh_combine(mesh, COMBINE_SUM, *figures, count * FIGURES);
    count = 0;
    json_object_foreach(files, name, value) {
        const double *own = figures[count++];
        json_object_set_new(
            files, name,
            json_pack("{s:I, s:o}", "bytes", (json_int_t)own[BYTES], "xxh3",
                      hex((uint64_t)own[HIGH_HALF] << 32 | (uint64_t)own[LOW_HALF])));
    }
    free(figures);
    return ok;
}

bool manifest_write(Mesh *mesh, const char *folder, json_t *state, Error *error) {
    StringList names = {0};
    json_t *files = json_object();
    bool ok = mesh_agree(mesh, !mesh_leads(mesh) || folder_list(folder, &names, error), error);
    for (int64_t i = 0; i < names.count; i++)
        if (folder_has_file(folder, names.items[i]))
            json_object_set_new(files, names.items[i], json_null());
    mesh_broadcast_json(mesh, &files);
    ok = ok && describe_files(mesh, folder, files, error);
    json_t *manifest =
        json_pack("{s:i, s:O, s:o}", "format", FORMAT, "state", state, "files", files);
    json_object_set_new(manifest, "checksum", checksum_of(manifest));
    ok = ok &&
         mesh_agree(mesh,
                    !mesh_leads(mesh) || json_folder_write(folder, MANIFEST_FILE, manifest, error),
                    error);
    json_decref(manifest);
    string_list_free(&names);
    return ok;
}

static bool is_intact(json_t *manifest, const char *folder, Error *error) {
    json_t *stored = json_incref(json_object_get(manifest, "checksum"));
    json_object_del(manifest, "checksum");
    json_t *computed = checksum_of(manifest);
    bool intact = json_equal(stored, computed);
    json_decref(stored);
    json_decref(computed);
    return intact || fail_input(error, "%s/" MANIFEST_FILE " fails its checksum", folder);
}

static bool check_files(Mesh *mesh, json_t *files, const char *folder, Error *error) {
    json_t *found = json_copy(files);
    bool ok = describe_files(mesh, folder, found, error);
    const char *name = NULL;
    json_t *stored = NULL;
    json_object_foreach(files, name, stored) {
        json_t *file = json_object_get(found, name);
        bool same_size =
            json_equal(json_object_get(file, "bytes"), json_object_get(stored, "bytes"));
        if (ok && !json_equal(file, stored))
            ok = fail_input(error, "%s/%s %s", folder, name,
                            same_size ? "fails its checksum" : "has the wrong size");
    }
    json_decref(found);
    return ok;
}

ManifestStatus manifest_read(Mesh *mesh, const char *folder, json_t **state, Error *error) {
    json_t *manifest = mesh_leads(mesh) ? json_folder_read(folder, MANIFEST_FILE, error) : NULL;
    if (!mesh_agree(mesh, manifest || !mesh_leads(mesh), error))
        return MANIFEST_DAMAGED;
    mesh_broadcast_json(mesh, &manifest);
    int64_t format = json_integer_value(json_object_get(manifest, "format"));
    ManifestStatus status = MANIFEST_DAMAGED;
    if (format > FORMAT) {
        status = MANIFEST_NEWER;
        error_set(error, ERROR_INPUT,
                  "%s/" MANIFEST_FILE " has format %" PRId64 ", and this firn reads up to %d. "
                  "Upgrade firn.",
                  folder, format, FORMAT);
    } else if (is_intact(manifest, folder, error) &&
               check_files(mesh, json_object_get(manifest, "files"), folder, error)) {
        status = MANIFEST_WHOLE;
        *state = json_incref(json_object_get(manifest, "state"));
    }
    json_decref(manifest);
    return status;
}
