#include "cluster/report/chart.h"

#include "base/alloc.h"

#include <math.h>
#include <string.h>

enum {
    WIDTH = 460,
    HEIGHT = 220,
    LEFT = 54,
    RIGHT = 16,
    TOP = 10,
    BOTTOM = 24,
    MOST_POINTS = 300,
    FEW_POINTS = 25
};

typedef struct {
    double low, high, tick;
} Axis;

void html_append(Text *page, const char *text) {
    json_t *valid = json_from_string(text);
    for (const char *at = json_string_value(valid); at && *at; at++)
        if (strchr("<>&\"'", *at))
            text_printf(page, "&#%d;", *at);
        else
            text_append(page, (unsigned char)*at < ' ' ? " " : at, 1);
    json_decref(valid);
}

static bool value_at(const json_t *line, ChartKind kind, double *value) {
    *value = json_number_at(line, kind.key) / kind.unit;
    return json_is_number(json_object_get(line, kind.key)) && fabs(*value) < 1e100;
}

// About four ticks of 1, 2 or 5 times a power of ten.
static Axis round_axis(double low, double high) {
    double span = high - low > 1e-9 * fabs(high) ? high - low : fmax(fabs(high), 1e-9) / 5;
    double power = pow(10, floor(log10(span / 4)));
    double tick = power * (span / 4 <= power       ? 1
                           : span / 4 <= 2 * power ? 2
                           : span / 4 <= 5 * power ? 5
                                                   : 10);
    Axis axis = {floor(low / tick + 1e-9) * tick, ceil(high / tick - 1e-9) * tick, tick};
    axis.high = fmax(axis.high, axis.low + tick);
    return axis;
}

static double x_of(Axis axis, double step) {
    return LEFT + (step - axis.low) / (axis.high - axis.low) * (WIDTH - LEFT - RIGHT);
}

static double y_of(Axis axis, double value) {
    return HEIGHT - BOTTOM - (value - axis.low) / (axis.high - axis.low) * (HEIGHT - TOP - BOTTOM);
}

static void append_tick(Text *page, double value, double tick) {
    value = fabs(value) < tick / 100 ? 0 : value;
    if (fabs(value) >= 1e6)
        text_printf(page, "%.4gM", value / 1e6);
    else if (fabs(value) >= 1e4)
        text_printf(page, "%.4gk", value / 1e3);
    else
        text_printf(page, "%.4g", value);
    text_append_string(page, "</text>");
}

static void append_axes(Text *page, Axis x, Axis y) {
    for (int i = 0; i <= lround((y.high - y.low) / y.tick); i++) {
        double at = y_of(y, y.low + i * y.tick);
        text_printf(page, "<path class=grid d=\"M%d %.1fH%d\"/><text x=%d y=%.1f text-anchor=end>",
                    LEFT, at, WIDTH - RIGHT, LEFT - 6, at + 4);
        append_tick(page, y.low + i * y.tick, y.tick);
    }
    for (int i = 0; i * x.tick <= x.high - x.low; i++) {
        text_printf(page, "<text x=%.1f y=%d text-anchor=middle>", x_of(x, x.low + i * x.tick),
                    HEIGHT - 6);
        append_tick(page, x.low + i * x.tick, x.tick);
    }
}

// A long run is drawn as the means of its stretches, over a band of their extremes, so that no
// spike is lost.
static void append_line(Text *page, ChartKind kind, const json_t *lines, int64_t points, Axis x,
                        Axis y) {
    int64_t stretch = size_divide_up(points, MOST_POINTS);
    Text band = {0};
    Text dots = {0};
    double sum = 0;
    double low = INFINITY;
    double high = -INFINITY;
    text_append_string(page, "<polyline points=\"");
    for (int64_t i = 0, seen = 0, held = 0; i < (int64_t)json_array_size(lines); i++) {
        double value = 0;
        if (!value_at(json_array_get(lines, i), kind, &value))
            continue;
        sum += value;
        low = fmin(low, value);
        high = fmax(high, value);
        held++;
        if (++seen % stretch != 0 && seen < points)
            continue;
        double step = json_number_at(json_array_get(lines, i), "step");
        text_printf(page, "%.1f,%.1f ", x_of(x, step), y_of(y, sum / (double)held));
        if (stretch > 1)
            text_printf(&band, "M%.1f %.1fV%.1f", x_of(x, step), y_of(y, low), y_of(y, high));
        if (points <= FEW_POINTS)
            text_printf(&dots,
                        "<circle cx=%.1f cy=%.1f r=2.5><title>step %.0f: %.5g</title></circle>",
                        x_of(x, step), y_of(y, value), step, value);
        sum = 0;
        held = 0;
        low = INFINITY;
        high = -INFINITY;
    }
    text_printf(page, "\"/><path class=band d=\"%s\"/>%s", text_string(&band), text_string(&dots));
    text_free(&band);
    text_free(&dots);
}

void chart_append(Text *page, ChartKind kind, const Series *series, int64_t count) {
    int64_t *points = alloc_zeroed(count, sizeof *points);
    double low = kind.from_zero ? 0 : INFINITY;
    double high = -INFINITY;
    double last_step = 0;
    bool has_values = false;
    bool has_plan = false;
    for (int64_t i = 0; i < count; i++) {
        for (size_t j = 0; j < json_array_size(series[i].lines); j++) {
            double value = 0;
            last_step = fmax(last_step, json_number_at(json_array_get(series[i].lines, j), "step"));
            if (!value_at(json_array_get(series[i].lines, j), kind, &value))
                continue;
            points[i]++;
            low = fmin(low, value);
            high = fmax(high, value);
        }
        has_values |= points[i] > 0;
        has_plan |= series[i].planned > 0;
        high = series[i].planned > 0 ? fmax(high, series[i].planned / kind.unit) : high;
    }
    if (has_values) {
        Axis x = {0, fmax(last_step, 1), fmax(round_axis(0, fmax(last_step, 1)).tick, 1)};
        Axis y = round_axis(low, high);
        text_printf(page,
                    "<figure><figcaption>%s%s</figcaption><svg viewBox=\"0 0 %d %d\" role=img "
                    "aria-label=\"%s by step\">",
                    kind.title, has_plan ? " <small>dashed: the plan</small>" : "", WIDTH, HEIGHT,
                    kind.title);
        append_axes(page, x, y);
        for (int64_t i = 0; i < count; i++) {
            text_printf(page, "<g class=c%d>", (int)(i % CHART_COLOURS));
            if (series[i].planned > 0)
                text_printf(page, "<path class=plan d=\"M%d %.1fH%d\"/>", LEFT,
                            y_of(y, series[i].planned / kind.unit), WIDTH - RIGHT);
            if (points[i] > 0)
                append_line(page, kind, series[i].lines, points[i], x, y);
            text_append_string(page, "</g>");
        }
        text_append_string(page, "</svg></figure>\n");
    }
    free(points);
}
