// From the findings to the root cause: echoes are dropped, and each fix takes the others into
// account.
#include "cluster/doctor/patient.h"

#include "base/alloc.h"

#include <math.h>
#include <string.h>

enum { STEPS_FOR_A_PACE = 5 };

double patient_overrun(const Patient *patient, int64_t fewest_steps) {
    const Attempt *now = &patient->now;
    int64_t start = now->resumed_at > 0 ? now->resumed_at : now->resumes ? now->first_step - 1 : 0;
    double needed = fmax(now->seconds, (double)(now->step - start) * now->step_seconds) +
                    (double)(now->steps - now->step) * now->step_seconds;
    bool is_known = now->step - start >= fewest_steps && now->step < now->steps &&
                    now->step_seconds > 0 && !now->is_finished;
    return is_known && !now->is_in_chain && patient->limit > 0 && needed > patient->limit ? needed
                                                                                          : 0;
}

void patient_note_overrun(Patient *patient) {
    const Attempt *now = &patient->now;
    double needed = patient_overrun(patient, STEPS_FOR_A_PACE);
    if (needed == 0)
        return;
    Finding *finding = finding_of(patient, "eta-exceeds-limit");
    long long limit = (long long)patient->limit;
    finding_withdraw(finding);
    finding_add(patient, (int)(finding - patient->findings), now->pace_line, false)->line = 0;
    finding_set(finding, "limit",
                json_sprintf("%02lld:%02lld:%02lld", limit / 3600, limit / 60 % 60, limit % 60));
    finding_set(finding, "step",
                json_sprintf("%lld/%lld", (long long)now->step, (long long)now->steps));
    finding_set(finding, "s_per_step", json_sprintf("%.2f", now->step_seconds));
    finding_set(finding, "need", json_sprintf("%.1f h", needed / 3600));
    finding_set(finding, "jobs",
                json_integer((json_int_t)fmin(ceil(needed / patient->limit), 1e15)));
}

static bool is_current(const Patient *patient, const Finding *finding) {
    return finding->is_found && finding->attempt == patient->attempt;
}

static bool has_other_fault(const Patient *patient, const Finding *own, bool certain_only) {
    for (int64_t i = 0; i < patient->rules->cause_count; i++) {
        const Finding *other = &patient->findings[i];
        CauseKind kind = patient->rules->causes[i].kind;
        if (other != own && is_current(patient, other) && other->ends_job && kind != KIND_ECHO &&
            !(certain_only && other->is_probable) && other != finding_of(patient, "time-limit") &&
            other != finding_of(patient, "unknown"))
            return true;
    }
    return false;
}

// A first collective that never completes is a matter of the network.
static void judge_timeout(Patient *patient) {
    Finding *timeout = finding_of(patient, "collective-timeout");
    const char *sequence = json_string_at(timeout->figures, "seq");
    if (!is_current(patient, timeout))
        return;
    const Finding *unknown = finding_of(patient, "unknown");
    Finding *killed = finding_of(patient, "host-oom");
    if (is_current(patient, killed) && killed->is_probable && killed->line > timeout->line)
        finding_withdraw(killed); // the launcher's clean-up
    if (has_other_fault(patient, timeout, false) ||
        (is_current(patient, unknown) && unknown->line < timeout->line)) {
        finding_withdraw(timeout);
    } else if (sequence && strcmp(sequence, "1") == 0 && patient->now.first_step == 0 &&
               !patient->now.prepares_data) {
        Finding *network = finding_add(patient, rules_cause(patient->rules, "network-setup"),
                                       timeout->evidence, false);
        json_object_update(network->figures, timeout->figures);
        network->line = timeout->line;
        network->ends_job = true;
        network->summary = "The very first collective never completed, so the ranks can't reach "
                           "each other over the fast network.";
    } else if (patient->now.is_sparse &&
               json_object_get(timeout->figures, "rank_in_another_collective")) {
        timeout->fix = "Under ZeRO-3, ranks that use different experts gather different weights. "
                       "Mark the expert block with set_z3_leaf_modules, or use ZeRO-2.";
    } else if (patient->now.first_step == 0 && patient->now.prepares_data) {
        timeout->fix = "One rank was still preparing the data while the others waited. Tokenise "
                       "before the job, or raise ddp_timeout.";
    }
}

