// Downloads from a small hub on the loopback interface, which serves one fixture model.
#include "support/support.h"

#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define COMMIT "0123456789abcdef0123456789abcdef01234567"
#define EVAL "eval --dataset_name " SAMPLES " --model_name_or_path owner/tiny"

static int listener;
static pthread_t server;
static atomic_int requests, weight_bytes_sent, breaks_left;

static void answer(int client, const char *request) {
    char *target =
        alloc_format("%.*s", (int)strcspn(request, "\r") - (int)strlen(" HTTP/1.1"), request);
    char *path = path_join(MODELS "/qwen2", strrchr(target, '/') + 1);
    const char *range = strstr(request, "Range: bytes=");
    int64_t first = range ? strtoll(range + strlen("Range: bytes="), NULL, 10) : 0;
    Text body = {0};
    bool found = file_read(path, &body, &(Error){0});
    int status = !strstr(request, "Bearer secret") ? 401 : !found ? 404 : range ? 206 : 200;
    dprintf(client,
            "HTTP/1.1 %d -\r\nConnection: close\r\nX-Repo-Commit: " COMMIT "\r\nETag: \"%lld\"\r\n",
            status, (long long)body.length);
    if (range)
        dprintf(client, "Content-Range: bytes %lld-%lld/%lld\r\n", (long long)first,
                (long long)body.length - 1, (long long)body.length);
    int64_t size = status < 400 ? body.length - first : 0;
    dprintf(client, "Content-Length: %lld\r\n\r\n", (long long)size);
    bool weights = string_ends_with(path, ".safetensors");
    if (string_starts_with(request, "GET")) {
        size /= weights && breaks_left-- > 0 ? 2 : 1;
        weight_bytes_sent += weights ? (int)size : 0;
        send(client, text_string(&body) + first, size, MSG_NOSIGNAL);
    }
    text_free(&body);
    free(path);
    free(target);
}

static void *serve(void *unused) {
    for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client)) {
        char request[4096] = "";
        for (ssize_t got = 1; got > 0 && !strstr(request, "\r\n\r\n");)
            got = read(client, request + strlen(request), sizeof request - 1 - strlen(request));
        requests++;
        answer(client, request);
    }
    return unused;
}

static void start_hub(const char *home) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
                listen(listener, 8) == 0 &&
                getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ==
                    0);
    char *endpoint = alloc_format("http://127.0.0.1:%d", ntohs(address.sin_port));
    setenv("HF_HOME", scratch_path("%s", home), 1);
    setenv("HF_ENDPOINT", endpoint, 1);
    setenv("HF_TOKEN", "secret", 1);
    setenv("no_proxy", "127.0.0.1", 1);
    unsetenv("HF_HUB_OFFLINE");
    free(endpoint);
    pthread_create(&server, NULL, serve, NULL);
}

static void stop_hub(void) {
    shutdown(listener, SHUT_RDWR);
    pthread_join(server, NULL);
    close(listener);
}

TEST(a_broken_download_resumes_into_the_standard_cache) {
    start_hub("home");
    breaks_left = 1;
    expect_run(firn_run(EVAL), 0, "");
    expect_same_file(
        scratch_path("home/hub/models--owner--tiny/snapshots/" COMMIT "/model.safetensors"),
        MODELS "/qwen2/model.safetensors");
    expect_run(firn_run(EVAL), 0, "");
    int64_t size = 0;
    assert_true(file_hash(MODELS "/qwen2/model.safetensors", &(uint64_t){0}, &size, &(Error){0}));
    assert_int_equal(weight_bytes_sent, size);

    int before = requests;
    setenv("HF_HUB_OFFLINE", "1", 1);
    expect_run(firn_run(EVAL), 0, "");
    expect_run(firn_run(EVAL "-other"), 2, "HF_HUB_OFFLINE");
    assert_int_equal(requests, before);
    unsetenv("HF_HUB_OFFLINE");
    stop_hub();
    expect_run(firn_run(EVAL), 0, "using the cached copy");
}

TEST(a_refused_token_is_explained_and_never_printed) {
    start_hub("other-home");
    setenv("HF_TOKEN", "hf_wrong", 1);
    Run run = firn_run(EVAL);
    assert_null(strstr(text_string(&run.err), "hf_wrong"));
    expect_run(run, 2, "HF_TOKEN");
    stop_hub();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_broken_download_resumes_into_the_standard_cache),
        cmocka_unit_test(a_refused_token_is_explained_and_never_printed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
