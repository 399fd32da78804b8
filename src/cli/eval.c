#include "cli/commands.h"

#include "base/console.h"
#include "base/json.h"
#include "deliver/evaluation.h"

#include <math.h>
#include <stdio.h>

bool command_eval(Settings *settings, Mesh *mesh, Error *error) {
    FeedTotals totals;
    if (!evaluation_run(settings, mesh, &totals, error))
        return false;
    if (!mesh_leads(mesh))
        return true;
    double loss = totals.loss / (double)totals.labels;
    if (settings->json)
        command_print_json(json_pack(
            "{s:f, s:o, s:I, s:I}", "loss", loss, "perplexity", json_finite(exp(loss)),
            "label_tokens", (json_int_t)totals.labels, "tokens", (json_int_t)totals.tokens));
    else
        printf("loss %.6f  perplexity %.4f  on %s label tokens\n", loss, exp(loss),
               label_count(totals.labels).text);
    return true;
}