static void drop_echoes(Patient *patient) {
    Attempt *now = &patient->now;
    Finding *missing = finding_of(patient, "no-checkpoint");
    judge_timeout(patient);
    for (int64_t i = 0; i < patient->rules->cause_count; i++) {
        Finding *finding = &patient->findings[i];
        bool is_weak = finding->is_probable || finding == finding_of(patient, "unknown") ||
                       finding == finding_of(patient, "network-setup");
        if (is_current(patient, finding) && finding->ends_job && is_weak &&
            has_other_fault(patient, finding, finding->is_probable))
            finding_withdraw(finding);
    }
    if (missing->is_found && !missing->ends_job &&
        (now->is_finished || now->has_failed || finding_of(patient, "restart-from-zero")->is_found))
        finding_withdraw(missing);
    if (now->lost_peer && !now->has_failed && !now->is_finished) {
        Finding *finding =
            finding_add(patient, rules_cause(patient->rules, "unknown"), patient->lost_line, false);
        finding->ends_job = true;
        finding->line = 0;
    }
    // A job that saved in time, for another to go on, has done what it should.
    if (now->is_paused && now->is_in_chain)
        finding_withdraw(finding_of(patient, "time-limit"));
    Finding *fragmented = finding_of(patient, "oom-fragmentation");
    if (finding_of(patient, "expandable-segments-inactive")->is_found)
        fragmented->fix =
            "This build ignores expandable_segments. Use one that has it, or set "
            "max_split_size_mb:512, pack samples to one length, or lower the batch size.";
    if (finding_of(patient, "loss-diverged")->is_found && now->good_step > 0)
        finding_set(finding_of(patient, "loss-diverged"), "last_good_step",
                    json_integer(now->good_step));
}

// Lower comes first: what ended the last job, then what is wrong with it, then the past.
static int64_t rank_of(const Patient *patient, int64_t cause) {
    const Finding *finding = &patient->findings[cause];
    bool is_restart = finding == finding_of(patient, "restart-from-zero");
    bool is_decisive =
        is_restart || (is_current(patient, finding) && (finding->ends_job || finding->is_passing));
    return cause + patient->rules->cause_count * (is_decisive ? 0 : finding->ends_job ? 1 : 2);
}

static json_t *describe(const Patient *patient, int64_t index) {
    const Finding *finding = &patient->findings[index];
    const Cause *cause = &patient->rules->causes[index];
    json_t *object = json_pack(
        "{s:s, s:s, s:o, s:s, s:O, s:b, s:b, s:I, s:o}", "id", cause->id, "summary",
        finding->summary ? finding->summary : cause->summary, "evidence",
        json_from_string(finding->evidence), "fix", finding->fix ? finding->fix : cause->fix,
        "figures", finding->figures, "certain", !finding->is_probable, "fatal", finding->ends_job,
        "count", (json_int_t)finding->count, "file", json_from_string(finding->file));
    if (finding->line > 0)
        json_object_set_new(object, "line", json_integer(finding->line));
    return object;
}

static json_t *summarise_health(const Patient *patient) {
    const Attempt *now = &patient->now;
    if (!patient->has_seen_job)
        return json_string(
            patient->has_seen_script
                ? "The script has none of the mistakes that firn knows."
                : "This can't decide it: it shows neither a training step nor an error.");
    return json_sprintf(
        "%s%s",
        now->is_finished || (now->step > 0 && now->step == now->steps)
            ? "The job is healthy: it finished."
        : now->is_paused    ? "The job is healthy: it saved and stopped, for another to go on."
        : now->is_cancelled ? "The job was cancelled, and shows no fault before that."
                            : "The job is healthy as far as this goes.",
        patient->limit == 0 && now->step < now->steps && !now->is_paused && !now->is_cancelled &&
                !now->is_in_chain
            ? " Give --time_limit to have its ETA checked."
            : "");
}

json_t *patient_verdict(Patient *patient) {
    patient_note_overrun(patient);
    drop_echoes(patient);
    json_t *findings = json_array();
    int64_t causes = patient->rules->cause_count;
    for (int64_t rank = 0; rank < 3 * causes; rank++)
        if (patient->findings[rank % causes].is_found && rank_of(patient, rank % causes) == rank)
            json_array_append_new(findings, describe(patient, rank % causes));
    const json_t *root = json_array_get(findings, 0);
    return json_pack(
        "{s:s, s:o, s:o, s:I, s:I}", "cause",
        root                                                ? json_string_at(root, "id")
        : patient->has_seen_job || patient->has_seen_script ? "none"
                                                            : "unknown",
        "summary", root ? json_incref(json_object_get(root, "summary")) : summarise_health(patient),
        "findings", findings, "step", (json_int_t)patient->now.step, "steps",
        (json_int_t)patient->now.steps);
}
