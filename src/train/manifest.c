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

static json_t *describe_file(const char *folder, const char *name, Error *error) {
    char *path = path_join(folder, name);
    uint64_t hash = 0;
    int64_t size = 0;
    bool ok = (path_is_file(path) || fail_input(error, "%s is missing", path)) &&
              file_hash(path, &hash, &size, error);
    free(path);
    return ok ? json_pack("{s:I, s:o}", "bytes", (json_int_t)size, "xxh3", hex(hash)) : NULL;
}

bool manifest_write(const char *folder, json_t *state, Error *error) {
    StringList names = {0};
    json_t *files = json_object();
    json_t *manifest =
        json_pack("{s:i, s:O, s:o}", "format", FORMAT, "state", state, "files", files);
    bool ok = folder_list(folder, &names, error);
    for (int64_t i = 0; ok && i < names.count; i++)
        if (folder_has_file(folder, names.items[i]))
            ok = json_object_set_new(files, names.items[i],
                                     describe_file(folder, names.items[i], error)) == 0;
    json_object_set_new(manifest, "checksum", checksum_of(manifest));
    ok = ok && json_folder_write(folder, MANIFEST_FILE, manifest, error);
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

static bool check_files(json_t *files, const char *folder, Error *error) {
    const char *name = NULL;
    json_t *stored = NULL;
    json_object_foreach(files, name, stored) {
        json_t *found = describe_file(folder, name, error);
        if (!found)
            return false;
        bool same_size =
            json_equal(json_object_get(found, "bytes"), json_object_get(stored, "bytes"));
        bool same = json_equal(found, stored);
        json_decref(found);
        if (!same)
            return fail_input(error, "%s/%s %s", folder, name,
                              same_size ? "fails its checksum" : "has the wrong size");
    }
    return true;
}

ManifestStatus manifest_read(const char *folder, json_t **state, Error *error) {
    json_t *manifest = json_folder_read(folder, MANIFEST_FILE, error);
    int64_t format = json_integer_value(json_object_get(manifest, "format"));
    ManifestStatus status = MANIFEST_DAMAGED;
    if (format > FORMAT) {
        status = MANIFEST_NEWER;
        error_set(error, ERROR_INPUT,
                  "%s/" MANIFEST_FILE " has format %" PRId64 ", and this firn reads up to %d. "
                  "Upgrade firn.",
                  folder, format, FORMAT);
    } else if (manifest && is_intact(manifest, folder, error) &&
               check_files(json_object_get(manifest, "files"), folder, error)) {
        status = MANIFEST_WHOLE;
        *state = json_incref(json_object_get(manifest, "state"));
    }
    json_decref(manifest);
    return status;
}
